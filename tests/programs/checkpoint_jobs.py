"""Jobs that save to the same paths, on a disk and on S3. The test names each one's cases."""

import contextlib
import os
import signal
import sys
import time

import fsspec
import safetensors.torch
import torch
from common import PLAN, Net, error_of, folder, record, weights_of

import instep

# With another endpoint, the client would go to a real cloud.
assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
PLACES = {"disk": str(folder().parent / "disk"), "s3": "s3://bucket"}
WRITERS = "all", "first"


def at_each_place(case):
    def at_all():
        return {name: case(place) for name, place in PLACES.items()}

    at_all.__name__ = case.__name__
    return at_all


def listing(url):
    fs, path = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return sorted(os.path.basename(each) for each in fs.ls(path, detail=False))


def saves_in(url):
    return [int(name[5:]) for name in listing(url) if name.startswith("save-")]


def bucket():
    if instep.ordinal() == 0:
        s3 = fsspec.filesystem("s3")
        s3.mkdir("bucket")
        s3.pipe_file("bucket/net/model.safetensors", safetensors.torch.save(Net(3).state_dict()))
        overlapping = safetensors.torch.save({"a": torch.ones(1), "b": torch.ones(1)})
        s3.pipe_file("bucket/overlapping", overlapping.replace(b"[4,8]", b"[0,4]"))
        s3.pipe_file("bucket/empty", b"")
    instep.barrier()


def round_trip():
    found = {}
    for writers in WRITERS:
        url, options = f"s3://bucket/trip-{writers}", {"keep": 2} if writers == "all" else {}
        model = instep.parallelize(Net(), instep.Mesh(data=2), shard="parameters")
        for seed in range(3):
            model.load_state_dict(Net(seed).state_dict())
            instep.save(url, model=model, step=seed, writers=writers, wait=seed == 1, **options)
        model = instep.parallelize(Net(9), instep.Mesh(tensor=2), PLAN)
        found[writers] = instep.load(url, model=model), dict(instep.full_state_dict(model))
    return found, saves_in("s3://bucket/trip-all")


def weights():
    def load(name):
        with torch.device("meta"):
            model = Net()
        url = f"s3://bucket/{name}"
        instep.parallelize(model, instep.Mesh(data=2), shard="parameters", weights=url)
        return instep.full_state_dict(model)

    return load("net"), [error_of(lambda n=name: load(n)) for name in ("overlapping", "empty")]


def mistyped_bucket():
    errors = [error_of(lambda w=w: instep.save("s3://buckte/run", writers=w)) for w in WRITERS]
    return [*errors, error_of(lambda: instep.load("s3://buckte/run"))], listing("s3://")


@at_each_place
def first_run(place):
    for step in 1, 2:
        instep.save(f"{place}/run", step=step, keep=2)
        instep.save(f"{place}/files/file", step=step, writers="first")


def at_exit():
    """The upload begins only once the script has ended."""
    s3 = type(fsspec.filesystem("s3"))
    put = s3._put_file

    async def late(self, *args, **options):
        time.sleep(1.5)
        # As after a pause in which the store has closed the connection.
        await self.loop.getaddrinfo("127.0.0.1", 0)
        return await put(self, *args, **options)

    s3._put_file = late
    s3.clear_instance_cache()
    instep.save("s3://bucket/at-exit", model=Net(4), step=4, wait=False)


def after_exit():
    model = Net()
    extra = instep.load("s3://bucket/at-exit", model=model)
    return extra, weights_of(model), listing("s3://bucket/at-exit")


@at_each_place
def new_run(place):
    for step in 3, 4:
        instep.save(f"{place}/run", step=step)
        instep.save(f"{place}/files/file", step=step, writers="first")
    paths = "run", "run/save-000002", "files/file", "files/file.~1~"
    return saves_in(f"{place}/run"), [instep.load(f"{place}/{path}")["step"] for path in paths]


@at_each_place
def resumed_run(place):
    for name, writers in zip(("run", "files/file"), WRITERS, strict=True):
        step = instep.load(f"{place}/{name}")["step"]
        instep.save(f"{place}/{name}", step=step + 1, writers=writers)
    files = [name for name in listing(f"{place}/files") if name.startswith("file")]
    return saves_in(f"{place}/run"), files


def until_killed():
    (folder() / "ready").touch()
    signal.pause()


@at_each_place
def rival(place):
    paths = zip(("run", "files/file"), WRITERS, strict=True)
    return [error_of(lambda n=n, w=w: instep.save(f"{place}/{n}", writers=w)) for n, w in paths]


def kill():
    torch.save(0, folder() / "kill")
    while (folder() / "kill").exists():
        time.sleep(0.05)
    with contextlib.suppress(KeyError):  # Its holder is dead, so there is no need to be patient.
        sys.modules["instep._checkpoint.locks"]._LEASE_SECONDS = 2


@at_each_place
def heir(place):
    instep.save(f"{place}/run", step=9)
    instep.save(f"{place}/files/file", step=9, writers="first")
    return [instep.load(f"{place}/{name}")["step"] for name in ("run", "files/file")]


if __name__ == "__main__":
    record([globals()[name] for name in sys.argv[2:]], instep.ordinal())
