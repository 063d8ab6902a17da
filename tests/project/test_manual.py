"""The manual's code runs, its links lead somewhere, and its API page is whole."""

import ast
import importlib
import inspect
import pkgutil
import re

import manual
import pytest

import instep
from support import INSTEP, ROOT, Job

BLOCKS = manual.blocks()
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "block", [x for x in BLOCKS if x.scene[0] in (manual.ALONE, manual.THREADS)], ids=str
)
def test_a_block_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if block.scene[0] == manual.ALONE:
        block.run()
    else:
        instep.launch(block.run, replicas=4, threads=True)


def test_the_blocks_that_need_processes_run(tmp_path):
    job = Job(*INSTEP, "run", "--replicas", 2, manual.__file__, cwd=tmp_path).succeed(400)
    expected = [str(block) for block in BLOCKS if block.scene[0] == manual.PROCESSES]
    assert sorted(re.findall(r"^ran (\S+)$", job.stdout, re.MULTILINE)) == sorted(expected * 2)


def test_each_scene_has_one_block():
    scenes = [block.scene for block in BLOCKS if block.scene[1]]
    assert len(scenes) == len(set(scenes)) == len(manual.SCENES)


def test_the_cpp_page_quotes_the_example():
    example = "".join(file.read_text() for file in ROOT.glob("examples/cpp/*.*"))
    quotes = [block for _, block in manual.fenced(ROOT / "docs/cpp.md", "(?:cpp|cmake)")]
    assert quotes
    assert all(quote in example for quote in quotes)


@each_page
def test_commands_name_targets_and_files_that_exist(page):
    text = page.read_text()
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= set(targets)
    for path in re.findall(r"\b(?:(?:examples|benchmarks|tests)/[\w/]+\.\w+|tools/[\w-]+)", text):
        assert (ROOT / path).exists()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\((docs/[\w-]+\.md)", manual.PAGES[0].read_text())
    assert {ROOT / path for path in linked} == set(manual.PAGES[1:])


def listed_in_the_api_page():
    """By module, the code in its table's first column."""
    _, *sections = re.split(r"^## ", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)
    return {
        section.partition("\n")[0]: [
            entry
            for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
            for entry in re.findall(r"`(.*?)`", cell)
        ]
        for section in sections
    }


def test_the_api_page_has_every_public_module():
    names = {module.name for module in pkgutil.iter_modules(instep.__path__)}
    public = {f"instep.{name}" for name in names if not name.startswith(("_", "libinstep"))}
    assert set(listed_in_the_api_page()) == {"instep", "torch.xla", *public}


# Importing instep.compat would change this process, and it has no names.
@pytest.mark.parametrize("name", sorted(set(listed_in_the_api_page()) - {"instep.compat"}))
def test_the_api_page_has_every_public_name_and_its_true_arguments(name):
    module, entries = importlib.import_module(name), listed_in_the_api_page()[name]
    public = getattr(module, "__all__", None) or [
        key
        for key, value in vars(module).items()
        if not key.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    assert sorted(entry.partition("(")[0] for entry in entries) == sorted(public)
    # That of `step` is the overload for a decorator.
    for entry in (entry for entry in entries if "(" in entry and entry != "step(function)"):
        [stated] = ast.parse(f"def {entry}: pass").body
        signature = inspect.signature(getattr(module, stated.name))
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        assert f"({ast.unparse(stated.args)})" == str(inspect.Signature(bare))
