import sys

from quick_compiler import FLAGS
from support import ROOT, Job


def test_a_seeded_slice_of_the_operator_database_matches_eager():
    command = [sys.executable, ROOT / "tests/opinfo.py", "--share", 0.15, "--samples", 2]
    job = Job(*command, env={"XLA_FLAGS": FLAGS, "INSTEP_CACHE": ""}).succeed(deadline=450)
    row = next(line for line in job.stdout.splitlines() if line.startswith("| float32"))
    entries, compiled = map(int, row.split("|")[2:4])
    assert entries > 80
    assert compiled >= 0.8 * entries
