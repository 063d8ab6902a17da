"""A slow step explains itself."""

import inspect
import json
import re
import warnings

import pytest
import torch
from torch import nn

import instep
from support import INSTEP, Job, write_script


def here(lines_down):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + lines_down}"


@pytest.fixture
def warned():
    """Returns the words of the warnings so far."""
    instep.sync()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught]


def test_new_lengths_are_warned_of_once(warned):
    line = here(3)
    for length in 140, 139, 138, 137, 128, 117, 116, 115:
        x = torch.ones(2, length).to("xla")
        total = x.sin().sum()
        total.item()
        total = x.cos()
        instep.sync()
    [warning] = warned()
    assert f"{line}: aten::sin has input length 117, was 128 (dim 1 of f32[2, 117])" in warning
    assert "pad to a few sizes" in warning


def test_a_step_that_grows_is_warned_of(warned):
    x = torch.ones(11).to("xla")
    for count in range(1, 8):
        y = x
        for _ in range(count):
            y = y.tanh()
        instep.sync()
    [warning] = warned()
    assert f"{here(-3)}: a step of 6 ops, was 5" in warning


def test_unlike_programs_at_one_line_are_not_warned_of(warned):
    x = torch.ones(13).to("xla")
    for op in torch.sin, torch.cos, torch.exp, torch.tanh, torch.neg, torch.abs, torch.log:
        op(x).cpu()
    assert warned() == []


def test_generated_code_is_never_the_line_to_blame(warned):
    x, function = torch.ones(14).to("xla"), eval("lambda x: x.sin().cpu()")
    for length in range(7, 14):
        function(x[:length])
    [warning] = warned()
    assert f"because of {here(-2)}: " in warning


def train(read):
    model = nn.Linear(3, 1).to("xla")
    optimizer, total = torch.optim.SGD(model.parameters(), 0.1), 0
    for step in range(12):
        loss = model(torch.ones(1 + step % 2, 3, device="xla")).square().mean()
        loss.backward()
        read("before", step, loss)
        optimizer.step()
        optimizer.zero_grad()
        total = total + loss.detach()
        read("after", step, total)


def test_a_read_that_cuts_every_step_is_warned_of_once(warned):
    train(lambda when, _, loss: when == "before" and loss.item())
    [warning] = warned()
    assert f"The read at {here(-2)} cuts every step in two" in warning


def test_a_few_sizes_and_harmless_reads_are_not_warned_of(warned):
    train(lambda when, step, loss: (when == "after" or step % 4 == 0) and loss.item())
    assert warned() == []


def test_the_profiler_shows_compilations_and_executions(tmp_path):
    with torch.profiler.profile() as profile:
        for _ in range(2):
            (torch.ones(3, 41, device="xla") * 2).sum().item()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    starts = {
        name: [event["ts"] for event in events if event.get("name") == name]
        for name in ("aten::sum", "instep::compile", "instep::execute")
    }
    [compiled], [first, second] = starts["instep::compile"], starts["instep::execute"]
    assert min(starts["aten::sum"]) < compiled < first < max(starts["aten::sum"]) < second


def test_the_report_tells_of_each_replica(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, instep, torch
        for length in 5, 6:
            x = torch.ones(length).to("xla") * 2
            with torch.profiler.profile() as profile:
                instep.all_reduce(x).cpu()
        assert "instep::all_reduce" in [event.name for event in profile.events()]
        if instep.ordinal() == 1:
            x.nonzero()
        sys.exit()
        """,
    )
    job = Job(*INSTEP, "run", "--report", "--replicas", 2, script).succeed()
    _, first, second = re.split(r"instep: report of replica \d", job.stderr)
    for report in first, second:
        assert "executions: 2, with 2 collectives\n  compilations: 2\n" in report
        assert f"1 for {script}:3: aten::mul has input length 6, was 5" in report
        assert re.search(r"tracing .* compute .* collectives .* waiting .*\n  peak memory", report)
    assert "fallbacks: 0\n" in first
    assert f"fallbacks: 1\n    1 of aten::nonzero at {script}:8\n" in second


def test_the_report_covers_spawned_replicas_and_a_script_that_raises(tmp_path):
    script = write_script(
        tmp_path,
        """
        import instep, torch
        def work():
            x = torch.ones(3, device="xla")
            x[x > 0].cpu()
        instep.launch(work)
        raise KeyError("late")
        """,
    )
    job = Job(*INSTEP, "run", "--report", script)
    job.finish()
    assert job.status == 1
    assert re.search(r"mask, as in x\[x > 0\].*torch\.where", job.stderr)
    assert re.search(r"report of spawned replica 0\n  executions: [1-9]", job.stderr)
    assert "report of replica 0\n  this process ran nothing on the device\n" in job.stderr
    assert "KeyError: 'late'" in job.stderr
