"""The main job, every parallel layout and each family of lowerings, through the TPU compiler."""

import linecache
import re

import pytest
from lowering_families import FAMILIES
from parallel_layouts import LAYOUTS
from tpu_support import passing_facts

from support import ROOT, write_script

pytestmark = pytest.mark.cpu_only("it chooses its own devices")

PROGRAMS = ROOT / "tests" / "programs"


def source_at(line):
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number))


def test_the_main_job_compiles_and_saves_nothing(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=32)
    model = transformers.GPT2LMHeadModel(config)
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text("A few words, over and over. " * 400)
    facts = passing_facts(
        *("--tpu", "v5e:2x4", "--steps", 4, ROOT / "examples" / "finetune.py", "--model", "start"),
        *("--text", "text", "--length", 32, "--steps", 3, "--save-every", 2),
        cwd=tmp_path,
    )
    assert facts["slice"]["devices"] == 8
    assert 15 << 30 < facts["slice"]["device_bytes"] < 16 << 30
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


def test_every_parallel_layout_and_collective_compiles():
    facts = passing_facts("--tpu", "v5e:2x4", PROGRAMS / "parallel_layouts.py")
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


def test_sharded_parameters_are_never_all_gathered_at_once(tmp_path):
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
    facts = passing_facts("--tpu", "v5e:2x4", write_script(tmp_path, source))
    (step,) = facts["programs"]
    assert step["runs"] == facts["steps"] == 3
    assert step["memory_bytes"]["temporaries"] < 16 * 2048**2 * 2 / 4


def test_each_family_of_lowerings_compiles(tmp_path):
    sources = {path.stem: path for path in (ROOT / "src/instep/lower/ops").glob("*.cpp")}
    assert sources.keys() == {family.__name__ for family in FAMILIES}
    facts = passing_facts(
        *("--tpu", "v5e:1x1", "--steps", 99, PROGRAMS / "lowering_families.py"),
        env={"INSTEP_DUMP": str(tmp_path)},
    )
    dumps = [path.read_text() for path in tmp_path.iterdir()]
    assert len(facts["programs"]) == len(dumps)
    # Three families call CPU kernels. For the last two, a TPU gets PyTorch's own formulas.
    assert [each["op"] for each in facts["fallbacks"]] == ["aten::special_i0e"]
    del sources["library"], sources["cross_entropy"], sources["recurrence"]
    compiled = set(re.findall(r"private @aten__(\w+)_\d+\(", "".join(dumps)))
    for path in sources.values():
        assert compiled & set(re.findall(r'INSTEP_\w+\("(\w+)', path.read_text())), path.name
