"""The examples in docstrings and in the manual give the output that they show."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import marl_wm_agents
import marl_wm_envs

DOCS = Path(__file__).parents[1] / "docs"


pytestmark = pytest.mark.usefixtures("unfused")


def modules_with_examples():
    for package in (marl_wm_envs, marl_wm_agents):
        root = Path(package.__file__).parent
        for path in sorted(root.rglob("*.py")):
            if ">>> " in path.read_text(encoding="utf-8"):
                yield ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert attempted and not failed


@pytest.mark.parametrize("page", sorted(page.name for page in DOCS.glob("*.md") if b">>> " in page.read_bytes()))
def test_manual_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (DOCS / page).read_text(encoding="utf-8"), {"__name__": "__main__"}
    for program in re.findall(r"(?s)<!-- tested -->\n```python\n(.*?)```", text):
        exec(program, names)
    text = text.replace("```", "")  # a fence would count as expected output
    examples = doctest.DocTestParser().get_doctest(text, names, page, page, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted and not failed


@pytest.mark.parametrize("page", sorted(DOCS.parent.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """`make docs` checks those of the manual."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], f"{path}#{anchor}"
