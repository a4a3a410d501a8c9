"""Runs every code block of the README and the manual, the tutorials and the demo."""

import re
import runpy
from pathlib import Path

import pytest

from gpytorch_kb import demo

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.filterwarnings("ignore:Optimization failed", "ignore:A not p.d.", "ignore:Negative variance")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def run(page):
    namespace = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace


def test_the_readme():
    found = run(ROOT / "README.md")
    assert len(blocks(ROOT / "README.md")[0].splitlines()) <= 10
    assert found["prediction"].stddev[0] < 1e-10 < found["prediction"].stddev[1]
    assert abs(found["prediction"].mean[1] - 0.6408) < 0.02


@pytest.mark.parametrize(
    "page", [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page)], ids=lambda page: page.stem
)
def test_a_page_of_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "model" in run(page)


@pytest.mark.parametrize("script", sorted(ROOT.glob("tutorials/0*.py")), ids=lambda script: script.stem)
def test_a_tutorial_runs_and_its_page_is_current(script, tmp_path):
    page = runpy.run_path(ROOT / "tutorials" / "render.py")["render"](script, tmp_path)
    assert blocks(page) == blocks(ROOT / "docs" / "tutorials" / page.name), "Run make tutorials."


def test_the_demo(capsys):
    demo.main()
    stock, plain, known = (float(line.split()[-2]) for line in capsys.readouterr().out.splitlines()[-3:])
    assert known < plain < stock and known < stock / 2
