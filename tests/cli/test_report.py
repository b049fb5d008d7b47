"""`oscilloscope report`, as headless Chromium shows it."""

import base64
import io
import math
import re
import wave
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from reporters._views.curves import Comparison
from reporters._views.report import cards
from reporters._views.report.page import write_report
from tests.cli.browser import CHROMIUM, open_page
from tests.cli.test_diagnose import broken_run
from tests.reporters.runs import degenerate_series, logged, sweep

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")]

LOSS = 1 + np.random.default_rng(0).uniform(size=30_000)
# Two of them are so close that one stretch of the thinned curve holds both.
SPIKES = {17: 9.0, 7001: 50.0, 7003: 30.0, 15_555: 0.01}
LOSS[list(SPIKES)], LOSS[20_000] = list(SPIKES.values()), math.nan
PIXELS = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5, 1)

_IS_DRAWN = """() => document.querySelector("#runs") && ![...document.querySelectorAll(".card[aria-busy=true]")].some(
    (card) => card.getBoundingClientRect().bottom > 0 && card.getBoundingClientRect().top < innerHeight)"""
_TRACES = """(chart) => chart.data.map((trace) => Object.fromEntries(Object.entries(trace).map(
    ([key, value]) => [key, ArrayBuffer.isView(value) ? [...value] : value])))"""
_PLACE = """(chart, [x, y]) => {
    const [box, {xaxis, yaxis}] = [chart.getBoundingClientRect(), chart._fullLayout];
    return [box.left + xaxis._offset + xaxis.d2p(x), box.top + yaxis._offset + yaxis.d2p(y)];
}"""


class Reader:
    """Reads a report as a person would, and notes every error and request."""

    def __init__(self, page):
        self.page, self.trouble = page, []
        page.on("console", lambda message: message.type in ("error", "warning") and self.trouble.append(message.text))
        page.on("pageerror", lambda error: self.trouble.append(error))
        page.on("request", lambda x: x.url.startswith(("data:", self._url)) or self.trouble.append(x.url))
        page.set_default_timeout(30_000)

    def open(self, file, width=1280, height=800):
        self._url = Path(file).absolute().as_uri()
        self.page.set_viewport_size({"width": width, "height": height})
        self.page.goto(self._url)
        self.wait()

    def wait(self):
        self.page.wait_for_function(_IS_DRAWN)

    def card(self, title, kind="curves"):
        card = self.page.locator(f".card.{kind}").filter(has=self.page.get_by_role("heading", name=title, exact=True))
        card.evaluate("(card) => (card.scrollIntoView({block: 'center'}), new Promise(requestAnimationFrame))")
        self.wait()
        return card

    def chart(self, *card):
        return self.card(*card).locator(".chart")

    def traces(self, *card):
        found = {}
        for trace in self.chart(*card).evaluate(_TRACES):
            found.setdefault(trace.get("name"), []).append(trace)
        return found

    def axis(self, name, *card):
        return self.chart(*card).evaluate(f"(chart) => chart.layout.{name}axis")

    def place(self, x, y, *card):
        return self.chart(*card).evaluate(_PLACE, [x, y])

    def hover(self, x, y, *card):
        self.page.mouse.move(0, 0)
        self.page.locator("#tip").wait_for(state="hidden")
        self.page.mouse.move(*self.place(x, y, *card))
        self.page.locator("#tip").wait_for()
        return self.page.locator("#tip").inner_text().splitlines()

    def titles(self):
        return self.page.locator(".card:visible h3").all_inner_texts()

    def rows(self, scope):
        return [row.split("\t") for row in scope.locator("tr:visible").all_inner_texts()]


def points(trace):
    return dict(zip(trace["x"], trace["y"], strict=True))


@pytest.fixture(scope="module")
def shared_reader():
    with open_page() as page:
        yield Reader(page)


@pytest.fixture
def reader(shared_reader):
    shared_reader.trouble.clear()
    yield shared_reader
    assert shared_reader.trouble == []


@pytest.fixture(scope="module")
def one_run(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("report"), range(0, 30_000, 1000)
    series = {
        **{
            f"grad_norm/layer_{i}": {s: 10.0**i * (1000 if (i, s) == (1, 5000) else 1) for s in steps} for i in range(3)
        },
        "rate": {0: 4.0, 10_000: 1.0, 20_000: 8.0},
        "weights": {s: osc.Histogram(np.array([1, 0, 3]), np.array([0.0, 1, 47, 48])) for s in steps},
        "val/accuracy": {s: s / 30_000 for s in steps},
        "loss": dict(enumerate(LOSS.tolist())),
        "digits": {s: osc.Image(PIXELS + s, caption=[f"{s}a", f"{s}b", f"{s}c"]) for s in (10, 20)},
        "tone": {s: osc.Audio(np.full(8 * s, 0.5), 8000) for s in (10, 20)},
        "samples": {s: [{"text": "b", "n": 2**60 + s}, {"text": "a", "n": math.nan}] for s in (10, 20)},
        "confusion": {10: osc.Table({"true": ["cat", "dog"], "cat": [5, 1], "dog": [2, 7]}, chart="heatmap")},
        "roc": {10: osc.Table({"fpr": [0, 0.25, 1], "tpr": [0, 0.75, 1]}, chart="line")},
        "note": {10: "first", 20: "second"},
    }
    logged(folder / "run", series, params={"lr": 0.1})
    with reporters.start_run(folder / "run", resume_from="last", mlflow=False) as run:
        run.report_event(20_000, "alarm/loss/nonfinite", {"captured_from": 19_950})
    with open(folder / "report.html", "wb") as file:
        write_report(file, Comparison([reporters.read_run(folder / "run")]))
    return folder / "report.html"


@pytest.mark.oldest
@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 800)])
def test_the_first_screen_has_the_loss_or_the_finding_and_nothing_is_too_wide(reader, one_run, width, height):
    with open("healthy.html", "wb") as file:
        write_report(file, Comparison([logged("healthy", {"loss": {1: 2.0, 2: 1.0}})]))
    for report, first in (("healthy.html", ".card .scatterlayer path.js-line"), (one_run, ".finding")):
        reader.open(report, width, height)
        box = reader.page.locator(first).first.bounding_box()
        assert box["width"] > 150 and box["y"] + box["height"] < height
    assert reader.titles()[:2] == ["loss", "val/accuracy"]
    assert reader.page.get_by_role("button", name="1 alarm").bounding_box()["y"] < 100
    for card in reader.page.locator(".card").all():
        card.scroll_into_view_if_needed()
        reader.wait()
    assert reader.page.evaluate("document.documentElement.scrollWidth") == width


def test_a_thinned_curve_keeps_every_spike_the_gap_and_the_captured_steps(reader, one_run):
    reader.open(one_run)
    traces = reader.traces("loss")
    drawn = points(traces["curve"][0])
    assert len(drawn) < 15_000 and {*SPIKES, 0, 29_999, *range(19_950, 20_001)} <= drawn.keys()
    np.testing.assert_allclose(list(drawn.values()), LOSS[list(drawn)], rtol=1e-7)
    assert traces["not finite"][0]["x"] == traces["alarms"][0]["x"] == [20_000]
    assert traces["captured"][0]["x"][:4] == [19_950, 19_950, 20_000, 20_000]
    assert reader.hover(7001, 50, "loss") == ["step 7,001", "loss: 50"]
    reader.page.get_by_role("button", name="alarm/loss/nonfinite").click()
    assert reader.traces("loss")["points"][0]["x"] == list(range(19_950, 20_000))


@pytest.mark.oldest
def test_a_drag_zooms_every_chart_and_a_double_click_undoes_it(reader, one_run):
    reader.open(one_run)
    whole, mouse = reader.axis("x", "loss")["range"], reader.page.mouse
    mouse.move(*reader.place(10_000, 25, "loss"))
    mouse.down()
    mouse.move(*(end := reader.place(20_000, 25, "loss")), steps=3)
    mouse.up()
    reader.page.wait_for_selector("#reset:enabled")
    assert reader.axis("y", "loss")["range"][1] < 3
    assert reader.axis("x", "val/accuracy")["range"] == pytest.approx([10_000, 20_000], abs=200)
    reader.card("loss")
    mouse.dblclick(*end)
    reader.page.wait_for_selector("#reset:disabled")
    assert reader.axis("x", "loss")["range"] == whole
    reader.page.get_by_label("Zoom to", exact=True).fill("100")
    reader.page.keyboard.press("Enter")
    assert reader.axis("x", "weights", "histograms")["range"] == [0, 100]
    reader.page.get_by_role("button", name="Reset zoom").click()
    assert reader.axis("x", "loss")["range"] == whole


def test_smoothing_log_axes_and_the_filter(reader, one_run):
    reader.open(one_run)
    reader.page.get_by_label("Smoothing").fill("2")
    expected = [4, (0.99 * 4 + 1) / 1.99, (0.99**2 * 4 + 0.99 + 8) / (0.99**2 + 1.99)]
    assert reader.traces("rate")["smoothed"][0]["y"] == pytest.approx(expected)
    # Of a thinned curve, it must be the average of all the points, not of the extremes that are left.
    smooth = points(reader.traces("loss")["smoothed"][0])
    for step in [next(x for x in smooth if x > start) for start in (7020, 12_000)]:
        assert smooth[step] == pytest.approx(np.average(LOSS[step::-1], weights=0.99 ** np.arange(step + 1)), rel=0.02)
    reader.page.get_by_label("Log y").check()
    reader.page.get_by_label("Log x").check()
    x, y = reader.axis("x", "loss"), reader.axis("y", "loss")
    assert x["type"] == y["type"] == "log" and y["range"][0] < -2 and x["range"][1] == pytest.approx(4.5, abs=0.1)
    assert "leaves out zero" in reader.card("loss").inner_text()
    for text, titles in {"^LOSS|acc": ["loss", "val/accuracy"], "[": [], "layer_1": ["grad_norm"] * 2}.items():
        reader.page.get_by_label("Filter names").fill(text)
        assert reader.titles() == titles
    assert len(reader.traces("grad_norm", "heatmap")["values"][0]["z"]) == 1


def test_layers_have_a_heat_map_and_histograms_are_shaded_over_time(reader, one_run):
    reader.open(one_run)
    heat = ("grad_norm", "heatmap")
    rows = np.array(reader.traces(*heat)["values"][0]["z"], float)
    assert np.nanmin(rows, 1).tolist() == [0, 1, 2] and np.nanmax(rows, 1).tolist() == [0, 4, 2]
    assert reader.hover(5000, 1, *heat) == ["grad_norm/layer_1", "step 5,000", "10,000"]
    # Plotly takes a click for the point last hovered over, and looks only every 50 ms.
    assert reader.hover(5000, 2, *heat)[0] == "grad_norm/layer_2"
    reader.page.mouse.click(*reader.place(5000, 2, *heat))
    reader.page.get_by_text("Only layer_2").wait_for()
    assert [set(trace["y"]) for trace in reader.traces("grad_norm")["curve"]] == [{100}]
    assert reader.hover(3000, 47.5, "weights", "histograms") == ["step 3,000", "47 to 48", "about 76% of the values"]


def test_a_transformers_heat_map_keeps_its_layers_numbers_and_its_contrast(reader):
    sizes = {(i, "self_attention_layer/query/kernel"): 10.0 ** (i % 3) for i in range(11)}
    sizes[11, "self_attention_layer/key/bias"] = 1e-10
    series = {f"grad_norm/transformer_layer_{i}/{path}": {1: x, 2: x} for (i, path), x in sizes.items()}
    with open("deep.html", "wb") as file:
        write_report(file, Comparison([logged("deep", series)]))
    reader.open("deep.html")
    ticks = reader.axis("y", "grad_norm", "heatmap")["ticktext"]
    assert [re.findall(r"\d+", text) for text in ticks] == [[str(i)] for i in range(12)]
    [cells] = reader.traces("grad_norm", "heatmap")["values"]
    assert (cells["zmin"], cells["zmax"], cells["colorbar"]["ticktext"][0]) == (-1, 2, "≤0.1")


def test_a_tap_reads_a_value_and_picks_a_layer(reader, one_run):
    with reader.page.context.browser.new_context(has_touch=True, is_mobile=True, offline=True) as context:
        phone = Reader(context.new_page())
        phone.open(one_run, width=390)
        phone.page.touchscreen.tap(*phone.place(7001, 50, "loss"))
        phone.page.get_by_text("loss: 50").wait_for()
        phone.page.touchscreen.tap(*phone.place(5000, 2, "grad_norm", "heatmap"))
        assert "Only layer_2" in phone.card("grad_norm").inner_text() and phone.trouble == []


def test_images_audio_tables_and_text_follow_their_sliders(reader, one_run):
    reader.open(one_run)
    for index, step in ((1, 20), (0, 10)):
        shown = {}
        for name in ("digits", "tone", "samples", "note"):
            if not index:
                reader.card(name, "media").get_by_label("Step").fill("0")
            shown[name] = reader.card(name, "media")
            assert shown[name].locator("output").inner_text() == f"step {step}"
        read = "(all) => all.map((canvas) => [...canvas.getContext('2d').getImageData(0, 0, 5, 4).data])"
        assert (
            np.array(shown["digits"].locator("canvas").evaluate_all(read))[:, ::4].tolist()
            == (PIXELS + step).reshape(3, -1).tolist()
        )
        assert shown["digits"].locator(".batch figcaption").all_inner_texts() == [f"{step}{x}" for x in "abc"]
        with wave.open(
            io.BytesIO(base64.b64decode(shown["tone"].locator("audio").get_attribute("src").split(",")[1]))
        ) as sound:
            assert sound.getnframes() == 8 * step
        reader.page.wait_for_function(f"() => document.querySelector('audio').duration === {step / 1000}")
        assert reader.rows(shown["samples"]) == [["text", "n"], ["b", str(2**60 + step)], ["a", "nan"]]
        assert shown["note"].locator("pre").inner_text() == ["first", "second"][index]
    assert reader.traces("confusion", "media")[None][0]["z"] == [[5, 2], [1, 7]]
    assert points(reader.traces("roc", "media")[None][0]) == {0: 0, 0.25: 0.75, 1: 1}


def test_a_sweep_has_means_bands_a_param_axis_and_the_params_that_differ(reader, cli):
    sweep("runs")
    cli("report", "runs", "--group-by", "lr", "--x", "lr")
    reader.open("report.html")
    assert points(reader.traces("final loss", "against")["means"][0]) == {0.001: 3.5, 0.01: 1.5, 0.1: 1.2}
    traces = reader.traces("loss")
    assert points(traces["curve"][1]) == {1: 7, 2: 1, 3: 1.5} and traces["band"][1]["y"] == [8, 1.5, 2, 1, 0.5, 6, None]
    assert points(traces["some runs"][0])[5] == 3 and reader.axis("y", "loss")["range"][1] < 10
    assert reader.hover(2, 5, "loss")[:2] == ["step 2", "lr=0.001: 5 · 4 to 6 · 2 of 2 runs"]
    reader.page.locator("#legend").get_by_text("lr=0.001").click()
    assert len(reader.traces("loss")["band"]) == 2
    table = reader.page.locator("#runs")
    table.get_by_role("button", name="final loss").click()
    header, *rows = reader.rows(table)
    assert header[:6] == ["run", "final loss", "optim/lr", "optim/name", "seed", "status"]
    assert rows[0][:5] == ["0.01-1", "1", "0.01", "sgd", "1"] and rows[-1][:2] == ["0.1-1", "nan"]
    cli("report", "runs", "--where", "seed=1", "--x", "tokens", "--log-y", "--smoothing", "0.5", "--names", "loss")
    reader.open("report.html")
    assert reader.titles() == ["loss"] and reader.traces("loss")["alarms"][0]["x"] == [800]
    assert reader.hover(400, 1.5, "loss")[:3:2] == ["400 tokens, step 2", "0.01-1: 1.5 · smoothed 3"]


def test_a_card_shows_the_chosen_run_and_fits_a_resized_window(reader, cli):
    for run in (1, 2):
        logged(f"runs/{run}", {"norm/a": {1: run}, "norm/b": {1: 3}, "note": {1: f"of {run}", 2 * run: "later"}})
    cli("report", "runs", "--names", "norm", "*/a", "note")
    reader.open("report.html")
    assert len(reader.traces("norm/a")["curve"]) == 2
    reader.card("norm", "heatmap").get_by_label("Run").select_option("2")
    assert [row[75] for row in reader.traces("norm", "heatmap")["values"][0]["z"]] == [2, 3]
    reader.card("note", "media").get_by_label("Step").fill("0")
    reader.card("note", "media").get_by_label("Run").select_option("2")
    assert reader.card("note", "media").locator("pre").inner_text() == "of 2"
    reader.card("norm/a")
    reader.page.set_viewport_size({"width": 300, "height": 800})
    reader.page.wait_for_function("() => document.querySelector('.main-svg').clientWidth < 300")


@pytest.mark.oldest
def test_markup_is_shown_as_text(reader, cli):
    text = "<!--<\\script><img src=x onerror=alert(1)><b>&lt;%{y}"
    closing = "</script><a href='x'>a</a>"
    for index in range(2):
        series = {
            text: {1: 1.0, 2: 2.0},
            **{f"norm/<b>{layer}&amp;": {1: 1.0, 2: 2.0} for layer in "ab"},
            "image": {1: osc.Image(np.zeros((2, 2)), caption=closing)},
            "table": {1: osc.Table({"<i>x": ["<b>y"], "<u>z": [1]}, chart="heatmap")},
            "text": {1: closing},
        }
        options = {"params": {text: f"{closing}{index}"}, "run_name": f"{text}{index}", "experiment_name": closing}
        logged(f"runs/{index}", series, [(1, f"alarm/{closing}")], **options)
    cli("report", "runs", "--x", f"values/{text}")
    assert closing.encode() not in Path("report.html").read_bytes()
    reader.open("report.html", height=3000)
    page = reader.page
    assert page.title() == page.locator("h1").inner_text() == closing and text in reader.titles()
    assert reader.hover(2, 2, text)[1] == f"{text}0: 2"
    assert reader.chart("norm", "heatmap").locator(".ytick text").all_text_contents() == ["<b>a&amp;", "<b>b&amp;"]
    assert reader.chart(text).locator(".xtitle").text_content().startswith(text[:20])
    assert reader.chart("table", "media").locator(".xtick text, .ytick text, .ytitle").all_text_contents() == [
        "<u>z",
        "<b>y",
        "<i>x",
    ]
    assert page.locator("figcaption, pre").all_inner_texts() == [closing] * 2
    assert reader.rows(page.locator("#runs"))[1][:2] == [f"{text}0", repr(f"{closing}0")]
    assert reader.rows(page.locator("#events"))[1][0] == f"alarm/{closing}"
    assert page.locator("b, i, u, a[href], img:not(.frame img)").count() == 0


def test_many_layers_share_the_bytes_and_the_one_with_a_spike_is_drawn(reader, cli, monkeypatch):
    monkeypatch.setattr(cards, "_BYTES_OF_SERIES", 100_000)
    values = np.random.default_rng(0).uniform(1, 2, (1000, 200))
    values[567, 101] = 77
    logged("run", {"grad_norm": dict(enumerate(values))})
    cli("report", "run")
    assert sum(map(len, re.findall(r'id="chunk-\d+">([^<]*)', Path("report.html").read_text()))) < 150_000
    reader.open("report.html")
    curves = reader.traces("grad_norm")["curve"]
    assert len(curves) == 60 and any(points(curve).get(567) == 77 for curve in curves)
    assert reader.page.get_by_text("and 52 in between").count() == 1  # The legend names 8.
    rows = np.array(reader.traces("grad_norm", "heatmap")["values"][0]["z"], float)
    assert len(rows) == 200 and np.nanargmax(np.nanmax(rows, 1)) == 101


def test_media_that_is_too_much_or_missing_is_said_and_costs_nothing_else(reader, cli, caplog):
    noise = np.random.default_rng(0).uniform(size=(10, 100, 100))
    series = {"many": dict(enumerate(map(osc.Image, noise[1:]))), "lost": {1: osc.Image(noise[0])}}
    log = logged("run", series | {"huge": {1: osc.Image(noise.reshape(500, 200))}})
    log.series("lost")[1][0].path.unlink()
    cli("report", "run", "--media-mb", "0.035")
    reader.open("report.html")
    many = reader.card("many", "media")
    assert "3 of 9 steps" in many.inner_text() and many.locator("output").inner_text() == "step 8"
    many.get_by_label("Step").fill("1")
    assert reader.card("many", "media").locator("output").inner_text() == "step 4"
    assert "missing or damaged" in reader.card("lost", "media").inner_text() and "1 in all" in caplog.text
    assert "--media-mb" in reader.card("huge", "media").inner_text()


def test_degenerate_and_empty_runs_are_drawn_and_extreme_values_keep_their_digits(reader, cli):
    exact = {"tiny": {1: 1e-60, 2: 3e-60}, "close": {1: 1e9 + 0.25, 2: 1e9 + 0.5}, "far": {0: 1, 2**50: 2**52 + 1}}
    series = exact | {
        **degenerate_series(),
        "norm": {1: np.array([math.nan, math.nan])},
        "matrix": {1: np.zeros((30, 30))},
        "no rows": {1: osc.Table({"a": []})},
    }
    logged("runs/odd", series, params={"seed": 2**100})
    logged("runs/empty", {})
    for options in (["empty"], ["runs", "--log-x", "--log-y", "--smoothing", "0.5", "--x", "time"], ["odd"]):
        cli("report", *options)
        reader.open("report.html", height=3000)
    assert set(reader.titles()) == set(series)
    assert {name: points(reader.traces(name)["curve"][0]) for name in exact} == exact


def test_findings_and_replays_come_first_and_are_only_text(reader, cli):
    broken_run("runs/broken")
    logged("runs/sound", {"loss": {step: 1 / step**2 for step in range(1, 101)}})
    for runs in (["runs/broken"], ["runs/broken", "runs/sound"]):
        cli("report", *runs)
        reader.open("report.html")
        top = reader.page.locator("main > section").first
        replay, found = top.locator(".finding").all_inner_texts()
        assert "Training diverged" in found and "<img src=x>" in found and "learning_rate" in found
        assert "<b>Row 3</b>" in replay and not top.locator("img, b").count()
        top.get_by_text("Not everything could be checked.", exact=True).click()
        assert "Could not check overfitting" in top.inner_text()
    assert "No findings in 1 run." in top.inner_text()
    top.get_by_role("button", name="step 4").first.click()
    assert float(reader.page.locator("#from").input_value()) < 4 < float(reader.page.locator("#to").input_value()) < 9


def test_a_run_with_only_a_replay_is_not_counted_as_free_of_findings(reader, cli):
    for name in ("spiked", "sound"):
        logged(f"runs/{name}", {"loss": {step: 1 / step**2 for step in range(1, 101)}})
    with reporters.amend_run("runs/spiked", mlflow=False) as run:
        run.report_event(50, "replay/loss", {"reproduced": True, "story": ["Row 3 causes it."]})
    cli("report", "runs")
    reader.open("report.html")
    text = reader.page.locator("main > section").first.inner_text()
    assert "No other findings" in text and "No findings in 1 run." in text
