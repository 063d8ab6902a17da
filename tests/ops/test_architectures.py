import sys

import pytest

from support import ROOT, Job

# Between them, they have each thing that a library does only off the CPU, and each kind of layer.
CAUSAL = "afmoe deepseek_v3 deepseek_v4 gemma3_text gpt_oss mamba2 mixtral qwen3_moe qwen3_next"
OTHERS = "masked/modernbert seq2seq/t5 vision/convnext vision/swin diffusion/UNet2DConditionModel"


@pytest.mark.parametrize(
    "arguments",
    [
        [*(f"causal/{kind}" for kind in CAUSAL.split()), *OTHERS.split()],
        ["causal/mixtral", "--plain"],
    ],
    ids=["a slice", "plain"],
)
def test_architectures_train_as_in_eager_with_no_fallback(arguments):
    job = Job(sys.executable, ROOT / "tests/architectures.py", *arguments).succeed(deadline=450)
    rows = [line.split("|") for line in job.stdout.splitlines() if line.endswith("% |")]
    assert sum(int(row[4]) for row in rows) == sum("/" in name for name in arguments)
