"""A resumed run is the unbroken run."""

import itertools
import os
import random
import re
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from checkpoint_support import Net, Run, assert_same, on_threads
from torch.utils.data import DataLoader, IterableDataset

import instep
from support import INSTEP, ROOT, Job, write_script

LAYOUTS = [(1, 2, None), (2, 1, "optimizer"), (2, 2, "parameters")]


def in_layout(layout, fn, *args):
    return on_threads(layout[0] * layout[1], fn, layout, *args)


@pytest.mark.parametrize("saved_in", LAYOUTS, ids=str)
def test_any_layout_resumes_in_any_other(tmp_path, saved_in):
    def begin(layout):
        run = Run(layout)
        losses = run.steps(4)
        instep.save(tmp_path, **run.state)
        return losses, instep.full_state_dict(run.model)

    def go_on(layout):
        run = Run(layout, seed=1)
        instep.load(tmp_path, **run.state)
        return instep.full_state_dict(run.model), run.steps(4), instep.full_state_dict(run.model)

    eager, plain = Run(), Net()
    expected = eager.steps(8)
    first_losses, saved = in_layout(saved_in, begin)[0]
    plain.load_state_dict(saved)
    assert saved["head.weight"] is saved["embed.weight"]
    for layout in LAYOUTS:
        for loaded, losses, final in in_layout(layout, go_on):
            assert_same(loaded, saved)
            assert first_losses + losses == pytest.approx(expected, abs=1e-4)
            torch.testing.assert_close(final, eager.model.state_dict(), rtol=0, atol=1e-4)


TRAINING = """
    import os, sys
    import instep
    from checkpoint_support import Run

    def train(folder, saves):
        run = Run((2, 1, "parameters"), dropout=0.2)
        try:
            done = instep.load(folder, **run.state)["step"]
        except FileNotFoundError:
            done = 0
        for step in range(done + 1, 41):
            loss = run.step()
            if instep.ordinal() == 0:
                os.write(1, f"{saves} {step} {loss.hex()}\\n".encode())
            if saves:
                instep.save(folder, **run.state, step=step, wait=step % 2 == 0)

    train(sys.argv[1], saves=True)
    train(sys.argv[1] + "-unbroken", saves=False)
"""


def test_a_run_that_is_killed_at_random_gives_the_same_losses_bit_for_bit(tmp_path):
    folder = tmp_path / "run"
    command = *INSTEP, "run", "--replicas", 2, write_script(tmp_path, TRAINING), folder
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    chance, output = random.Random(), ""
    for during_a_save in True, False:
        job = Job(*command, env=env)
        for _ in range(chance.randint(3, 8)):
            output += os.read(job.process.stdout.fileno(), 1 << 16).decode()
        time.sleep(chance.uniform(0, 0.05))
        victim = replica_of(job, 0 if during_a_save else 1)
        if during_a_save:
            stop_during_a_save(victim, folder)
        os.kill(victim, signal.SIGKILL)
        assert job.finish().status != 0
        output += job.stdout
    last = Job(*command, env=env).succeed().stdout
    assert not last.startswith("True 1 ")
    lines = [line.partition(" ") for line in (output + last).splitlines()]
    broken, unbroken = ({rest for saves, _, rest in lines if saves == s} for s in ("True", "False"))
    assert len(unbroken) == 40
    assert broken == unbroken
    assert len(os.listdir(folder)) == 1


def replica_of(job, ordinal):
    mark = f"\0RANK={ordinal}\0".encode()
    return next(pid for pid in job.processes() if mark in Path(f"/proc/{pid}/environ").read_bytes())


def stop_during_a_save(pid, folder):
    while True:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.01)
        if any(folder.glob("*/pending.json")):
            return
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.002)


def test_processes_agree_on_a_sigterm_and_outlive_a_full_disk(tmp_path):
    def work():
        model, answers = Net(seed=2).to(instep.device()), []
        for step in range(4):
            if (instep.ordinal(), step) == (1, 2):
                signal.raise_signal(signal.SIGTERM)
            answers.append(instep.preempted())
        instep.save(tmp_path, model=model, step=1, wait=False).wait()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if instep.ordinal() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(OSError, match=r"Cannot write .*part-00001"):
            instep.save(tmp_path, model=Net(), step=2)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return answers

    assert instep.launch(work, replicas=2) == [[False, False, True, True]] * 2
    model = Net()
    assert instep.load(tmp_path, model=model) == {"step": 1}
    assert_same(model.state_dict(), Net(seed=2).state_dict())
    assert os.listdir(tmp_path) == ["save-000001"]


def test_threads_agree_on_a_sigterm():
    def ask_twice():
        before = instep.preempted()
        if instep.ordinal() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)  # For the main thread to run the handler.
        return before, instep.preempted()

    assert on_threads(2, ask_twice) == [(False, True)] * 2
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_main_job_saves_when_one_replica_is_preempted_and_resumes_in_another_layout(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, n_positions=8)
    for part in tokenizer, transformers.GPT2LMHeadModel(config):
        part.save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text("One two three four five. " * 50)
    script = ROOT / "examples" / "finetune.py", "--text", tmp_path / "text", "--length", 8
    script += "--model", tmp_path / "start", "--output", tmp_path / "end", "--resume"
    checkpoint = tmp_path / "end" / "checkpoint"

    job = Job(
        *(*INSTEP, "run", "--replicas", 2, *script),
        *("--tensor-parallel", 2, "--steps", 100_000, "--save-every", 3),
    )
    while job.process.poll() is None and not checkpoint.exists():
        time.sleep(0.05)
    os.kill(replica_of(job, 1), signal.SIGTERM)
    stopped = re.search(r"Preempted\. Step (\d+) is saved", job.finish().stderr)
    assert stopped, job.stderr
    step = int(stopped[1])
    assert instep.load(checkpoint) == {"step": step}

    job = Job(sys.executable, *script, "--steps", step + 1, "--save-every", 1).succeed()
    assert f"{step}/{step + 1} [00:00<?" in job.stderr
    end = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end")
    saved = transformers.GPT2LMHeadModel(config)
    assert instep.load(checkpoint, model=saved) == {"step": step + 1}
    assert_same(end.state_dict(), saved.state_dict())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(9) + 100 * instep.ordinal())


SOURCES = {
    "shuffled": lambda: DataLoader(range(11), 2, shuffle=True),
    "with a worker": lambda: DataLoader(range(11), 4, shuffle=True, num_workers=1),
    "unbatched": lambda: DataLoader(torch.arange(4), None, shuffle=True),
    "batches of its own": lambda: DataLoader(range(9), batch_sampler=[[0, 1, 2], [3], [4, 5], [8]]),
    "a stream": lambda: DataLoader(Stream(), 2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_loader_resumes_from_every_position(tmp_path, source):
    def endless(loader):
        return (batch.tolist() for _ in itertools.count() for batch in loader)

    loader = instep.loader(SOURCES[source](), instep.Mesh(data=1))
    batches, expected = endless(loader), []
    for position in range(12):
        instep.save(tmp_path / str(position), loader=loader)
        expected.append((next(batches), torch.rand(()).item()))
    for position in range(8):
        resumed = instep.loader(SOURCES[source](), instep.Mesh(data=1))
        instep.load(tmp_path / str(position), loader=resumed)
        rest = [(batch, torch.rand(()).item()) for batch in itertools.islice(endless(resumed), 5)]
        assert rest == expected[position : position + 5]


def test_another_batch_size_still_sees_each_sample_once(tmp_path):
    def read(batch_size, resumes):
        mesh = instep.Mesh(data=instep.world_size())
        loader = instep.loader(DataLoader(range(29), batch_size, shuffle=True), mesh)
        if resumes:
            instep.load(tmp_path, loader=loader)
        batches = [batch.tolist() for batch in itertools.islice(loader, None if resumes else 2)]
        instep.save(tmp_path, loader=loader)
        return list(itertools.chain(*batches))

    seen = on_threads(2, read, 2, False) + on_threads(3, read, 3, True)
    assert sorted(itertools.chain(*seen)) == list(range(29))


def test_a_stream_resumes_only_on_as_many_replicas(tmp_path):
    def build():
        own = list(torch.arange(20) + 100 * instep.ordinal())
        return instep.loader(own, instep.Mesh(data=instep.world_size()))

    def stop_and_resume():
        loader, resumed = build(), build()
        list(itertools.islice(loader, 11))
        instep.save(tmp_path, loader=loader)
        instep.load(tmp_path, loader=resumed)
        return [item.item() for item in resumed]

    assert on_threads(2, stop_and_resume) == [list(range(11, 20)), list(range(111, 120))]
    with pytest.raises(ValueError, match="resumes only on as many"):
        instep.load(tmp_path, loader=build())
