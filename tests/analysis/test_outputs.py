"""A comparison as a page, for a paper and in a notebook."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import runner
from support import cli
from support.records import CLEAR, records, save

NASTY = r"[a]_$x^&%#{\input}~<b>|"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_in_a_browser():
    name = "<img src=x onerror=document.title='broken'>$a^$"
    cli("compare", save(records({name: CLEAR["b"], "a": CLEAR["a"], "c": CLEAR["c"]})), "--html", "report.html")
    probe = """<script>
      const names = () => [...document.querySelectorAll("#arms td:first-child")].map(cell => cell.textContent);
      const seen = {before: names(), images: document.images.length,
        charts: document.querySelectorAll("figure svg").length};
      document.querySelectorAll("#arms th button")[2].click();
      addEventListener("load", () => console.log("PROBE" + JSON.stringify(
        {...seen, after: names(), title: document.title, requests: performance.getEntriesByType("resource").length})));
    </script>"""
    page = Path("report.html").read_text()
    assert not re.search(r"https?:|@import|<(script|iframe) src", page)
    Path("probe.html").write_text(page.replace("</body>", probe + "</body>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [
        "--enable-logging=stderr",
        "--dump-dom",
        Path("probe.html").absolute().as_uri(),
    ]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    (line,) = [line for line in log.splitlines() if "CONSOLE" in line]  # an error or a blocked request would be another
    seen = json.loads(re.search(r"PROBE(\{.*\})", line).group(1))
    assert seen["before"] == ["a", "c", name] == seen["after"][::-1]
    assert (seen["images"], seen["requests"], seen["title"], seen["charts"]) == (0, 0, "runs", 5)


def test_latex_and_figures_keep_names_as_text():
    cli("compare", save(records({NASTY: CLEAR["a"], "b": CLEAR["b"]})), "--latex", "out/t.tex", "--figures", "out")
    source = Path("out/t.tex").read_text()
    escaped = r"{[}a{]}\_\$x\textasciicircum{}\&\%\#\{\textbackslash{}input\}"
    escaped += r"\textasciitilde{}\textless{}b\textgreater{}\textbar{}"
    assert f"{escaped} & 5 & 91.20 & 1.30 & -- & --" in source and r"b & 5 & 81.60 & 1.82 & $-$9.60 & " in source
    assert r"\toprule" in source and "trained with 5 seed(s), and scored by val/top1 at the last step" in source
    assert Path("out/differences.pdf").read_bytes().startswith(b"%PDF")
    assert f"model.name={NASTY}" in ElementTree.parse("out/differences.svg").getroot().itertext()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_the_latex_compiles():
    cli("compare", save(records({NASTY: CLEAR["a"], "*b": CLEAR["b"]})), "--latex", "t.tex")
    Path("paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}")
    result = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_from_python():
    verdict = runner.compare(save(records({NASTY: CLEAR["a"], "b": CLEAR["b"]})), baseline="b", margin=0.02)
    assert verdict.document == cli("compare", "runs", "--baseline", "b", "--margin", "0.02", "--json").json
    assert (verdict.outcome, verdict.winner, verdict.arms[1]["difference"]) == ("winner", f"model.name={NASTY}", 0)
    page = ElementTree.fromstring(f"<div>{verdict._repr_html_()}</div>")
    assert page.find("table/tbody/tr/td").text == NASTY and page.find("p/b").text == str(verdict)
