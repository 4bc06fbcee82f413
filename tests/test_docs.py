"""The docs agree with the code."""

import doctest
import functools
import importlib
import re
import shlex

import pytest
import tyro

import jaxdomain as jd
from jaxdomain.cli import commands
from jaxdomain.cli.main import COMMANDS
from tests import reference
from tests.reference import ROOT
from tests.synthetic import write_run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "jaxdomain").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page))
    if re.search("torch|transformers", code):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path, pretrain={"max_steps": 2})  # the config.yaml of the pages that start from one
    exec(compile(code, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text(encoding="utf-8") == reference.config_page()


def test_every_public_name_has_a_docstring():
    assert [name for name in jd.__all__ if not getattr(jd, name).__doc__] == []


def shown(pattern):
    texts = (page.read_text(encoding="utf-8").replace("\\\n", " ") for page in PAGES)
    return sorted({found for text in texts for found in re.findall(pattern, text, re.MULTILINE)})


@pytest.fixture
def parses(monkeypatch):
    """Whether a command line is accepted. The command is not run."""
    cli = tyro.cli

    def parse_only(command, **options):
        cli(functools.wraps(command)(lambda *_, **__: None), **options)

    def parses(name, *flags):
        try:
            commands.dispatch(name, list(flags), COMMANDS[name])
        except SystemExit as error:
            return not error.code
        return True

    monkeypatch.setattr(tyro, "cli", parse_only)
    return parses


@pytest.mark.parametrize("line", shown(r"(?:^ *|`|bin/)jaxdomain ([a-z]+\b[^`>#\n]*)"))
def test_a_command_that_the_docs_show_parses(line, parses):
    name, *flags = shlex.split(re.sub(r"[][]", "", line))
    assert name in COMMANDS
    assert parses(name, *flags or ["--help"])


@pytest.mark.parametrize("flag", [flag for flag in shown(r"`(--[a-z][^`]*)`") if flag != "--worker all"])  # gcloud's
def test_a_flag_that_the_docs_show_parses(flag, parses):
    lines = ("predict m --events e --output o", "run c", "init e", "export m --output o", "tokenize c")
    lines += ("import d --output o", "plan c --topology t")
    lines += ("backtest m --events e --output o", "recommend m --events e --field f --output o")
    spellings = (
        [shlex.split(flag)] if " " in flag else [[flag], [flag, "x"], [flag, "binary"]]
    )  # it may be named without its value
    assert any(parses(*line.split(), *spelling) for line in lines for spelling in spellings)
