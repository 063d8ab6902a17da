"""A slow step explains itself."""

import inspect
import json
import re
import warnings

import pytest
import torch
from torch import nn

import instep
from support import INSTEP, Job, compiling, write_script


def here(lines_down):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + lines_down}"


@pytest.fixture
def warned():
    """Returns the words of the warnings so far."""
    with compiling("always"), warnings.catch_warnings(record=True) as caught:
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
    with compiling("always"), torch.profiler.profile() as profile:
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
        assert "executions: 2, with 2 collectives\n" in report
        assert "programs, each of which an accelerator compiles: 2\n" in report
        assert f"1 for {script}:3: aten::mul has input length 6, was 5" in report
        assert re.search(r"tracing .* compute .* collectives .* waiting .*\n  peak memory", report)
    assert "fallbacks: 0\n" in first
    assert f"fallbacks: 1\n    1 of aten::nonzero at {script}:8\n" in second


@pytest.mark.cpu_only("only the CPU interprets")
def test_lengths_that_cost_nothing_here_are_told_of_under_strict_alone(tmp_path):
    script = write_script(
        tmp_path,
        """
        import instep, torch
        def read(x): x.cpu()
        for length in range(5, 12):
            read(torch.ones(length).to("xla") * 2)
        for count in range(2, 5):
            read(torch.stack([torch.ones(3).to("xla") for _ in range(count)]))
        """,
    )
    assert Job(*INSTEP, "run", script).succeed().stderr == ""
    said = Job(*INSTEP, "run", "--strict", script).succeed().stderr
    assert f"An accelerator would keep compiling because of {script}:4: aten::mul" in said
    assert "instep: an accelerator compiles 10 programs for this run\n" in said
    assert f"6 for {script}:4: aten::mul has input length 11, was 10" in said
    assert f"2 for {script}:6: aten::cat has 4 inputs, was 3: keep the number of" in said


def test_a_librarys_programs_get_its_own_cure_and_the_cure_works(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, instep, torch, transformers as hf
        from torchmetrics.classification import BinaryAUROC
        cured = len(sys.argv) > 1
        multiple, cache = (64, "static") if cured else (None, None)
        tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="!")
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=300))
        rows = [{"input_ids": list(range(1, length))} for length in range(4, 12)]
        trainer = hf.Trainer(
            model,
            hf.TrainingArguments(
                "out", per_device_train_batch_size=1, per_device_eval_batch_size=1,
                num_train_epochs=1, save_strategy="no", eval_do_concat_batches=not cured,
            ),
            hf.DataCollatorForLanguageModeling(tokenizer, False, pad_to_multiple_of=multiple),
            rows,
            compute_metrics=lambda _: {},
        )
        trainer.train()
        trainer.evaluate(rows)
        prompt = torch.ones(1, 4, dtype=torch.long).to("xla")
        model.eval().generate(prompt, max_new_tokens=9, cache_implementation=cache)
        area = BinaryAUROC(thresholds=9 if cured else None).to("xla")
        for _ in range(8):
            area.update(torch.rand(4).to("xla"), torch.tensor([0, 1, 1, 0]).to("xla"))
            area.compute().item()
        """,
    )
    jobs = [
        Job(*INSTEP, "run", "--strict", script, *args, cwd=tmp_path) for args in ((), ("cure",))
    ]
    said, cured = (job.succeed().stderr for job in jobs)
    for cause in (
        ":18, in Trainer.train: aten::embedding has input length .*pad_to_multiple_of=",
        ":19, in Trainer's evaluation: .*eval_do_concat_batches=False",
        ':21, in generate: .*cache_implementation="static"',
        ", in torchmetrics: .*thresholds=",
    ):
        assert re.search(f"would keep compiling because of .*{cause}", said)
    assert "would keep compiling" not in cured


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
