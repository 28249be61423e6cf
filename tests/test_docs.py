"""The examples in the README and the docs give what they show."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```pycon" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_python_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    if "gpumetrics.pytorch" in page.read_text("utf-8") and page.name != "README.md":
        pytest.importorskip("torchmetrics")
    blocks = re.findall(r"```pycon\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for package in set(re.findall(r">>> (?:import|from) (\w+)", "".join(blocks))):
        pytest.importorskip(package)
    # A page shows blank lines as they are, where doctest wants a marker.
    text = "\n".join(re.sub(r"\n\n(?=[^>\n])", "\n<BLANKLINE>\n", block) for block in blocks)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed


COMMAND = re.compile(r"gpumetrics (compare examples/.*)\n```\n(?:[^`#]*```text\n([^`]*)```)?")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [example for p in PAGES for example in COMMAND.findall(p.read_text("utf-8"))],
)
def test_commands(arguments, shown, tmp_path):
    pytest.importorskip("duckdb")
    words = shlex.split(arguments.replace("examples/", shlex.quote(f"{ROOT}/examples/")))
    done = subprocess.run(
        [sys.executable, "-m", "gpumetrics", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == ("--fail-if-worse" in words), done.stderr
    assert done.stdout.endswith(shown)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (path or page.name)).read_text("utf-8")
        headings = re.findall(r"(?m)^#+ (.*)", text.lower())
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("fraud_threshold.py", "is cheapest at a threshold of 0."),
        ("ads_by_market.py", "Regression: normalized_entropy in JP"),
    ],
)
def test_examples(script, shown, capsys):
    runpy.run_path(ROOT / "examples" / script)
    assert shown in capsys.readouterr().out
