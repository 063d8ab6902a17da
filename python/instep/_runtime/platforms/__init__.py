"""Where replicas run: the choice of a platform, and what its plugin must be told."""

import functools
import importlib.util
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from instep._base.native import core
from instep._runtime.platforms import cuda, tpu
from instep._runtime.platforms.place import Options, Place

__all__ = [
    "PLUGINS", "Place", "Platform", "check_request", "choose", "current_name", "find_plugin",
    "is_settled", "joins_processes", "settle",
]  # fmt: skip

# A launcher's choice, which its replicas keep whatever the script puts in PJRT_DEVICE.
_SETTLED = "INSTEP_PLATFORM"


@dataclass(frozen=True)
class Plugin:
    packages: tuple[str, ...]
    file: str
    requirement: str


PLUGINS = {
    "cpu": Plugin(("xla_plugins.xla_cpu_pjrt",), "xla_cpu_pjrt.so", "xla-cpu-pjrt==0.0.1"),
    "cuda": Plugin(
        ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12"), "xla_cuda_plugin.so", '".[cuda]"'
    ),
    "tpu": Plugin(("libtpu",), "libtpu.so", '".[tpu]"'),
}
_ACCELERATORS = {"cuda": cuda, "tpu": tpu}

# The last request that was found good.
_checked: str | None = None


@dataclass(frozen=True)
class Platform:
    # One of PLUGINS, or "plugin" for any other.
    name: str
    plugin: str

    def device_count(self) -> int | None:
        """This host's, found without loading the plugin. None if only the plugin can tell."""
        return _ACCELERATORS[self.name].count() if self.name in _ACCELERATORS else None

    def require(self, replicas: int) -> None:
        """Raises unless this host has a device for each."""
        count = self.device_count()
        if count == 0:
            raise ValueError(f'The platform is "{self.name}", {_ACCELERATORS[self.name].ABSENT}')
        if count is not None and count < replicas:
            raise ValueError(
                f"This host has too few devices for {replicas} replicas: {self.name} has {count}. "
                "Use fewer, or try the script with the platform cpu."
            )

    def survives_a_fork(self) -> bool:
        return not (self.name == "cuda" and cuda.is_loaded())

    def hand_on(self) -> str:
        """The request by which other processes get this platform. Raises if they cannot."""
        if self.name == "tpu":
            tpu.refuse_if_held()
        is_installed = self.name in PLUGINS and _installed(self.name) == self.plugin
        return self.name if is_installed else self.plugin

    def prepare(self, place: Place | None = None, spmd_devices: int = 0) -> core.Platform:
        """For a process that is about to start its client. `place` is given if it has peers."""
        if not joins_processes(self.name):
            return core.Platform(self.plugin, {}, spmd_devices)
        options: Options = {}
        if accelerator := _ACCELERATORS.get(self.name):
            # A scheduler may show each process its own device and no other.
            is_own = os.environ.get(accelerator.VISIBLE) and self.device_count() == 1
            self.require(place.local_size if place and not is_own else 1)
            options = accelerator.prepare(place, has_whole_host=spmd_devices > 1)
        elif place:
            options = {"node_id": place.ordinal, "num_nodes": place.size}
        prepared = core.Platform(self.plugin, options, spmd_devices)
        if spmd_devices:
            prepared.cpu_plugin_path = _installed("cpu") or ""
        if place:
            # The CUDA plugin gives its peers two minutes, whatever the job's timeout.
            place.gather("ready")
            prepared.span_processes(
                place.store, place.ordinal, place.size, place.local_ordinal, core.timeout()
            )
        return prepared


def choose(request: str | os.PathLike[str] | None = None) -> Platform:
    """Raises for a platform that is not there, so that nobody gets the CPU in its place."""
    words, source = _request(request)
    if words.lower() in PLUGINS:
        platform = Platform(words.lower(), find_plugin(words.lower()))
    elif os.path.isfile(words):
        platform = Platform(_name_of(words), os.path.abspath(words))
    else:
        raise ValueError(
            f'{source} is "{words}", which is neither cpu, cuda nor tpu, nor a PJRT plugin\'s file.'
        )
    platform.require(1)
    if source == _SETTLED:
        _warn_if_overruled(platform)
    return platform


def check_request() -> None:
    """Raises unless the environment asks for a platform that this process's device can be on."""
    global _checked
    words, source = _request(None)
    if words == _checked:
        return
    platform, client = choose(), core.describe_client()
    if client and client["plugin"] != platform.plugin:
        raise ValueError(
            f'{source} is "{words}", but the device has already started on {client["platform"]}. '
            "Choose before its first use."
        )
    _checked = words


def settle(request: str) -> dict[str, str]:
    """The variables that give a replica's process this platform."""
    shown = request.upper() if request in PLUGINS else request
    return {_SETTLED: request} | ({"PJRT_DEVICE": shown} if "PJRT_DEVICE" in os.environ else {})


def is_settled() -> bool:
    return _SETTLED in os.environ


def current_name() -> str:
    """That of this replica's platform, such as "tpu". It loads nothing, and checks nothing."""
    client = core.describe_client()
    return str(client["platform"]) if client else _name_of(_request(None)[0])


def joins_processes(name: str) -> bool:
    """Whether its plugin does, and so must know the job at its start. As in the core's Target."""
    return name != "cpu"


def _warn_if_overruled(platform: Platform) -> None:
    wish = os.environ.get("PJRT_DEVICE")
    if wish and _name_of(wish) != platform.name:
        warnings.warn(
            f'PJRT_DEVICE was set to "{wish}" after the launch, so this job stays on '
            f"{platform.name}. Choose with `instep run --platform`.",
            stacklevel=2,
        )


def find_plugin(name: str, extra: str | None = None) -> str:
    """The file of one of PLUGINS. Nothing is imported, since libtpu's package has side effects."""
    if path := _installed(name):
        return path
    requirement = f'".[{extra}]"' if extra else PLUGINS[name].requirement
    cure = f"pip install {requirement}" + " in Instep's folder" * (name != "cpu")
    raise ValueError(f"The plugin for {name} is not installed. Run {cure}.")


def _installed(name: str) -> str | None:
    if name == "tpu" and (path := os.environ.get("TPU_LIBRARY_PATH")):
        if not os.path.isfile(path):
            raise ValueError(f"TPU_LIBRARY_PATH is {path}, and there is no such file. Unset it.")
        return os.path.abspath(path)
    for package in PLUGINS[name].packages:
        try:
            spec = importlib.util.find_spec(package)
        except ModuleNotFoundError:
            continue
        for folder in (spec and spec.submodule_search_locations) or ():
            if (file := Path(folder, PLUGINS[name].file)).is_file():
                return str(file)
    return None


def _request(explicit: str | os.PathLike[str] | None) -> tuple[str, str]:
    """What was asked for, and by what."""
    if explicit:
        if not isinstance(explicit, str | os.PathLike):
            raise TypeError(f"platform must be a name or a path, not {explicit!r:.80}.")
        return os.fspath(explicit), "The platform"
    for variable in _SETTLED, "PJRT_DEVICE":
        if words := os.environ.get(variable):
            return words, variable
    return _default(), "The default"


@functools.cache
def _default() -> str:
    """Nobody rents a TPU to train on its host. A GPU may be meant for PyTorch's own CUDA."""
    return "tpu" if tpu.attached_chips() and _installed("tpu") else "cpu"


def _name_of(request: str) -> str:
    for name, plugin in PLUGINS.items():
        if name == request.lower() or plugin.file == os.path.basename(request):
            return name
    return "plugin"
