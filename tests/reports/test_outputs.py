"""A comparison as a page, for a paper and in a notebook."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import runner
from support import cli
from support.browser import needs_chromium, seen_in
from support.records import CLEAR, records, save

pytestmark = pytest.mark.charts

NASTY = r"[a]_$x^&%#{\input}~<b>|"


@needs_chromium
def test_the_report_in_a_browser():
    name = "<img src=x onerror=document.title='broken'>$a^$"
    cli("compare", save(records({name: CLEAR["b"], "a": CLEAR["a"], "c": CLEAR["c"]})), "--html", "report.html")
    script = """
        const names = () => all("#arms td:first-child").map(cell => cell.textContent), before = names();
        all("#arms th button")[2].click();
        return {before, after: names(), images: document.images.length, charts: all("figure svg").length,
                title: document.title};"""
    seen = seen_in("report.html", script)
    assert seen["before"] == ["a", "c", name] == seen["after"][::-1]
    assert (seen["images"], seen["title"], seen["charts"]) == (0, "runs", 5)


def test_latex_and_figures_keep_names_as_text():
    runner.compare(save(records({NASTY: CLEAR["a"], "b": CLEAR["b"]})), latex="out/t.tex", figures="out")
    source = Path("out/t.tex").read_text()
    escaped = r"{[}a{]}\_\$x\textasciicircum{}\&\%\#\{\textbackslash{}input\}"
    escaped += r"\textasciitilde{}\textless{}b\textgreater{}\textbar{}"
    assert f"{escaped} & 5 & 91.20 & 1.30 & -- & --" in source and r"b & 5 & 81.60 & 1.82 & $-$9.60 & " in source
    assert r"\toprule" in source and "trained with 5 seeds, and scored by val/top1 at the last step" in source
    assert Path("out/differences.pdf").read_bytes().startswith(b"%PDF")
    assert f"model.name={NASTY}" in ElementTree.parse("out/differences.svg").getroot().itertext()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_the_latex_compiles():
    cli("compare", save(records({NASTY: CLEAR["a"], "*b": CLEAR["b"]})), "--latex", "t.tex")
    Path("paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}")
    result = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_python_takes_conditions_and_labels_as_the_command_does():
    runs = records(CLEAR, **{"task.x": 0}) + records(CLEAR, **{"task.x": 1})
    verdict = runner.compare(save(runs), across="task.x", label={"a": "Ours"}, csv="a.csv")
    assert verdict.document == cli("compare", "runs", "--across", "task.x", "--label", "a=Ours", "--json").json
    assert [block["winner"] for block in verdict.blocks] == ["Ours", "Ours"]


def test_from_python():
    verdict = runner.compare(save(records({NASTY: CLEAR["a"], "b": CLEAR["b"]})), baseline="b", margin=0.02)
    assert verdict.document == cli("compare", "runs", "--baseline", "b", "--margin", "0.02", "--json").json
    assert (verdict.outcome, verdict.winner, verdict.arms[1]["difference"]) == ("winner", f"model.name={NASTY}", 0)
    page = ElementTree.fromstring(f"<div>{verdict._repr_html_()}</div>")
    assert page.find("table/tbody/tr/td").text == NASTY and page.find("p/b").text == str(verdict)
