"""What `read_run(...).plot()` draws, read from the figure."""

import io
import math
import subprocess
import sys

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from tests.reporters.runs import degenerate_series, logged

pytestmark = pytest.mark.filterwarnings("error")

TWO = {1: 1.0, 2: 2.0}


def panels(figure):
    figure.draw_without_rendering()
    return {axes.get_title("left"): axes for axes in figure.axes}


def points(line):
    return dict(zip(*(np.asarray(column).tolist() for column in line.get_data()), strict=True))


def labels(legend):
    return [text.get_text() for text in legend.get_texts()]


def test_layers_share_a_panel_and_other_names_do_not():
    names = ["train/loss", "train/acc", "train/grad_norm/encoder/q", "train/grad_norm/head", "size/0/w", "size/0/b"]
    run = logged("run", dict.fromkeys(names, TWO) | {"note": {1: "text"}, "shares": {1: np.array([0.2, 0.8])}})
    found = panels(run.plot())
    counts = {title: len(axes.lines) for title, axes in found.items()}
    assert counts == {"train/loss": 1, "train/acc": 1, "train/grad_norm": 2, "size": 2, "shares": 2}
    assert labels(found["train/grad_norm"].get_legend()) == ["encoder/q", "head"]
    assert [points(line) for line in found["shares"].lines] == [{1: 0.2}, {1: 0.8}]
    assert found["shares"].lines[0].get_marker() == "o"


def test_a_measurement_is_per_layer_by_its_name_or_by_the_paths_of_another():
    families = ["layer_dead_units", "layer_whatever", "grad_norm", "drift"]
    names = [f"{family}/{path}" for family in families for path in ("encoder/q", "head")]
    assert list(panels(logged("run", dict.fromkeys([*names, "loss/head"], TWO)).plot())) == [*families, "loss/head"]


def test_names_choose_the_panels_and_a_glob_joins_them():
    run = logged("run", dict.fromkeys(["train/loss", "train/acc", "val/loss", "x[0]"], TWO))
    assert list(panels(run.plot(["x[0]", "train"]))) == ["x[0]", "train/loss", "train/acc"]
    assert labels(panels(run.plot("*/loss"))["*/loss"].get_legend()) == ["train/loss", "val/loss"]
    with pytest.raises(KeyError, match="Did you mean 'val/loss'"):
        run.plot("val/los")


def test_runs_are_overlaid_and_those_of_one_name_are_told_apart():
    first = logged("a/run", {"loss": TWO})
    logged("b/run", {"loss": {1: 5.0, 3: 6.0}, "extra": TWO})
    figure = first.plot(others=["b/run"])
    found = panels(figure)
    assert [points(line) for line in found["loss"].lines] == [TWO, {1: 5.0, 3: 6.0}]
    colors = [line.get_color() for line in (*found["loss"].lines, *found["extra"].lines)]
    assert colors[0] != colors[1] == colors[2]
    assert labels(figure.legends[0]) == ["run (a)", "run (b)"]


def test_smoothing_is_a_weighted_mean_over_the_raw_curve_and_survives_nan():
    run = logged("run", {"loss": {1: 4.0, 2: 1.0, 3: math.nan, 4: 8.0}})
    raw, smooth, marks = run.plot(smoothing=0.5).axes[0].lines
    np.testing.assert_allclose(raw.get_ydata(), [4, 1, np.nan, 8])
    np.testing.assert_allclose(smooth.get_ydata(), [4, (2 + 1) / 1.5, np.nan, (1 + 0.5 + 8) / 1.75])
    assert marks.get_xdata().tolist() == [3]
    with pytest.raises(ValueError, match="smoothing"):
        run.plot(smoothing=1)


@pytest.mark.parametrize("log_x", [False, True])
def test_thinning_hides_no_spike_dip_or_gap(log_x):
    values = np.random.default_rng(0).uniform(1, 2, 20_000)
    spikes = {17: 9.0, 7001: 50.0, 7002: 0.01, 15_555: 3.0, 19_998: 0.5}
    values[list(spikes)], values[12_345] = list(spikes.values()), math.inf
    curve, marks = logged("run", {"loss": dict(enumerate(values.tolist()))}).plot(log_x=log_x).axes[0].lines
    drawn = points(curve)
    assert len(drawn) < 5000
    assert spikes.items() <= drawn.items() and math.isnan(drawn[12_345])
    assert marks.get_xdata().tolist() == [12_345]


def test_log_axes_drop_no_point():
    run = logged("run", {"loss": {1: 100.0, 10: 0.1}, "signed": {0: -5.0, 10: 0.0, 20: 300.0}})
    [loss] = panels(run.plot("loss", log_x=True, log_y=True)).values()
    assert (loss.get_xscale(), loss.get_yscale()) == ("log", "log")
    signed = panels(run.plot(log_x=True, log_y=True))["signed"]
    assert signed.get_xlim()[0] <= 0 and signed.get_ylim()[0] <= -5 and signed.get_ylim()[1] >= 300


def test_histograms_are_shaded_where_their_values_were_and_an_outlier_stays():
    usual, outlier = (osc.Histogram(np.array(c), np.array([0.0, 1, 47, 48])) for c in ([9, 0, 0], [999, 0, 1]))
    run = logged("run", {"w": {step: outlier if step == 501 else usual for step in range(1000)}})
    axes = panels(run.plot())["w"]
    [mesh] = axes.collections
    assert axes.get_xlim()[1] > 999
    shaded, corners = mesh.get_array()[..., 3] > 0, mesh.get_coordinates()
    assert shaded.shape[1] <= 200 and corners[[0, -1], 0, 1].tolist() == [0, 48]
    assert shaded[0].all() and not shaded[1:-1].any()
    [column] = np.flatnonzero(shaded[-1])
    assert corners[0, column, 0] <= 501 <= corners[0, column + 1, 0]


def test_alarms_are_marked_on_every_panel():
    figure = logged("run", {"a": TWO, "b": TWO}, [(2, "alarm/a/spike")]).plot()
    for axes in panels(figure).values():
        assert [segment[0, 0] for segment in axes.collections[0].get_segments()] == [2]
    assert labels(figure.legends[0]) == ["alarm/a/spike at 2"]


def test_text_stays_text():
    import matplotlib

    names = ["$a_b$", r"$\broken{$", "[bold]x\x1b[31m", "norm/_first", "norm/$x$"]
    run = logged("a", dict.fromkeys(names, TWO), [(1, "$e_1$")], run_name="_$r^2$")
    picture = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run.plot(others=[logged("b", {"损": TWO})]).savefig(picture, format="svg")
    for text in ("$a_b$", r"$\broken{$", r"[bold]x\x1b[31m", "_first", "$x$", "_$r^2$", "$e_1$ at 1", r"\u635f"):
        assert f">{text}</text>" in picture.getvalue()


@pytest.mark.parametrize("log", [False, True])
def test_degenerate_series_are_drawn(log):
    series = degenerate_series()
    assert list(panels(logged("run", series).plot(log_x=log, log_y=log, smoothing=0.5))) == list(series)


def test_nothing_to_draw_is_an_error_and_too_much_is_said():
    with pytest.raises(ValueError, match="no numbers"):
        logged("text", {"note": {1: "a"}}).plot()
    names = [f"x{number}" for number in range(25)]
    run = logged("many", dict.fromkeys(names, TWO))
    assert run.plot().get_suptitle() == "many; the first 24 of 25 panels"
    assert len(run.plot(names).axes) == 25


def test_a_live_run_is_plotted_and_tabled_as_far_as_it_has_come():
    with reporters.start_run("run", mlflow=False) as run:
        for step in (1, 2):
            run.report(step, "loss", float(step))
            run.flush()
            live = reporters.read_run("run")
            assert len(live.plot().axes[0].lines[0].get_xdata()) == len(live.to_dataframe()) == step


@pytest.mark.slow
def test_a_notebook_can_show_it_without_pyplot():
    logged("run", {"loss": TWO})
    script = (
        "import sys, reporters; png = reporters.read_run('run').plot()._repr_png_();"
        "assert png.startswith(b'\\x89PNG') and 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_long_names_of_many_layers_get_a_short_legend():
    names = [f"transformer_layer_{i}/attention/query/kernel" for i in range(21)]
    run = logged("deep", {f"grad_norm/{name}": TWO for name in names})
    assert labels(panels(run.plot())["grad_norm"].get_legend()) == names[::10]
