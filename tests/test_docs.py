"""The examples in the manual and in the docstrings run, and the manual's links lead somewhere."""

import doctest
import importlib
import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What the README's loop leaves to the reader.
TRAINING = """
import itertools, jax, jax.numpy as jnp
total, batches = 2500, itertools.repeat(1.0)
init_state = lambda: {"w": jnp.zeros(3)}
train_step = jax.jit(lambda state, batch: ({"w": state["w"] + batch}, 1 / (1 + state["w"][0])), donate_argnums=0)
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in [TRAINING] * (page.name == "README.md") + EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), namespace)
    if page.name == "README.md":
        assert namespace["ck"].load("runs/pi0")["w"].tolist() == [2500] * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


SOURCES = [path for path in sorted((ROOT / "ckptkeeper").rglob("*.py")) if ">>> " in path.read_text()]


@pytest.mark.parametrize("module", [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES])
def test_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(module.removesuffix(".__init__")))
    assert attempted and not failed
