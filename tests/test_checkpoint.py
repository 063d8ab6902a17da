"""What a checkpoint keeps, and what it refuses."""

import collections
import copy
import errno
import itertools
import json
import os
import pathlib
import pickle
import random
import re
import shutil
import sys
import tempfile
import threading
import uuid

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import instep
from checkpoint_support import Net, Run, assert_same, on_threads
from support import ROOT, Job, write_script

SPLIT = (2, 2, "parameters")


def on_device(**options):
    return Net(**options).to(instep.device())


def names_in(folder):
    return sorted(os.listdir(folder))


def test_extras_come_back_as_they_were(tmp_path):
    plain = {
        "numbers": [1, 2**80, 0.1, float("inf"), True, None],
        "nested": {1: ("é\ud800", b"\0\xff"), (2, 3): {4}, "tensor": "no tag"},
        "milestones": collections.Counter({3: 2}),
        "folder": pathlib.Path("a/b"),
        "precision": torch.bfloat16,
    }
    tensors = [torch.tensor(3), torch.zeros(0, 2), torch.arange(6.0).view(2, 3).t().bfloat16()]
    moved = torch.ones(2, device=instep.device())
    arrays = np.arange(4)[::-1], np.float32(0.5)
    instep.save(tmp_path, **plain, tensors=tensors, moved=moved, arrays=arrays, nan=float("nan"))
    extra = instep.load(tmp_path)
    assert repr({name: extra[name] for name in plain}) == repr(plain)
    torch.testing.assert_close([extra["tensors"], extra["moved"]], [tensors, moved])
    assert repr(extra["arrays"]) == repr(arrays)
    assert np.isnan(extra["nan"])


def test_every_generator_goes_on_from_the_save(tmp_path):
    def draw():
        return (
            torch.rand(()).item(),
            torch.rand((), device="xla").item(),
            random.random(),
            np.random.rand(),
        )

    draw()
    instep.save(tmp_path)
    expected = draw()
    instep.load(tmp_path)
    assert draw() == expected


def test_a_cosine_schedule_resumes_into_a_new_optimizer(tmp_path):
    def build(lr):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def rates(optimizer, schedule, model):
        for _ in range(4):
            optimizer.step()
            schedule.step()
            yield optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["initial_lr"]

    unbroken, resumed = build(0.1), build(7.0)
    list(rates(**unbroken))
    instep.save(tmp_path, **unbroken)
    instep.load(tmp_path, **resumed)
    assert list(rates(**resumed)) == list(rates(**unbroken))


def test_optimizer_state_follows_names_and_not_order(tmp_path):
    run, model = Run(), Net()
    run.step()
    instep.save(tmp_path, model=run.model, optimizer=run.optimizer)
    optimizer = torch.optim.AdamW(list(model.parameters())[::-1])
    instep.load(tmp_path, model=model, optimizer=optimizer)
    for new, old in zip(model.parameters(), run.model.parameters(), strict=True):
        assert_same(optimizer.state[new], run.optimizer.state[old])


def test_a_checkpoint_of_the_first_format_still_opens():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    extra = instep.load(ROOT / "tests" / "data" / "checkpoint-v1", model=model, optimizer=optimizer)
    assert extra == {"step": 7, "best": (float("inf"), "none")}
    assert model.weight.tolist() == [[0, 1], [2, 3]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 1], [1, 1]]
    assert optimizer.param_groups[0]["momentum"] == 0.9


def test_keep_leaves_the_newest_saves_and_the_users_files(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for step in range(4):
        instep.save(tmp_path, step=step, keep=2)
    assert names_in(tmp_path) == ["notes", "save-000003", "save-000004"]
    assert instep.load(tmp_path) == {"step": 3}
    assert instep.load(tmp_path / "save-000003") == {"step": 2}
    instep.save(tmp_path, keep=None)
    assert len(names_in(tmp_path)) == 4


@pytest.mark.parametrize("writers", ["all", "first"])
@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_a_url_serves_as_a_path(tmp_path, scheme, writers):
    url = f"{scheme}://{tmp_path}/run"

    def save_twice():
        for seed in 1, 2:
            instep.save(url, **Run(SPLIT, seed=seed).state, writers=writers)

    on_threads(4, save_twice)
    model = Net()
    instep.load(url, model=model)
    assert_same(model.state_dict(), Net(seed=2).state_dict())
    fs, path = fsspec.url_to_fs(url)
    assert len(fs.find(path)) == (5 if writers == "all" else 1)


class Store(MemoryFileSystem):
    """Its uploads can be held up, or fail as on a full disk."""

    protocol = "store"
    is_open = threading.Event()
    full_at = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("store://"))

    def put_file(self, source, target, **options):
        assert self.is_open.wait(60)
        if self.full_at and self.full_at in target:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().put_file(source, target, **options)


@pytest.fixture
def store():
    fsspec.register_implementation("store", Store, clobber=True)
    Store.is_open.set()
    Store.full_at = None
    return f"store://{uuid.uuid4().hex}"


@pytest.mark.parametrize("call", ["save", "load"])
def test_no_failed_look_at_the_store_loses_a_save(store, monkeypatch, call):
    looks_left = -1

    def flaky(look):
        def method(self, path, *args, **options):
            nonlocal looks_left
            looks_left -= 1
            if looks_left == -1:
                raise OSError("503")
            return look(self, path, *args, **options)

        return method

    for name in "info", "ls", "cat_file":
        monkeypatch.setattr(Store, name, flaky(getattr(Store, name)))
    for name in "isfile", "isdir":  # As real stores have them.
        monkeypatch.setattr(Store, name, getattr(fsspec.AbstractFileSystem, name))
    for failing in itertools.count():
        url = f"{store}/{failing}"
        for step in 1, 2:
            instep.save(url, step=step, keep=2)
        Store.full_at, looks_left = f"{url.removeprefix('store://')}/save-000003", failing
        try:
            assert getattr(instep, call)(url) == {"step": 2}
        except OSError as error:
            if not re.search("503|No space left", str(error)):
                raise
        has_failed, looks_left = looks_left < 0, -1
        assert instep.load(url) == {"step": 2}
        Store().rm(url, recursive=True)
        if not has_failed:
            break


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?"])
def test_a_name_like_a_pattern_touches_no_other_run(store, tmp_path, name):
    instep.save(f"{store}/run1", step=1)
    instep.save(tmp_path / "run1", step=1)
    for step in 2, 3:
        with pytest.raises(ValueError, match=r"for a pattern.*Choose a name"):
            instep.save(f"{store}/{name}", step=step)
        instep.save(tmp_path / name, step=step)
    assert instep.load(f"{store}/run1") == instep.load(tmp_path / "run1") == {"step": 1}
    assert instep.load(tmp_path / name) == {"step": 3}


def test_a_save_removes_only_its_own_files(tmp_path):
    instep.save(tmp_path, step=0)
    mine = ["save-000001/notes", "save-000002/notes", "save-000003", "save-20261225/notes"]
    mine += ["save-000000/checkpoint.json"]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    for step in 1, 2:
        instep.save(tmp_path, step=step)
    files = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}
    assert files == {*mine, "save-000005/checkpoint.json", "save-000005/part-00000.safetensors"}
    assert instep.load(tmp_path) == {"step": 2}


def test_keep_leaves_a_save_that_is_linked_from_another_run(tmp_path):
    instep.save(tmp_path / "old", step=1)
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "save-000001").symlink_to(tmp_path / "old" / "save-000001")
    assert instep.load(tmp_path / "new") == {"step": 1}
    instep.save(tmp_path / "new", step=2)
    assert instep.load(tmp_path / "old") == {"step": 1}


def test_a_save_that_lost_its_manifest_is_refused_and_kept(tmp_path):
    instep.save(tmp_path, step=1)
    manifest = tmp_path / "save-000001" / "checkpoint.json"
    manifest.rename(tmp_path / "aside")
    for path in tmp_path, manifest.parent:
        with pytest.raises(ValueError, match=r"checkpoint\.json is missing"):
            instep.load(path)
    instep.save(tmp_path, step=2)
    assert instep.load(tmp_path) == {"step": 2}
    (tmp_path / "aside").rename(manifest)
    assert instep.load(manifest.parent) == {"step": 1}


def test_a_removal_that_was_cut_short_is_not_damage_and_is_finished_later(store, monkeypatch):
    instep.save(store, step=1)
    with monkeypatch.context() as patch:
        remove = Store.rm_file

        def all_but_parts(self, path):
            if "part-" in path:
                raise OSError("503")
            remove(self, path)

        patch.setattr(Store, "rm_file", all_but_parts)
        instep.save(store, step=2)
        Store.full_at = "save-000003/part-00001"
        with pytest.raises(instep.ReplicaError, match="No space left"):
            on_threads(2, lambda: instep.save(store, step=3))
    assert len(Store().ls(store)) == 3
    assert instep.load(store) == {"step": 2}
    instep.save(store, step=4)
    assert len(Store().ls(store)) == 1


@pytest.mark.parametrize("writers", ["all", "first"])
def test_the_next_save_removes_the_draft_that_a_kill_left(tmp_path, monkeypatch, writers):
    def die(tensors, draft, metadata):
        raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", die)
        patch.setattr(tempfile.TemporaryDirectory, "cleanup", lambda self: self._finalizer.detach())
        patch.setattr("instep._checkpoint.folder.Save.discard", lambda _: None)
        for name in "run", "other":
            with pytest.raises(OSError, match="killed"):
                instep.save(tmp_path / name, writers=writers)
    assert len(list(tmp_path.rglob(".writing-*"))) == 2
    for name, left in ("run", 1), ("other", 0):
        instep.save(tmp_path / name, writers=writers)
        assert len(list(tmp_path.rglob(".writing-*"))) == left


class Wrapper:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


@pytest.mark.parametrize("layout", [(2, 1, "parameters"), (1, 2, None)], ids=str)
def test_copies_of_shards_are_refused(tmp_path, layout):
    def save():
        run = Run(layout)
        run.step()
        model, average = run.model, torch.nn.Module()
        average.register_buffer("up", model.up.weight.detach().clone())
        for given in (
            {"best": model.state_dict()},
            {"model": model, "best": model.state_dict()},
            {"model": model, "best": model.state_dict(), "writers": "first"},
            {"model": model, "optimizer": Wrapper(run.optimizer)},
            {"model": model, "average": average},
        ):
            with pytest.raises(ValueError, match=r"copy of a shard.*full_state_dict"):
                instep.save(tmp_path / "run", **given)
        assert not names_in(tmp_path)
        best, own = instep.full_state_dict(model), torch.full((17,), float(instep.ordinal()))
        instep.save(tmp_path / "run", **run.state, best=best, own=own)
        assert_same(instep.load(tmp_path / "run"), {"best": best, "own": torch.zeros(17)})

    on_threads(2, save)


def test_replicas_agree_on_what_there_is_to_load(tmp_path):
    def load():
        ordinal, model = instep.ordinal(), Net()
        file = tmp_path / str(ordinal)
        with pytest.raises(FileNotFoundError):
            instep.load(file)
        for holder in 0, 1:
            if ordinal == holder:
                instep.save(f"{file}-{holder}", model=Net(seed=1), writers="each")
            with pytest.raises(ValueError, match=f"Replica {1 - holder} has no such file"):
                instep.load(f"{file}-{holder}", model=model)
        instep.save(file, model=Net(seed=1), own=ordinal, writers="each")
        assert instep.load(file) == {"own": ordinal}
        if ordinal == 1:
            file.write_bytes(b"")
        with pytest.raises(ValueError, match="1 is damaged"):
            instep.load(file, model=model)
        assert_same(model.state_dict(), Net().state_dict())

    on_threads(2, load)


def test_one_replica_loads_only_if_it_says_that_it_is_alone(tmp_path):
    instep.save(tmp_path / "folder", step=1)
    instep.save(tmp_path / "file", step=1, writers="first")

    def load(name, alone):
        return instep.ordinal() == 1 and instep.load(tmp_path / name, alone=alone)

    for name in "folder", "file":
        assert on_threads(2, load, name, True) == [False, {"step": 1}]
    with pytest.raises(instep.ReplicaError, match="alone=True"):
        on_threads(2, load, "file", False)


def test_one_file_keeps_every_replicas_random_state(tmp_path):
    def draw_twice():
        torch.xla.manual_seed(5 + instep.ordinal())
        instep.save(tmp_path / "file", writers="first")
        expected = torch.rand((), device="xla").item()
        instep.load(tmp_path / "file")
        assert torch.rand((), device="xla").item() == expected
        return expected

    assert len(set(on_threads(2, draw_twice))) == 2


def test_a_background_save_keeps_the_state_of_its_moment(store):
    def train_while_saving():
        run = Run((2, 1, None))
        expected, count = instep.full_state_dict(run.model), torch.tensor(1)
        instep.save(store, **run.state, count=count, wait=False)
        count += 1
        run.model.up.weight.detach().add_(1)
        instep.sync(wait=True)
        return expected

    Store.is_open.clear()
    expected = on_threads(2, train_while_saving)[0]
    Store.is_open.set()
    model = Net()
    assert instep.load(store, model=model) == {"count": 1}
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("wait", [True, False])
def test_one_full_disk_fails_the_save_everywhere_and_leaves_the_last(store, wait):
    Store.full_at = "save-000002/part-00001"

    def save_twice():
        instep.save(store, step=1)
        with pytest.raises(OSError, match="No space left"):
            instep.save(store, step=2, wait=wait).wait()
        return instep.load(store)

    assert on_threads(2, save_twice) == [{"step": 1}] * 2
    assert len(Store().ls(store)) == 1


def test_the_next_save_reports_a_failed_background_one(store):
    Store.full_at = "save-000001"
    instep.save(store, wait=False)
    with pytest.raises(OSError, match="No space left"):
        instep.save(store)


def test_one_replica_saves_alone_while_all_are_saving(store):
    def save():
        everyones = instep.save(f"{store}/all", step=1, wait=False)
        if instep.ordinal() == 1:
            instep.save(f"{store}/best", step=2, writers="each")
            assert instep.load(f"{store}/best", alone=True) == {"step": 2}
        everyones.wait()

    on_threads(2, save)
    assert instep.load(f"{store}/all") == {"step": 1}


def test_a_script_finishes_its_background_saves_and_fails_if_one_did(tmp_path):
    source = """
        import sys, instep
        instep.save(sys.argv[1] + "/good", step=1, wait=False)
        instep.save(sys.argv[0] + "/under-a-file", writers="each", wait=False)
    """
    job = Job(sys.executable, write_script(tmp_path, source), tmp_path).finish()
    assert job.status == 1
    assert "a save with wait=False failed" in job.stderr
    assert instep.load(tmp_path / "good") == {"step": 1}


def test_disks_that_are_not_shared_fail_the_save(tmp_path, monkeypatch):
    class OwnDisk(DirFileSystem):
        protocol = "own"
        cachable = False

        def __init__(self):
            super().__init__(str(tmp_path / str(instep.ordinal())), fsspec.filesystem("file"))

    fsspec.register_implementation("own", OwnDisk, clobber=True)
    monkeypatch.setattr("instep._checkpoint.folder._PATIENCE_SECONDS", 0.2)

    def save():
        with pytest.raises(OSError, match=r"cannot be seen from here.*shared disk"):
            instep.save("own://run", step=1)
        instep.barrier()

    on_threads(2, save)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("then", ["ends", "trains", "waits", "loads"])
def test_a_save_by_one_replica_names_the_call(tmp_path, then):
    def save_if_better():
        if instep.ordinal() == 1:
            instep.save(tmp_path, model=Net())
        elif then == "trains":
            instep.all_reduce(torch.ones(2, device=instep.device())).cpu()
        elif then == "waits":
            instep.barrier()
        elif then == "loads":
            instep.load(tmp_path)

    with pytest.raises(instep.ReplicaError, match=r"(Every replica must call|called) instep\.save"):
        on_threads(2, save_if_better)


def test_replicas_that_save_different_models_are_refused(tmp_path):
    with pytest.raises(instep.ReplicaError, match=r"replicas 0 and 1 differ in down\.weight"):
        on_threads(2, lambda: instep.save(tmp_path, model=Net(hidden=4 + instep.ordinal())))


def test_one_file_from_the_first_replica_is_plain_safetensors(tmp_path):
    file = tmp_path / "new" / "model.safetensors"
    on_threads(4, lambda: instep.save(file, model=Run(SPLIT, seed=3).model, writers="first").wait())
    model = Net()
    safetensors.torch.load_model(model, file)
    assert_same(model.state_dict(), Net(seed=3).state_dict())
    (tmp_path / "usual").touch()
    assert file.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert names_in(file.parent) == [file.name]


def test_each_replica_saves_and_loads_on_its_own(tmp_path):
    def save_and_load():
        ordinal = instep.ordinal()
        saved, loaded = Run((1, 2, None), seed=5).model, Run((1, 2, None)).model
        for _ in range(1 + ordinal):
            instep.save(tmp_path / str(ordinal), model=saved, own=ordinal, writers="each")
            extra = instep.load(tmp_path / str(ordinal), model=loaded, alone=True)
            assert extra == {"own": ordinal}
        assert_same(loaded.state_dict(), saved.state_dict())

    on_threads(2, save_and_load)
    with pytest.raises(ValueError, match=r"lacks part of up\.weight"):
        instep.load(tmp_path / "0", model=Net())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save():
        run = Run(seed=9)
        run.step()
        for _ in range(2):
            instep.save(folder, model=run.model, optimizer=run.optimizer, keep=2)

    on_threads(2, save)
    return folder


def test_the_replicas_share_the_writing_and_write_nothing_twice(saved):
    parts = [safetensors.torch.load_file(file) for file in saved.glob("save-000002/*.safetensors")]
    sizes = [sum(x.numel() for x in part.values() if x.dim()) for part in parts]
    assert sum(sizes) == 3 * sum(parameter.numel() for parameter in Net().parameters())
    assert min(sizes) > 0.4 * sum(sizes)


def edit(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("pickled code ran",)


PART, MANIFEST = "part-00001.safetensors", "checkpoint.json"
DAMAGE = {
    "cut": (PART, edit(lambda data: data[:-1])),
    "cut in its header": (PART, edit(lambda data: data[:100])),
    "emptied": (PART, edit(lambda _: b"")),
    "grown": (PART, edit(lambda data: data + b"\0")),
    "a bit flipped": (PART, edit(lambda data: data[:-1] + bytes([data[-1] ^ 1]))),
    "a dtype changed": (PART, edit(lambda data: data.replace(b'"dtype":"F32"', b'"dtype":"I32"'))),
    "a rate changed": ("part-00000.safetensors", edit(lambda data: data.replace(b"0.02", b"0.03"))),
    "a pickle": (PART, edit(lambda _: pickle.dumps(Trap()))),
    "removed": (PART, os.remove),
    "of another save": (
        PART,
        lambda file: shutil.copy(file.parents[1] / "save-000001" / PART, file),
    ),
    "a manifest removed": (MANIFEST, os.remove),
    "a manifest cut": (MANIFEST, edit(lambda data: data[:-5])),
    "a part unlisted": (MANIFEST, edit(lambda data: data.replace(b'"parts": 2', b'"parts": 1'))),
    "a later version": (
        MANIFEST,
        edit(lambda data: json.dumps(json.loads(data) | {"version": 2}).encode()),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name_and_changes_no_replica(saved, tmp_path, damage):
    name, harm = DAMAGE[damage]
    harm(shutil.copytree(saved, tmp_path / "run") / "save-000002" / name)

    def load():
        model = Net()
        with pytest.raises(ValueError, match=f"nothing was changed.*save-000002/{name}"):
            instep.load(tmp_path / "run", model=model)
        assert_same(model.state_dict(), Net().state_dict())

    on_threads(2, load)


def with_attribute(name, value):
    model = Net()
    setattr(model, name, value)
    return {"model": model}


def with_optimizer(make):
    model = Net()
    return {"model": model, "optimizer": make(list(model.parameters()))}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {"model": Net(hidden=4)}, r"up\.weight has shape \[12, 6\] .* and \[4, 6\] here"),
        (lambda: with_attribute("more", torch.nn.Linear(1, 1)), r"lacks more\.bias"),
        (lambda: with_attribute("down", None), r"has the unknown down\.bias"),
        (lambda: with_optimizer(torch.optim.SGD), "was AdamW, and is now SGD"),
        (lambda: with_optimizer(lambda p: torch.optim.AdamW(p[1:])), r"groups of \[5\].*\[4\]"),
        (lambda: {"model": Net(), "scaler": Run().schedule}, "no object named scaler"),
    ],
)
def test_a_mismatch_is_refused_before_any_weight_changes(saved, build, message):
    given = build()
    before = copy.deepcopy(given["model"].state_dict())
    with pytest.raises(ValueError, match=message):
        instep.load(saved, **given)
    assert_same(given["model"].state_dict(), before)


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    instep.save(tmp_path, **with_attribute("head", torch.nn.Linear(6, 11, bias=False)))
    with pytest.raises(ValueError, match="are tied in model, but not in the checkpoint"):
        instep.load(tmp_path, model=Net())


def test_bad_calls_say_what_to_do(tmp_path, saved):
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        instep.load(tmp_path / "nothing")
    with pytest.raises(TypeError, match="options/f is of type function, which only pickle"):
        instep.save(tmp_path, options={"f": names_in})
    with pytest.raises(TypeError, match="Module itself, not OrderedDict"):
        instep.save(tmp_path, model=Net().state_dict())
    with pytest.raises(ValueError, match="keep must be a positive integer"):
        instep.save(tmp_path, keep=0)
    with pytest.raises(IsADirectoryError, match="Name the file"):
        instep.save(tmp_path, writers="first")
    with pytest.raises(ValueError, match="Pass the folder"):
        instep.load(saved / "save-000002" / "part-00000.safetensors")
    assert not names_in(tmp_path)


def test_torch_save_of_a_device_state_loads_on_another_replica(tmp_path):
    torch.save(on_device(seed=4).state_dict(), tmp_path / "state.pt")

    def load():
        state = torch.load(tmp_path / "state.pt")
        assert state["up.weight"].device == instep.device()
        return state

    assert_same(instep.launch(load, replicas=2)[1], Net(seed=4).state_dict())
