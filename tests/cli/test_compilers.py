"""The main job, every parallel layout and each family of lowerings, through the real compilers."""

import linecache
import re

import pytest
import spmd_models
from check_support import EIGHT_CHIPS, ONE_CHIP, on_each, passing_facts
from lowering_families import FAMILIES
from parallel_layouts import LAYOUTS

from support import ROOT, write_script

pytestmark = pytest.mark.cpu_only("it chooses its own devices")

PROGRAMS = ROOT / "tests" / "programs"


def source_at(line):
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number))


@on_each(EIGHT_CHIPS)
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_the_main_job_compiles_and_saves_nothing(tmp_path, target, precision):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=32)
    model = transformers.GPT2LMHeadModel(config)
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text("A few words, over and over. " * 400)
    facts = passing_facts(
        *(*target, "--steps", 4, ROOT / "examples" / "finetune.py", "--model", "start"),
        *(
            "--text",
            "text",
            "--length",
            32,
            "--steps",
            3,
            "--save-every",
            2,
            "--precision",
            precision,
        ),
        cwd=tmp_path,
    )
    assert facts["slice"]["devices"] == 8
    assert facts["slice"]["device_bytes"] >> 30 == {"--gpu": 79, "--tpu": 15}[target[0]]
    assert (facts["steps"], facts["fallbacks"], facts["differences"]) == (3, [], [])
    assert facts["recompilations"] == []
    step = max(facts["programs"], key=lambda program: program["flops"])
    weights = 4 * model.num_parameters()
    reduced = sum(each["bytes"] for each in step["collectives"] if each["group_size"] == 8)
    assert weights <= reduced < 1.01 * weights
    assert step["memory_bytes"]["total"] > 4 * weights  # With gradients and Adam's two averages.
    assert step["flops"] > 6 * 4 * 32 * model.lm_head.weight.numel()
    assert len(facts["withheld"]) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["start", "text"]


@on_each(EIGHT_CHIPS)
def test_every_parallel_layout_and_collective_compiles(target):
    facts = passing_facts(*target, PROGRAMS / "parallel_layouts.py")
    assert (facts["fallbacks"], facts["differences"]) == ([], [])
    *steps, last = [
        {(each["kind"], each["group_size"]) for each in program["collectives"]}
        for program in facts["programs"]
        if program["collectives"] and "parallelize" not in source_at(program["line"])
    ]
    reduce, gather, scatter = ("all_reduce", 8), ("all_gather", 8), ("reduce_scatter", 8)
    in_pairs = {("all_reduce", 2), ("all_gather", 2), ("reduce_scatter", 2)}
    assert dict(zip(LAYOUTS, steps, strict=True)) == {
        "data": {reduce},
        "tensor": {reduce, gather},  # The gather is of the gradients' norms.
        "sequence": {reduce, gather, scatter},
        "zero-1": {gather, scatter},
        "fsdp": {gather, scatter},
        "mixed": in_pairs | {("all_gather", 4), ("reduce_scatter", 4)},
    }
    others = {(kind, 8) for kind in ("all_to_all", "broadcast", "permute")}
    assert last == {reduce, gather, scatter, ("all_reduce", 2)} | others


@on_each(EIGHT_CHIPS)
def test_stages_compile_for_their_own_devices_and_send_in_pairs(tmp_path, target):
    source = f"""
        import sys, instep
        sys.path.append({str(PROGRAMS)!r})
        import decoders

        mesh = instep.Mesh(pipeline=2, data=2, context=2)
        model = instep.parallelize(decoders.build("llama", tie_word_embeddings=False), mesh)
        for batch in instep.loader([decoders.batch(0)] * 2, mesh, already_split=True):
            instep.forward_backward(model, batch)
            decoders.sgd(model).step()
    """
    facts = passing_facts(*target, "--steps", 1, write_script(tmp_path, source))
    assert facts["replicas"] == [0, 1, 3, 4, 5, 7]
    assert (facts["fallbacks"], facts["differences"], facts["reads"]) == ([], [], [])
    found = {
        (x["kind"], x["group_size"]) for each in facts["programs"] for x in each["collectives"]
    }
    assert found >= {("permute", 2), ("all_to_all", 2), ("all_reduce", 4)}


@on_each(EIGHT_CHIPS)
def test_sharded_parameters_are_never_all_gathered_at_once(tmp_path, target):
    source = """
        import torch, instep

        with torch.device("meta"):
            layers = [torch.nn.Linear(2048, 2048, bias=False) for _ in range(16)]
        model = torch.nn.Sequential(*layers).bfloat16()
        instep.parallelize(model, instep.Mesh(data=8), shard="parameters")
        while True:  # With no optimizer, a backward pass counts as a step.
            model(torch.ones(8, 2048).bfloat16().to("xla")).sum().backward()
            instep.sync()
            model.zero_grad()
    """
    facts = passing_facts(*target, write_script(tmp_path, source))
    (step,) = facts["programs"]
    assert step["runs"] == facts["steps"] == 3
    assert step["memory_bytes"]["temporaries"] < 16 * 2048**2 * 2 / 4


@on_each(ONE_CHIP)
@pytest.mark.parametrize("options", ["is_causal=True", "attn_mask=mask, dropout_p=0.1"])
def test_the_memory_of_attention_is_linear_in_the_length(tmp_path, target, options):
    source = f"""
        import torch, instep

        for length in 4096, 8192:
            x = torch.ones(1, 16, length, 64, dtype=torch.bfloat16).to("xla").requires_grad_()
            mask = torch.ones(1, 1, 1, length, dtype=torch.bool).to("xla")
            torch.nn.functional.scaled_dot_product_attention(x, x, x, {options}).sum().backward()
            instep.sync()
    """
    dump = {"INSTEP_DUMP": str(tmp_path / "dump")}
    facts = passing_facts(*target, write_script(tmp_path, source), env=dump)
    short, long = (each["memory_bytes"]["temporaries"] for each in facts["programs"])
    assert long < 2.2 * short
    assert long < 16 * 8192**2 * 2 / 2  # Half of the scores, in bf16.
    is_fused = ["__cudnn$fmhaSoftmaxBackward" in x.read_text() for x in tmp_path.glob("dump/*")]
    assert is_fused == [target[0] == "--gpu" and "mask" not in options] * 2


OVERLAPPED = """
    import torch, instep

    with torch.device("meta"):
        layers = [torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)]
    model = torch.nn.Sequential(*layers).bfloat16()
    instep.parallelize(model, instep.Mesh(data=8), shard={shard})
    while True:
        model(torch.ones(16384, 4096).bfloat16().to("xla")).square().sum().backward()
        instep.sync()
        model.zero_grad()
"""


@pytest.mark.parametrize(
    ("shard", "collective", "least"), [(None, "all-reduce", 2), ("'parameters'", "all-gather", 7)]
)
def test_a_gpu_multiplies_while_bf16_travels(tmp_path, shard, collective, least):
    """XLA starts the 15 gathers in pairs, and hides the second of each."""
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}"}
    passing_facts(
        "--gpu", "h100:8", write_script(tmp_path, OVERLAPPED.format(shard=shard)), env=flags
    )
    scheduled = max(tmp_path.glob("*after_optimizations.txt"), key=lambda path: path.stat().st_size)
    lines = scheduled.read_text().partition("\nENTRY ")[2].splitlines()
    starts = {
        found[1]: i for i, line in enumerate(lines)
        if (found := re.match(rf"\s*(%?{collective}-start\S*) = .*bf16\[\d+,4096\]", line))
    }  # fmt: skip
    overlapped = 0
    for name, start in starts.items():
        end = next(i for i, line in enumerate(lines) if f"-done({name})" in line)
        overlapped += any(
            "gemm" in line.partition("(")[0] or "cublas" in line for line in lines[start:end]
        )
    assert overlapped >= least


@on_each(ONE_CHIP)
def test_each_family_of_lowerings_compiles(tmp_path, target):
    sources = {path.stem: path for path in (ROOT / "src/instep/lower/ops").glob("*.cpp")}
    assert sources.keys() == {family.__name__ for family in FAMILIES}
    facts = passing_facts(
        *(*target, "--steps", 99, PROGRAMS / "lowering_families.py"),
        env={"INSTEP_DUMP": str(tmp_path)},
    )
    dumps = [path.read_text() for path in tmp_path.iterdir()]
    assert len(facts["programs"]) == len(dumps)
    # Three families call CPU kernels. For the last two, a chip gets PyTorch's own formulas.
    assert [each["op"] for each in facts["fallbacks"]] == ["aten::special_bessel_j0"]
    del sources["library"], sources["cross_entropy"], sources["recurrence"]
    compiled = set(re.findall(r"private @(?:aten|instep)__(\w+)_\d+\(", "".join(dumps)))
    for path in sources.values():
        assert compiled & set(
            re.findall(r'INSTEP_\w+\(\s*"(?:instep::)?(\w+)', path.read_text())
        ), path.name


@on_each(EIGHT_CHIPS)
def test_spmd_layouts_compile_and_show_what_the_partitioner_did(target):
    facts = passing_facts(*target, PROGRAMS / "spmd_for_a_check.py")
    assert (facts["fallbacks"], facts["replicas"]) == ([], [0])
    *steps, attention = facts["programs"]
    assert len(steps) == len(spmd_models.MODELS) * len(spmd_models.LAYOUTS)
    for data, fsdp, both in steps[:3], steps[3:]:
        found = [
            {(x["kind"], x["group_size"]) for x in each["collectives"]}
            for each in (data, fsdp, both)
        ]
        assert found[0] == {("all_reduce", 8)}
        assert ("all_gather", 8) in found[1]
        assert found[2] >= {("all_reduce", 2), ("all_reduce", 4)}
        gather = next(each for each in fsdp["collectives"] if each["kind"] == "all_gather")
        assert "model(" in source_at(gather["line"].partition(" at ")[2])
    data, fsdp = steps[:2]
    weights = 4 * spmd_models.llama.llama().num_parameters()
    assert weights <= sum(each["bytes"] for each in data["collectives"]) < 1.01 * weights
    assert fsdp["memory_bytes"]["arguments"] < data["memory_bytes"]["arguments"] / 6
    assert attention["collectives"] == []
    assert {each["bytes"] for each in attention["whole_arrays"]} == {32 << 20}
