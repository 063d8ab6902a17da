import re
import sys

import pytest

from support import ROOT, Job

pytestmark = pytest.mark.cpu_only("it tests the CPU's kernels")


def test_a_seeded_slice_of_the_operator_database_matches_eager():
    command = [sys.executable, ROOT / "tests/opinfo.py", "--share", 0.15, "--samples", 2]
    job = Job(*command, env={"INSTEP_CACHE": ""}).succeed(deadline=450)
    row = next(line for line in job.stdout.splitlines() if line.startswith("| float32"))
    entries, compiled = map(int, row.split("|")[2:4])
    manual = (ROOT / "docs/operators.md").read_text()
    documented = float(re.search(r"^\| float32.* ([\d.]+)% \|$", manual, re.MULTILINE)[1])
    assert entries > 80
    assert 100 * compiled / entries >= documented
