"""Opens a page in headless Chromium, with no network."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --disable-background-networking
--disable-component-update --enable-logging=stderr --dump-dom"""


def seen_in(file, script):
    """What the function body returns once the page has loaded, with no request and nothing in the console."""
    page = Path(file).read_text()
    assert not re.search(r"https?:|@import|<(script|iframe) src", page)
    probe = f"""<script>addEventListener("load", () => console.log("PROBE" + JSON.stringify({{
        ...(() => {{ const all = s => [...document.querySelectorAll(s)]; {script} }})(),
        requests: performance.getEntriesByType("resource").length }})));</script>"""
    Path("probe.html").write_text(page.replace("</body>", probe + "</body>"))
    command = ["chromium", *_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={Path('profile').absolute()}", *["--no-sandbox"] * (os.geteuid() == 0)]
    log = subprocess.run(
        [*command, Path("probe.html").absolute().as_uri()], capture_output=True, text=True, timeout=120
    )
    (line,) = [line for line in log.stderr.splitlines() if "CONSOLE" in line]
    seen = json.loads(re.search(r"PROBE(\{.*\})", line).group(1))
    assert seen.pop("requests") == 0
    return seen
