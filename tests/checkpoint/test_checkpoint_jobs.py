"""Jobs that follow or meet each other at one path, and the real s3fs against moto's server."""

import contextlib
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time

import pytest
from checkpoint_support import assert_same, names_in
from common import Net

import instep
from program_support import Results
from support import INSTEP, ROOT, Job, write_script

each_place = pytest.mark.parametrize("place", ["disk", "s3"])


@pytest.fixture(scope="module")
def s3_environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Without keys of its own, a client asks a cloud's metadata server for some.
    environment = {
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
    }
    command = sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.1)
            assert server.poll() is None, "moto's server did not start"
            yield environment
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def jobs(s3_environment, tmp_path_factory):
    """Jobs in turn. The last starts while the one before is running, which is then killed."""
    root = tmp_path_factory.mktemp("jobs")

    def start(name, cases, replicas=None):
        (root / name).mkdir()
        launcher = [*INSTEP, "run", "--replicas", replicas] if replicas else [sys.executable]
        program = ROOT / "tests" / "programs" / "checkpoint_jobs.py"
        return Job(*launcher, program, root / name, *cases.split(), env=s3_environment)

    def wait_for(job, file):
        while job.process.poll() is None and not file.exists():
            time.sleep(0.05)

    first = start("first", "bucket round_trip weights mistyped_bucket first_run at_exit", 2)
    first.finish()
    start("new", "after_exit new_run").succeed()
    start("resumed", "resumed_run").succeed()
    with contextlib.ExitStack() as stack:
        holder = start("killed", "resumed_run until_killed")
        stack.callback(holder.finish)
        stack.callback(holder.process.kill)
        wait_for(holder, root / "killed" / "ready")
        rival = start("rival", "rival kill heir")
        wait_for(rival, root / "rival" / "kill")
    (root / "rival" / "kill").unlink(missing_ok=True)
    rival.succeed()
    return {name: Results(root / name) for name in ("first", "new", "resumed", "rival")}, first


@pytest.mark.parametrize("writers", ["all", "first"])
def test_a_save_to_s3_loads_in_another_layout(jobs, writers):
    for found, kept in jobs[0]["first"]["round_trip"]:
        assert_same(found[writers], ({"step": 2}, Net(2).state_dict()))
        assert kept == [2, 3]


def test_weights_come_from_s3_if_the_library_accepts_their_header(jobs):
    for weights, (overlapping, empty) in jobs[0]["first"]["weights"]:
        assert_same(weights, Net(3).state_dict())
        assert re.match("ValueError: s3://bucket/overlapping is damaged.*offset", overlapping)
        assert re.match("ValueError: s3://bucket/empty is damaged.*cut short", empty)


def test_a_mistyped_bucket_is_named_and_not_created(jobs):
    for errors, buckets in jobs[0]["first"]["mistyped_bucket"]:
        assert buckets == ["bucket"]
        assert all(error.startswith("OSError: There is no bucket s3://buckte") for error in errors)


def test_a_save_to_s3_that_outlives_its_script_is_finished(jobs):
    results, job = jobs
    assert job.status == 0, job.stderr
    [(extra, weights, names)] = results["new"]["after_exit"]
    assert (extra, names) == ({"step": 4}, ["save-000001"])
    assert_same(weights, Net(4).state_dict())


@each_place
def test_a_new_run_leaves_an_earlier_ones_checkpoints(jobs, place):
    assert jobs[0]["new"]["new_run"][0][place] == ([1, 2, 4], [4, 2, 4, 2])


@each_place
def test_a_resumed_run_replaces_only_what_it_went_on_from(jobs, place):
    assert jobs[0]["resumed"]["resumed_run"][0][place] == ([1, 2, 5], ["file", "file.~1~"])


@each_place
def test_a_path_is_one_jobs_until_that_ends_or_is_killed(jobs, place):
    for error in jobs[0]["rival"]["rival"][0][place]:
        assert re.match(r"OSError: save: \S+ is in use by process \d+ on .*path of its own", error)
    assert jobs[0]["rival"]["heir"][0][place] == [9, 9]


def test_saves_of_the_first_format_are_a_runs_own_once_it_has_loaded_them(tmp_path):
    for name in "new", "resumed":
        shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", tmp_path / name)
    instep.load(tmp_path / "resumed")
    for name in "new", "resumed":
        instep.save(tmp_path / name)
    assert names_in(tmp_path / "new") == ["save-000001", "save-000002"]
    assert names_in(tmp_path / "resumed") == ["save-000002"]


def test_a_file_that_is_no_checkpoint_is_kept_too(tmp_path):
    (tmp_path / "model.safetensors").write_text("pretrained")
    instep.save(tmp_path / "model.safetensors", writers="each")
    assert (tmp_path / "model.safetensors.~1~").read_text() == "pretrained"


def test_a_script_lends_its_path_to_the_replicas_that_it_launches(tmp_path):
    instep.save(tmp_path, step=1)
    instep.launch(lambda: instep.save(tmp_path, step=instep.load(tmp_path)["step"] + 1).path)
    assert instep.load(tmp_path) == {"step": 2}


def test_a_path_for_each_step_leaves_no_locks_behind(tmp_path):
    for step in range(3):
        instep.save(tmp_path / str(step))
    assert len(list(tmp_path.glob("*/.lock"))) <= 1


def test_the_next_upload_removes_the_draft_of_one_that_was_killed(tmp_path, monkeypatch):
    source = """
        import os, fsspec, instep
        type(fsspec.filesystem("memory")).put_file = lambda *_: os.kill(os.getpid(), 9)
        instep.save("memory://run")
    """
    Job(sys.executable, write_script(tmp_path, source), env={"TMPDIR": str(tmp_path)}).finish()
    assert list(tmp_path.glob("*/draft"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    instep.save(f"memory://{tmp_path}")
    assert not list(tmp_path.glob("*/draft"))
