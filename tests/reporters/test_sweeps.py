"""`read_runs`: choosing among runs, and their tables and plots."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from oscilloscope.cli import main
from reporters._views import bands, source
from tests.reporters.runs import logged, sweep
from tests.reporters.test_plot import labels, panels, points

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("sweep"))


def names(runs):
    return " ".join(run.name for run in runs)


def test_runs_are_found_at_any_depth_once_and_oldest_first(caplog):
    for directory in ("runs/z", "runs/deep/er/a", "other/b"):
        logged(directory, {"loss": {1: 1.0}})
    Path("runs/foreign").mkdir()
    Path("runs/foreign/log.jsonl").write_text("not a log\n")
    assert names(reporters.read_runs()) == "z a" and "foreign" in caplog.text
    assert names(reporters.read_runs("other/b/log.jsonl", "runs", Path("runs/z"))) == "z a b"
    with pytest.raises(FileNotFoundError, match="no folder"):
        reporters.read_runs("nowhere")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"lr": 0.01}, "0.01-0 0.01-1"),
        ({"optim": {"lr": [0.001, 0.1]}, "seed": np.int64(1)}, "0.001-1 0.1-1"),
        ({"optim.lr": lambda rate: rate > 0.05, "seed": range(1)}, "0.1-0"),
        ({"seed": True}, ""),
        ("lr=1e-2", "0.01-0 0.01-1"),
        ("optim/lr >= 0.1", "0.1-0 0.1-1"),
        ("lr!=0.001,0.1", "0.01-0 0.01-1"),
        ("name=adam", "0.001-0 0.01-0 0.1-0"),
        ("status=failed", ""),
        (lambda run: run.events, "0.1-1"),
    ],
)
def test_filter(runs, condition, expected):
    assert names(runs.filter(condition)) == expected


def test_a_rate_that_keras_has_rounded_is_shown_as_it_was_typed(capsys):
    for name, rate in {"keras": np.float32(1e-4), "jax": 1e-4}.items():
        logged(f"runs/{name}", {"loss": {1: 1.0}}, params={"rate": rate, "exact": 0.123456789})
    main(["show", "runs/keras"])
    shown = capsys.readouterr().out.split()
    assert [shown[shown.index(key) + 1] for key in ("rate", "exact")] == ["0.0001", "0.123456789"]
    main(["compare", "runs/keras", "runs/jax"])
    assert "rate" not in capsys.readouterr().out


def test_params_of_any_type_are_matched_and_grouped_as_they_were_typed():
    given = [np.float32(0.001), 0.001, 1, 1.0, True, None, math.nan, math.nan, "1", [1, 2]]
    for index, value in enumerate(given):
        logged(f"runs/{index}", {"loss": {1: 1.0}}, params={"p": value})
    logged("runs/without", {"loss": {1: 1.0}})
    runs = reporters.read_runs()
    texts = {"p=0.001": "0 1", "p<=0.001": "0 1", "p=1": "2 3 8", "p=true": "4", "p=None": "5", "p=nan": "6 7"}
    assert {text: names(runs.filter(text)) for text in texts} == texts
    assert names(runs.filter(p=[1, 2])) == "2 3 9" and names(runs.filter("p=[1, 2]")) == "9"
    legend = ["p=0.001", "p=1", "p='1'", "p=None", "p=True", "p=[1, 2]", "p=nan", "no p"]
    assert labels(runs.plot(group_by="p").legends[0]) == legend
    assert list(runs.summary(group_by="p")["runs"]) == [2, 2, 1, 1, 1, 1, 2, 1]
    assert len(panels(runs.plot(x="p"))["final loss"].get_xticks()) == 7


def test_a_diverged_run_sorts_last_and_is_not_the_best(runs):
    assert names(runs.sort("loss")) == "0.01-1 0.1-0 0.01-0 0.001-1 0.001-0 0.1-1"
    assert names(runs.sort("lr", mode="max")[:3]) == "0.1-0 0.1-1 0.01-0"
    assert runs.best("loss").name == "0.01-1" and runs.best("loss", mode="max").name == "0.001-0"
    assert runs.best("loss", value="best").name == "0.1-1" and runs.best("score", mode="max").name == "0.001-1"
    with pytest.raises(ValueError, match="No run has a finite final value of 'loss'"):
        runs[-1:].best("loss")


def test_the_summary_has_a_row_for_each_run_or_group(runs):
    table = runs.summary("loss")
    assert list(table) == ["run", "status", "last_step", "optim/lr", "optim/name", "seed", "loss", "width"]
    np.testing.assert_array_equal(table["loss"], [4, 3, 2, 1, 1.2, np.nan])
    assert list(runs.summary(value="best")["loss"]) == [4, 2, 0.5, 1, 1.2, 0.25]
    groups = runs.summary("loss", group_by="lr")
    assert list(groups) == [
        "runs",
        "finished",
        "optim/lr",
        *(f"loss/{x}" for x in ("mean", "std", "min", "max", "runs")),
    ]
    expected = [
        [2, 2, 0.001, 3.5, 0.5**0.5, 3, 4, 2],
        [2, 2, 0.01, 1.5, 0.5**0.5, 1, 2, 2],
        [2, 2, 0.1, 1.2, np.nan, 1.2, 1.2, 1],
    ]
    np.testing.assert_allclose(groups, expected)


def test_frames_carry_the_params(runs):
    wide = runs.filter(lr=0.001).to_dataframe(["loss", "tokens"])
    assert list(wide) == ["run", "step", "loss", "tokens", "optim/lr", "optim/name", "seed", "width"]
    assert wide.iloc[-1].tolist() == ["0.001-1", 5, 3.0, 1000, 0.001, "sgd", 1, 8]
    long = runs[:1].to_dataframe("loss", long=True, x="tokens")
    assert long[["step", "value", "tokens", "seed"]].values.tolist() == [[1, 8, 100, 0], [2, 6, 200, 0], [3, 4, 300, 0]]
    assert long["time"][0].timestamp() == pytest.approx(runs[0].histories()["loss"].times[0], abs=1e-3)


def test_a_name_that_is_a_series_and_a_param_loses_neither():
    for rate in (0.2, 0.1):
        logged(f"runs/{rate}", {"lr": {1: 1 - rate}, "run": {1: 7}}, params={"lr": rate, "step": "s"})
    runs = reporters.read_runs()
    expected = {"run": "0.2", "step": 1, "lr": 0.8, "values/run": 7, "params/lr": 0.2, "params/step": "s"}
    assert runs.to_dataframe().iloc[0].to_dict() == expected
    assert names(runs.sort("params/lr")) == "0.1 0.2" and runs.best("lr", mode="min").name == "0.2"
    with pytest.raises(ValueError, match="'values/lr' or 'params/lr'"):
        runs.plot(x="lr")


def test_a_mean_interpolates_within_each_run_and_counts_the_runs(runs):
    table = runs.to_dataframe("loss", group_by="lr").set_index(["optim/lr", "step"])
    columns = ["mean", "min", "max", "runs"]
    assert table.loc[0.001, columns].values.tolist() == [[7, 6, 8, 2], [5, 4, 6, 2], [3, 2, 4, 2], [3, 3, 3, 1]]
    np.testing.assert_array_equal(table.loc[0.1, "mean"], [7, 1.125, 5e19, np.nan])
    by_tokens = runs.filter(lr=0.01).to_dataframe("loss", group_by="lr", x="tokens")
    assert dict(zip(by_tokens["tokens"], by_tokens["mean"], strict=True)) == {
        100: 8,
        200: (0.5 + 6) / 2,
        300: (2 + (6 + 1.5) / 2) / 2,
        400: 1.5,
        600: 1,
    }


def test_a_band_agrees_with_numpy_also_where_it_is_thinned(monkeypatch):
    monkeypatch.setattr(bands, "_MAX_EVALUATIONS", 100)
    random = np.random.default_rng(0)
    curves = [(np.linspace(0, 1, n), random.normal(size=n)) for n in (9000, 9001, 7000)]
    curves[1][1][4321] = 99
    band = bands.band_of(curves)
    values = np.array([np.interp(band.x, *curve) for curve in curves])
    np.testing.assert_allclose([band.mean, band.std], [values.mean(0), values.std(0, ddof=1)], atol=1e-12)
    assert len(band.x) < 12_000 and band.max.max() == 99


def test_groups_are_drawn_as_a_mean_and_a_band_that_a_diverged_run_does_not_flatten(runs):
    figure = runs.plot("loss", group_by="lr")
    axes = panels(figure)["loss"]
    whole, partial = axes.lines[:2]
    np.testing.assert_array_equal([whole.get_ydata(), partial.get_ydata()], [[7, 5, 3, np.nan], [np.nan, np.nan, 3, 3]])
    assert {(2, 4), (2, 6)} <= set(map(tuple, axes.collections[0].get_paths()[0].vertices))
    assert axes.lines[-1].get_xdata().tolist() == [4] and 8 < axes.get_ylim()[1] < 10
    assert labels(figure.legends[0])[:5] == ["lr=0.001", "lr=0.01", "lr=0.1", "not all of the runs", "not finite"]
    corners = runs.plot("loss", group_by="lr", band="std", smoothing=0.5).axes[0].collections[0].get_paths()[0].vertices
    assert corners[:, 1].max() == pytest.approx(7 + 2**0.5)


def test_a_run_that_diverged_before_its_first_point_does_not_flatten_the_others():
    logged("runs/sound", {"loss": {1: 2.0, 2: 1.0}})
    logged("runs/wild", {"loss": {1: 1e10, 2: math.nan}})
    assert 2 <= panels(reporters.read_runs().plot("loss"))["loss"].get_ylim()[1] < 3


def test_a_group_says_that_one_of_its_runs_has_not_finished(capsys):
    for name, lr in {"a": 1, "b": 2}.items():
        logged(f"runs/{name}", {"loss": {100: 0.1}}, params={"lr": lr})
    with pytest.raises(MemoryError), reporters.start_run("runs/c", params={"lr": 2}, mlflow=False) as run:
        run.report(10, "loss", 1.0)
        raise MemoryError
    main(["compare", "runs", "--group-by", "lr"])
    assert "not finished - 1 failed at step 10" in " ".join(capsys.readouterr().out.split())
    assert list(reporters.read_runs().summary(group_by="lr")["finished"]) == [1, 1]


def test_curves_and_alarms_are_placed_along_a_series(runs):
    axes = panels(runs[-1:].plot("loss", x="tokens"))["loss"]
    assert axes.lines[0].get_xdata().tolist() == [200, 400, 600, 800] and axes.get_xlabel() == "tokens"
    assert axes.collections[0].get_segments()[0][0, 0] == 800


def test_wall_time_counts_from_the_start_and_a_late_point_keeps_its_place():
    histogram = osc.encode_value(osc.Histogram(np.array([1]), np.array([0.0, 1.0])))
    records = [
        {"kind": "start", "time": 100, "format": 1},
        *(
            {"kind": "values", "time": t, "step": s, "values": {"a": s, "h": histogram}}
            for s, t in {1: 101, 5: 109}.items()
        ),
        {"kind": "values", "time": 120, "step": 4, "values": {"a": 4}},
        {"kind": "event", "time": 120, "step": 1, "name": "alarm/a/above", "details": {}},
    ]
    Path("log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    found = panels(reporters.read_runs(".").plot(x="time"))
    assert found["a"].lines[0].get_xydata().tolist() == [[1, 1], [9, 4], [9, 5]]
    assert found["a"].collections[0].get_segments()[0][0, 0] == 1
    assert found["h"].collections[0].get_coordinates()[0, [0, -1], 0].tolist() == [1, 9]


def test_an_axis_that_a_run_lacks_repeats_or_falls(caplog):
    loss = {1: 4.0, 2: 2.0, 3: 1.0}
    logged("runs/a", {"loss": loss, "epoch": {1: 0, 2: 0, 3: 1}, "rate": {1: 1, 2: 3, 3: 2}}, params={"p": 1})
    logged("runs/b", {"loss": loss}, params={"p": 1})
    runs = reporters.read_runs()
    assert list(runs.to_dataframe("loss", group_by="p", x="epoch")["mean"]) == [3, 1]
    assert "no 'epoch'" in caplog.text and "['b']" in caplog.text
    assert runs.plot("loss", x="rate").axes[0].lines[0].get_xdata().tolist() == [1, 3, 2]
    with pytest.raises(ValueError, match="it falls"):
        runs.plot("loss", group_by="p", x="rate")


def test_a_final_or_best_value_is_drawn_against_a_param(runs):
    axes = panels(runs.plot("loss", x="lr"))["final loss"]
    means, _, crosses = axes.lines
    assert points(means) == {0.001: 3.5, 0.01: 1.5, 0.1: 1.2} and crosses.get_xdata().tolist() == [0.1]
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "optim/lr")
    assert axes.collections[0].get_segments()[0].tolist() == [[0.001, 3], [0.001, 4]]
    figure = runs.plot(x="lr", group_by=["name", "lr"], value="best")
    [(title, axes)] = panels(figure).items()
    assert title == "best loss" and labels(figure.legends[0]) == ["name=adam", "name=sgd"]
    assert [line.get_ydata().tolist() for line in axes.lines] == [[4, 0.5, 1.2], [2, 1, 0.25]]


def test_a_random_search_is_a_scatter_with_a_short_legend_and_equal_values_have_no_spread():
    for index in range(30):
        logged(f"runs/{index}", {"loss": {1: 0.8}}, params={"rate": 1.1**index, "kind": "a"})
    runs = reporters.read_runs()
    assert runs.plot(x="rate").axes[0].lines[0].get_linestyle() == "None"
    figure = runs.plot()
    assert labels(figure.legends[0])[::23] == ["0", "29"] and figure.get_suptitle() == "24 of 30 are named"
    assert runs.summary(group_by="kind")[["loss/mean", "loss/std"]].values.tolist() == [[0.8, 0]]


def test_a_live_runs_new_params_count_once_it_is_refreshed():
    with reporters.start_run("runs/live", params={"phase": 1}, mlflow=False) as run:
        run.flush()
        runs = reporters.read_runs().filter(phase=1)
        run.report_params({"phase": 2})
    runs[0].refresh()
    assert names(runs.filter(phase=2)) == "live"


def test_series_are_the_same_when_read_in_several_passes(runs, monkeypatch):
    expected = runs.to_dataframe(group_by="lr")
    monkeypatch.setattr(source, "_BYTES_PER_PASS", 1)
    assert runs.to_dataframe(group_by="lr").equals(expected)


@pytest.mark.parametrize(
    ("call", "error", "said"),
    [
        (lambda runs: runs.filter(sed=1), KeyError, "Did you mean 'seed'"),
        (lambda runs: runs.filter("lr"), ValueError, "no condition"),
        (lambda runs: runs.filter("lr<big"), ValueError, "needs a number"),
        (lambda runs: runs.filter(3), TypeError, "A condition is"),
        (lambda runs: runs.filter(lr=5).best("loss"), ValueError, "no runs"),
        (lambda runs: runs.best("score"), ValueError, "less or more"),
        (lambda runs: runs.best("seed"), ValueError, "is a param"),
        (lambda runs: runs.best("loss", mode="low"), ValueError, "mode must"),
        (lambda runs: runs.sort("loss", value="last"), ValueError, "value must"),
        (lambda runs: runs.plot(x="token"), KeyError, "Did you mean 'tokens'"),
        (lambda runs: runs.plot(band="iqr"), ValueError, "band must"),
        (lambda runs: runs.plot("score", x="lr", value="best"), ValueError, "less or more"),
        (lambda runs: runs.to_dataframe(x="lr"), ValueError, "is a param"),
    ],
)
def test_a_mistake_names_its_cause(runs, call, error, said):
    with pytest.raises(error, match=said):
        call(runs)
