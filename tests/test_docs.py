"""The docs agree with the code."""

import doctest
import functools
import importlib
import json
import re
import shlex

import pytest
import tyro
import yaml

import jaxdomain as jd
from jaxdomain.cli import commands
from jaxdomain.cli.main import COMMANDS
from tests import reference
from tests.reference import ROOT
from tests.synthetic import write_run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "jaxdomain").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def prose_of(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix != ".ipynb":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page))
    if re.search("torch|transformers", code):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path, pretrain={"max_steps": 2})  # the config.yaml of the pages that start from one
    exec(compile(code, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")], ids=name_of)
def test_code_that_needs_a_trained_model_is_python(page):
    compile("\n".join(blocks(page, "py")), page.name, "exec")


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", *NOTEBOOKS], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_guide():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in DOCS.glob("guides/*.md") if f"(docs/guides/{page.name})" not in readme] == []


def test_the_manuals_first_page_lists_every_other():
    first = (DOCS / "README.md").read_text(encoding="utf-8")
    others = [page.relative_to(DOCS) for page in DOCS.rglob("*.md") if page.name != "README.md"]
    assert [page for page in others if f"({page})" not in first] == []


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_page_that_is_written_from_the_code_is_current(name):
    written = (reference.FOLDER / name).read_text(encoding="utf-8")
    assert written == reference.text_of(name), "Run `python -m tests.reference`."


def test_the_reference_has_every_public_name():
    assert set(jd.__all__) <= set(" ".join(reference.TOPICS.values()).split())


def test_the_keys_that_a_guide_shows_make_a_config():
    events = {"path": "events.csv", "user": "user", "time": "time", "fields": {"amount": "amount"}}
    for page in [DOCS / "tutorial.md", *DOCS.glob("guides/*.md")]:
        for block in blocks(page, "yaml"):
            jd.RunConfig(**{"output": "run", "events": events} | yaml.safe_load(block))


def test_every_public_name_has_a_docstring():
    assert [name for name in jd.__all__ if not getattr(jd, name).__doc__] == []


def shown(pattern, pages=PAGES):
    texts = (page.read_text(encoding="utf-8").replace("\\\n", " ") for page in pages)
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


OF_OTHER_TOOLS = ("--worker all", "--no-deps")
HAND_WRITTEN = [page for page in PAGES if page != reference.FOLDER / "commands.md"]
FLAGS = [flag for flag in shown(r"`(--[a-z][^`]*)`", HAND_WRITTEN) if flag not in OF_OTHER_TOOLS]


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_that_the_docs_show_parses(flag, parses):
    lines = ("predict m --events e --output o", "run c", "init e", "export m --output o", "tokenize c")
    lines += ("import d --output o", "plan c --topology t")
    lines += ("backtest m --events e --output o", "recommend m --events e --field f --output o")
    spellings = (
        [shlex.split(flag)] if " " in flag else [[flag], [flag, "x"], [flag, "1"], [flag, "binary"]]
    )  # it may be named without its value
    assert any(parses(*line.split(), *spelling) for line in lines for spelling in spellings)
