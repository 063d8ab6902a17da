import re

from support import INSTEP, ROOT, Job, write_script


def test_the_readmes_script_trains_and_compiles_little(tmp_path):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    job = Job(*INSTEP, "run", "--replicas", 2, write_script(tmp_path, source)).succeed()
    loss, compilations = job.stdout.split()
    assert float(loss) < 0.1
    assert int(compilations) <= 3
