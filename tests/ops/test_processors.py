"""The kernels on other numbers of cores, and as other processors choose them."""

import sys
from pathlib import Path

import pytest

from support import Job

pytestmark = pytest.mark.cpu_only("it tests the CPU's kernels")

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# The builds of the tuned kernels that this processor can run, whoever made it.
BUILDS = [name for name, flag in (("avx512", "avx512f"), ("avx2", "avx2")) if flag in FLAGS]
TUNED = {"INSTEP_TUNED_KERNELS": "1"}
CHOICES = [TUNED | {"ATEN_CPU_CAPABILITY": build} for build in (*BUILDS, "default")]
CHOICES.append({"INSTEP_TUNED_KERNELS": "0"})

SAME_BITS = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import torch, torch.nn.functional as F, instep

torch.manual_seed(0)
shapes = (3, 16, 41, 45), (24, 16, 3, 3), (70, 45), (70,)
inputs = [torch.randn(s).to("xla", getattr(torch, sys.argv[2])).requires_grad_() for s in shapes]
x, filters, weight, bias = inputs
y = F.batch_norm(F.conv2d(x, filters, padding=1), None, None, training=True)
y = F.gelu(F.linear(F.scaled_dot_product_attention(y, y, y), weight, bias)).log_softmax(-1)
y.backward(y.detach())
torch.optim.AdamW(inputs, fused=True).step()
results = [y, *inputs, *(each.grad for each in inputs)]
arrays = [r.detach().cpu().float().numpy() for r in results]
print(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("when", ["never", "always"])
def test_results_do_not_depend_on_the_number_of_cores(when, dtype):
    one, two = (
        Job(sys.executable, "-c", SAME_BITS, n, dtype, env=TUNED | {"INSTEP_COMPILE": when})
        .succeed()
        .stdout
        for n in (1, 2)
    )
    assert one == two


@pytest.mark.parametrize("choice", CHOICES, ids=lambda choice: " ".join(choice.values()))
def test_the_kernels_that_other_processors_choose(choice):
    subjects = "attention", "convolutions", "experts", "head", "kernels", "recurrence"
    files = [Path(__file__).with_name(f"test_{subject}.py") for subject in subjects]
    chosen = "never and not (plain or second)"
    if choice.get("ATEN_CPU_CAPABILITY") == "default":
        chosen += " and not (memory or whole)"  # Only the tuned kernels promise that.
    command = sys.executable, "-m", "pytest", *files, "-p", "no:cacheprovider", "-k", chosen
    Job(*command, env=choice).succeed(deadline=400)
