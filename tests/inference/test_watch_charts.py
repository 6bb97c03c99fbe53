import base64
import io
import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from runner.inference.watch_charts import watch_charts
from runner.reports.charts import inline_svg
from support import cli, train, trained

pytestmark = [pytest.mark.quick, pytest.mark.charts]


def test_a_long_runs_lines_keep_its_one_spike_and_mark_what_was_not_finite():
    rows = [{"step": step, "grad_norm/a": 1.0, "grad_norm/b": 2.0} for step in range(1, 50_001)]
    rows[31_336]["grad_norm/a"], rows[40_000]["grad_norm/b"] = 777.0, None
    (chart,), _ = watch_charts(rows)
    chart.draw(axes := Figure().subplots())
    first, second, crosses = (line.get_xydata() for line in axes.lines)
    assert first[first[:, 1].argmax()].tolist() == [31_500, 777] and set(second[:, 1]) == {2}
    assert crosses[:, 0].tolist() == [40_250] and len(inline_svg(chart)) < 50_000


def test_a_deep_model_becomes_a_small_map_that_names_its_highest_layer():
    noise = np.exp(np.random.RandomState(0).randn(400, 300)).tolist()
    rows = [{"step": 1 + n} | {f"grad_norm/layer{i}": x for i, x in enumerate(row)} for n, row in enumerate(noise)]
    rows[99] |= {"grad_norm/layer217": 1e6}
    rows[300] |= {"grad_norm/layer5": None}
    (chart,), _ = watch_charts(rows)
    svg = inline_svg(chart)
    assert len(svg) < 180_000 and "1e+06 in layer217, at step 100" in svg and svg.count(">layer") <= 32
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]*)', svg)[1]))))
    assert np.argwhere((picture[..., :3] == (209, 36, 47)).all(axis=2)).tolist() == [[5, 150]]


@pytest.mark.parametrize("count", [1, 11])
@pytest.mark.parametrize("value", [None, 0.0, -3.0])
def test_series_without_a_positive_value_are_drawn(value, count):
    (chart,), _ = watch_charts([{"step": 3} | {f"watch/x/{index}": value for index in range(count)}])
    assert inline_svg(chart).startswith("<svg")


def test_the_number_of_charts_is_bounded():
    charts, left = watch_charts([{"step": 1} | {f"watch/{index}": 1.0 for index in range(300)}])
    assert (len(charts), len(left)) == (12, 288)
    charts, left = watch_charts([{"step": 1} | {f"watch/{index % 7}/{index}": 1.0 for index in range(300)}])
    assert (len(charts), left) == (5, ["watch/5", "watch/6"])


def test_the_page_has_a_chart_for_each_kind_of_series_and_keeps_names_as_text():
    run = trained()

    def page(extra):
        rows = [{k: v for k, v in row.items() if k == "step" or k.startswith("val")} | extra for row in run.rows]
        (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        cli("eval", run.path)
        return (run.path / "eval/val-best/report.html").read_text().partition('id="watched"')[2]

    assert not page({})
    names = ["grad_norm/<b>", "grad_norm/_x", "weight_norm/a", "update_ratio/a", "train/underflow", "watch/<script>$"]
    shown = page(dict.fromkeys(names, 0.5)).partition('id="Scores"')[0]
    assert shown.count("<svg") == 5 and "&lt;b&gt;" in shown and "_x" in shown and "<script>" not in shown


def test_a_run_that_diverged_before_any_checkpoint_gets_a_page_of_its_curves():
    run = train("model=mlp", "lr_scale=1e30", "trainer.log_every_steps=1", code=1)
    assert "eval/diverged/report.html" in cli("eval", run.path, code=1).err
    page = (run.path / "eval/diverged/report.html").read_text()
    assert page.count("<svg") == 4 and f"Diverged at step {run.summary['step']}" in page
