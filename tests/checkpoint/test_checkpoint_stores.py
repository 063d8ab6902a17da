"""Saves on disks and stores that are slow, full, shared with others or cut short."""

import errno
import itertools
import re
import sys
import tempfile
import threading
import uuid

import fsspec
import pytest
import safetensors.torch
import torch
from checkpoint_support import SPLIT, Net, Run, assert_same, names_in, on_threads, without_locks
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import instep
from support import Job, write_script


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
        state = Run(SPLIT).state
        for seed in 1, 2:
            state["model"].load_state_dict(Net(seed=seed).state_dict())
            instep.save(url, **state, writers=writers)

    on_threads(4, save_twice)
    model = Net()
    instep.load(url, model=model)
    assert_same(model.state_dict(), Net(seed=2).state_dict())
    fs, path = fsspec.url_to_fs(url)
    assert len(without_locks(fs.find(path))) == (5 if writers == "all" else 1)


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
    assert set(without_locks(files)) == {
        *mine,
        "save-000005/checkpoint.json",
        "save-000005/part-00000.safetensors",
    }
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
    assert len(without_locks(Store().ls(store, detail=False))) == 3
    assert instep.load(store) == {"step": 2}
    instep.save(store, step=4)
    assert len(without_locks(Store().ls(store, detail=False))) == 1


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
    assert len(without_locks(Store().ls(store, detail=False))) == 1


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
