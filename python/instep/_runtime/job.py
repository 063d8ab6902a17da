"""This replica's place in its job: joining it, asking about it and leaving it."""

import atexit
import datetime
import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from instep._base.native import VERSION, core
from instep._runtime import platforms

JOB_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
)  # fmt: skip

# The process that has joined.
_member: int | None = None
# Its place, if it has peers.
_place: platforms.Place | None = None
# Whether one of Instep's launchers started this process, whose accelerator is then the device.
is_launched = False
# In SPMD mode, how many devices this process drives.
_spmd_devices = 0
# Turns that mode on, for a script that asks by XLA_USE_SPMD. The launcher's layer supplies it.
enter_spmd: Callable[[], None] | None = None


def device() -> torch.device:
    """This replica's device."""
    spmd_devices()
    ensure_joined()
    return torch.device("xla", core.current_index())


def ordinal() -> int:
    """This replica's number, from 0."""
    world_size()
    return int(os.environ["RANK"]) if _is_yet_to_join() else core.ordinal()


def world_size() -> int:
    """The number of replicas in the job."""
    if _processes() > 1:
        spmd_devices()  # Entering that mode may end the others.
    return _processes()


def _processes() -> int:
    return int(os.environ["WORLD_SIZE"]) if _is_yet_to_join() else core.world_size()


def local_ordinal() -> int:
    """This replica's number among those of its host."""
    return ordinal() if is_thread_replica() else int(os.environ.get("LOCAL_RANK", ordinal()))


def local_size() -> int:
    """The number of replicas on this host."""
    if is_thread_replica():
        return world_size()
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def host_index() -> int:
    return int(os.environ.get("GROUP_RANK", 0))


def spmd_devices() -> int:
    """How many this process drives in SPMD mode. Zero in any other."""
    global enter_spmd
    is_asked = os.environ.get("XLA_USE_SPMD", "").lower() in ("1", "true")
    if is_asked and not _spmd_devices and (enter := enter_spmd):
        enter_spmd = None  # It asks about the job itself.
        try:
            enter()
        finally:
            enter_spmd = enter
    return _spmd_devices


def is_driving() -> bool:
    """Like `spmd_devices`, but it leaves XLA_USE_SPMD unanswered."""
    return _spmd_devices > 0


def drive(devices: int) -> None:
    """Before the device starts."""
    global _spmd_devices
    _spmd_devices = devices


def sync(wait: bool = False) -> None:
    """Ends the step: launches all that has been recorded. With `wait`, returns once it has run."""
    core.sync(wait)


def metrics() -> dict[str, Any]:
    """Counts of what this replica's device has done, such as "compilations" and "fallbacks"."""
    return core.metrics()


def memory_limit() -> int:
    """The bytes that this replica's device could hold."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int((core.describe_client() or {}).get("memory_limit") or host)


def membership() -> tuple[int, int]:
    """Equal for what one replica made in one job. Launches of threads reuse the devices."""
    return core.current_index(), core.job_number() if is_thread_replica() else 0


def is_thread_replica() -> bool:
    return core.current_index() != 0


def _is_yet_to_join() -> bool:
    """Whether a launcher has described a job, in torchrun's variables, that is not joined yet."""
    return not core.has_joined() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def ensure_joined() -> None:
    """Joining waits for the first need, since a data loader's workers inherit the variables."""
    if core.has_joined():
        return
    platforms.check_request()
    if _is_yet_to_join():
        join_by_environment()


def prepare_platform() -> core.Platform:
    """The core asks at the first use of this process's device."""
    devices = spmd_devices()
    platform = platforms.choose()
    if platforms.joins_processes(platform.name):
        ensure_joined()
    return platform.prepare(_place if _member == os.getpid() else None, devices)


def join(store: dist.Store, rank: int, size: int) -> None:
    global _member, _place
    if size > 1 and (client := core.describe_client()) and client["joins_processes"]:
        raise RuntimeError(
            f"The device has already started on {client['platform']}, without peers. Join the job "
            "before its first use."
        )
    # torchrun keeps its store when it restarts the workers.
    store = dist.PrefixStore(f"instep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    node = os.environ.get("GROUP_RANK", "")
    core.join(store, rank, size, node, VERSION, lambda: _connect_hosts(store, rank, size))
    core.set_local_rank(local_ordinal())
    _member, _place = os.getpid(), None
    if size > 1:
        address = functools.partial(_address_towards, os.environ.get("MASTER_ADDR", "localhost"))
        store = dist.PrefixStore("platform", store)
        _place = platforms.Place(rank, size, local_ordinal(), local_size(), store, address)


def _connect_hosts(store: dist.Store, rank: int, size: int) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # A heartbeat ends each of Gloo's waits, so this bounds the connecting alone.
    options._timeout = datetime.timedelta(seconds=max(core.timeout(), 120))
    options._threads = 1
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=interfaces.split(",")[0])]
    elif master := os.environ.get("MASTER_ADDR"):
        options._devices = [gloo.create_device(hostname=_address_towards(master))]
    else:
        options._devices = [gloo.create_default_device()]
    return gloo(dist.PrefixStore("gloo", store), rank, size, options)


def _address_towards(host: str) -> str:
    """This host's address on the route to another. A host's own name often resolves to loopback."""
    family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # Chooses a route, and sends nothing.
        return str(probe.getsockname()[0])


def join_by_environment() -> None:
    """Joins the job that torchrun's variables describe, in place of any earlier one."""
    timeout = datetime.timedelta(seconds=core.timeout())
    join(*next(dist.rendezvous("env://", timeout=timeout)))


def go_on_alone() -> None:
    """Leaves the job. This process is then the only replica of one of its own."""
    leave()
    if dist.is_initialized():
        dist.destroy_process_group()
    for name in JOB_VARIABLES:
        os.environ.pop(name, None)
    join(dist.HashStore(), 0, 1)


def _is_active() -> bool:
    """A forked data loader has a copy of its parent's place in the job, and must not use it."""
    return core.is_started() or _member == os.getpid()


def _is_awaited() -> bool:
    """Whether no peer's device can start before this one's, which has not."""
    return not core.is_started() and platforms.joins_processes(platforms.current_name())


def finish() -> None:
    """Runs what peers may still need, and raises if work that nobody read has failed."""
    has_peers = _place and _member == os.getpid()
    if has_peers and _is_awaited():
        core.wait()  # It starts the device.
    leave()


def leave() -> None:
    """Like `finish`, for a job in which no device will start from now on."""
    if _is_active():
        core.finish()


def abandon(error: BaseException) -> None:
    """Makes the peers raise, with this error as the cause."""
    global _place
    place, _place = _place, None  # No peer is left to start a device for.
    if _is_active():
        reason = f"Replica {ordinal()} raised {type(error).__name__}: {error}"
        reason = reason.encode(errors="replace").decode()
        if place and _is_awaited():
            place.withdraw(reason)
        core.abandon(core.current_index(), reason)


@atexit.register
def _leave_at_exit() -> None:
    uncaught = getattr(sys, "last_value", None)
    if uncaught is not None:
        abandon(uncaught)
        return
    try:
        finish()
    except (Exception, KeyboardInterrupt) as error:
        print(f"instep: work that was still running at exit failed: {error}", file=sys.stderr)
        core.fail_at_exit()
        abandon(error)
