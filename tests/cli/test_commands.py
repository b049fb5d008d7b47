"""ls, show, compare, plot and export, and how every command fails."""

import codecs
import csv
import io
import json
import math
import re
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from tests.reporters.runs import logged

COMMAND = [sys.executable, "-m", "oscilloscope"]


@pytest.fixture(autouse=True)
def _two_runs(_in_scratch_directory):
    series = {"loss": {1: 3.0, 2: 1.0, 3: math.nan, 4: 2.0}, "val/acc": {2: 0.9, 4: 0.8}, "norm": {4: -7}}
    params = {"optim": {"lr": 0.1, "name": "sgd"}, "flag": True, "clip": math.nan}
    logged("runs/a", series, [(3, "alarm/loss/nonfinite")], params=params, run_name="first", experiment_name="exp")
    params = {"optim": {"lr": 0.10000001, "name": "sgd"}, "flag": 1, "clip": math.nan, "depth": "4"}
    logged("runs/sweep/b", {"loss": {1: 5.0, 9: 0.25}}, params=params)


def table(text):
    """Rows by their first cell."""
    return {row[0]: row[1:] for row in (re.split(r"  +", line) for line in text.splitlines())}


def rows_of(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_ls_gives_status_and_last_step(cli, caplog):
    log = logged("runs/dead", {"loss": {7: 1.0}}).path
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    Path("runs/foreign").mkdir()
    Path("runs/foreign/log.jsonl").write_text("not a log\n")
    with reporters.start_run("runs/live", mlflow=False) as run:
        run.flush()
        found = table(cli("ls"))
    assert {path: row[:4] for path, row in list(found.items())[1:]} == {
        "runs/a": ["first", "exp", "finished", "4"],
        "runs/sweep/b": ["b", "-", "finished", "9"],
        "runs/dead": ["dead", "-", "crashed", "7"],
        "runs/live": ["live", "-", "running", "-"],
    }
    assert "foreign" in caplog.text
    assert [run["last_step"] for run in json.loads(cli("ls", "runs/sweep", "runs/a/log.jsonl", "--json"))] == [4, 9]


def test_ls_with_no_runs_says_so(cli, monkeypatch):
    monkeypatch.chdir("runs/a")
    assert cli("ls") == "There are no runs under runs.\n"


def test_show_gives_params_last_and_best_values_and_events(cli):
    found = table(cli("show", "runs/a"))
    assert found["status"] == ["finished"] and found["optim/lr"] == ["0.1"]
    assert found["loss"] == ["2", "4", "1", "2", "1", "3"]
    assert found["val/acc"] == ["0.8", "4", "0.9", "2", "0.8", "0.9"]
    assert found["norm"] == ["-7", "4", "-", "-", "-7", "-7"]
    assert found["step 3: alarm/loss/nonfinite"] == ["why=planted"]


def test_show_ends_on_the_loss_however_many_layers_there_are(cli):
    layers = [f"grad_norm/block_{i}/kernel" for i in range(30)]
    logged("deep", {name: {1: 1.0} for name in ("loss", *layers, "val_loss")})
    names = [line.split()[0] for line in cli("show", "deep").splitlines() if line]
    assert names[-34:] == ["NAME", *layers, "NAME", "loss", "val_loss"]


def test_show_gives_one_row_to_the_versions_that_auto_records(cli):
    environment = {"recorded_by": "oscilloscope.auto", "packages": {"jax": "0.6.0", "numpy": "2.0.0"}}
    logged("auto", {"loss": {1: 1.0}}, params={"environment": environment})
    assert "2 versions" in cli("show", "auto") and "numpy" not in cli("show", "auto")
    assert json.loads(cli("show", "auto", "--json"))["params"]["environment"] == environment


def test_a_run_is_found_by_path_log_folder_name_or_its_own_name(cli):
    assert len({cli("show", run) for run in ("runs/a", "runs/a/log.jsonl", "a", "first")}) == 1
    logged("runs/c", {}, run_name="first")
    assert "2 runs are named 'first'" in cli("show", "first", status=1)


def test_show_json_is_strict_and_best_can_be_chosen(cli):
    shown = json.loads(cli("show", "a", "--json", "--maximize", "loss", "--names", "loss"), parse_constant=pytest.fail)
    assert shown["params"]["clip"] == {"$float": "NaN"} and shown["events"][0]["step"] == 3
    low, high = {"step": 2, "value": 1.0}, {"step": 1, "value": 3.0}
    assert shown["values"] == {
        "loss": {"count": 4, "last": {"step": 4, "value": 2.0}, "min": low, "max": high, "best": high}
    }


def test_best_is_not_guessed_where_the_name_leaves_doubt(cli):
    names = {"val_loss": 1, "top5_accuracy": 2, "loss_scale": None, "accumulated": None, "loss/std": None}
    logged("run", {name: {1: 1, 2: 2} for name in names})
    values = json.loads(cli("show", "run", "--json"))["values"]
    assert {name: found["best"] and found["best"]["value"] for name, found in values.items()} == names


@pytest.mark.slow
@pytest.mark.parametrize("as_json", [False, True])
def test_follow_shows_a_live_run_until_it_ends(as_json):
    with reporters.start_run("live", mlflow=False) as run:
        run.report(1, "loss", 0.75)
        run.flush()
        command = [*COMMAND, "show", "live", "--follow", *["--json"] * as_json]
        follower = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert "0.75" in follower.stdout.readline()
        run.report_all(2, {"loss": 0.125} | ({} if as_json else {"picture": osc.Image(np.zeros((2, 3)))}))
        run.report_event(2, "alarm/loss/below")
    with follower:
        rest = follower.stdout.read()
    assert follower.returncode == 0
    if as_json:
        records = [json.loads(line) for line in rest.splitlines()]
        assert [record["kind"] for record in records] == ["values", "event", "end"]
        assert records[0]["values"] == {"loss": 0.125}
    else:
        assert "loss=0.125" in rest and "step 2: alarm/loss/below" in rest and table(rest)["status"] == ["finished"]
        assert "picture=image of 2x3" in rest


def test_show_describes_media_and_names_their_files(cli):
    media = {"digits": osc.Image(np.zeros((3, 8, 9, 1))), "sound": osc.Audio(np.zeros(400), 800), "rows": ["a", "b"]}
    logged("runs/media", {name: {7: value} for name, value in media.items()})
    found = table(cli("show", "media"))
    assert [found[name][:2] for name in media] == [
        [x, "7"] for x in ("3 images of 8x9", "0.5 s of audio", "table of 2x1")
    ]
    assert Path(found["digits"][2]).read_bytes() == media["digits"].to_bytes()
    assert json.loads(cli("show", "media", "--json"))["values"]["sound"]["last"]["value"]["$audio"]["rate"] == 800


def test_compare_gives_only_the_params_that_differ_and_final_values(cli):
    found = table(cli("compare", "a", "b"))
    assert found["RUN"] == ["first", "b"] and "optim/name" not in found and "clip" not in found
    assert [found[key] for key in ("optim/lr", "flag", "depth")] == [["0.1", "0.10000001"], ["True", "1"], ["-", "'4'"]]
    assert found["loss"] == ["2", "0.25"] and found["val/acc"] == ["0.8", "-"]
    second = json.loads(cli("compare", "a", "b", "--json"))[1]
    assert second["params"] == {"optim/lr": 0.10000001, "flag": 1, "depth": "4"}
    assert second["values"] == {"loss": {"step": 9, "value": 0.25}}


def test_plot_passes_its_options_on(cli):
    cli("plot", "a", "b", "--out", "new/plot.png", "--names", "loss", "--smoothing", "0.5", "--log-x", "--log-y")
    expected = reporters.read_run("runs/a").plot("loss", others="runs/sweep/b", smoothing=0.5, log_x=True, log_y=True)
    assert Path("new/plot.png").read_bytes() == expected._repr_png_()
    cli("plot", "a", "-o", "plot.pdf")
    assert Path("plot.pdf").read_bytes().startswith(b"%PDF")


def test_csv_tells_nan_from_not_measured(cli):
    cli("export", "a", "--out", "a.csv")
    expected = "step,loss,val/acc,norm\n1,3.0,,\n2,1.0,0.9,\n3,nan,,\n4,2.0,0.8,-7\n"
    assert Path("a.csv").read_text() == expected and rows_of(cli("export", "a")) == rows_of(expected)
    header, *rows = rows_of(cli("export", "a", "b", "--long", "--names", "loss"))
    assert header == ["run", "name", "step", "time", "value", "text"] and len(rows) == 6
    assert rows[-1][:3] + rows[-1][4:] == ["b", "loss", "9", "0.25", ""]


def test_an_exported_cell_is_never_a_formula(cli):
    texts = ["=1+1", "+a", "-b", "@c", "\t=d", " =e", "\r=f"]
    logged("run", {"=name": dict(enumerate([*texts, 'x,"y"\n=z'])), "step": {0: -1.5}}, run_name="=run")
    cli("export", "run", "a", "--names", "=name", "step", "-o", "out.csv")
    header, *rows = rows_of(Path("out.csv").read_bytes().decode())
    assert header == ["run", "step", "'=name", "values/step"] and rows[0] == ["'=run", "0", "'=1+1", "-1.5"]
    assert [row[2] for row in rows] == [*(f"'{text}" for text in texts), 'x,"y"\n=z']


def test_parquet_keeps_types_and_every_kind_of_value(cli):
    from pyarrow import parquet

    series = {
        "count": {1: 2**60 + 1},
        "loss": {1: math.inf, 2: 0.1},
        "note": {2: "=text"},
        "array": {1: np.array([[1, 2]])},
        "bins": {2: osc.Histogram(np.array([3]), np.array([0.0, 1.0]))},
    }
    logged("run", series)
    cli("export", "run", "-o", "wide.parquet")
    columns = parquet.read_table("wide.parquet").to_pydict()
    assert json.loads(columns.pop("bins")[1])["edges"] == [0, 1]
    assert columns == {
        "step": [1, 2],
        "count": [2**60 + 1, None],
        "loss": [math.inf, 0.1],
        "note": [None, "=text"],
        "array": ["[[1, 2]]", None],
    }
    cli("export", "run", "-o", "long.parquet", "--long", "--names", "loss", "note")
    columns = parquet.read_table("long.parquet").to_pydict()
    assert (columns["value"], columns["text"]) == ([math.inf, 0.1, None], [None, None, "=text"])


@pytest.mark.parametrize("command", ["ls", "show runs/odd", "compare runs/odd a", "show runs/odd --json"])
def test_text_stays_text(cli, command):
    text = "[bold]x\x1b[31m\x9b\u202e\n"
    options = {"params": {text: text}, "tags": {text: text}, "run_name": text, "experiment_name": text}
    logged("runs/odd", {text: {1: text}}, [(1, text)], **options)
    out = cli(*command.split())
    assert all(line.isprintable() for line in out.split("\n"))
    assert (json.dumps(text) if "--json" in command else r"[bold]x\x1b[31m\x9b\u202e\n") in out


def test_a_log_that_has_been_through_an_editor_reads_the_same(cli):
    before, log = (cli("show", "a"), cli("export", "a")), Path("runs/a/log.jsonl")
    log.write_bytes(codecs.BOM_UTF8 + log.read_bytes().strip().replace(b"\n", b"\r\n\r\n"))
    assert (cli("show", "a"), cli("export", "a")) == before


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        *(
            (f"{name} nowhere", 1, "no run at")
            for name in ("show", "compare a", "export", "sync", "ui", "plot -o a.png")
        ),
        ("ls nowhere", 1, "no folder"),
        ("show runs", 1, "has runs in it"),
        ("show picture.png", 1, "not an Oscilloscope log"),
        ("show \x1b[2J", 1, r"\x1b[2J"),
        *(
            (f"{name} a --names los", 1, "Did you mean 'loss'?")
            for name in ("show", "compare", "export", "plot -o a.png")
        ),
        ("show a --maximize los", 1, "Did you mean 'loss'?"),
        ("plot a -o plot.txt", 1, ".png"),
        ("report nowhere", 1, "no run at"),
        ("report a -o report.pdf", 1, ".html"),
        ("report a --names los", 1, "Did you mean 'loss'?"),
        ("report a --media-mb=-1", 1, "megabytes"),
        ("plot a -o a.png --smoothing 2", 1, "smoothing"),
        ("export a -o a.xlsx", 1, ".csv or .parquet"),
        ("export a -o picture.png/a.csv", 1, "picture.png"),
        ("ui", 1, "no MLflow store"),
        ("ui a", 1, "oscilloscope sync"),
        ("sync a --timeout=-1", 1, "timeout"),
        ("demo --directory runs/a", 1, "Choose another --directory"),
        ("demo --steps 0", 1, "--steps"),
        ("demo --framework torch", 2, "invalid choice"),
        ("plot a", 2, "--out"),
        ("shw", 2, "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(cli, command, status, said):
    Path("picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\xff")
    before = set(Path().rglob("*"))
    [line] = cli(*command.split(), status=status).splitlines()
    assert said in line and line.startswith("oscilloscope")
    assert set(Path().rglob("*")) == before


def test_a_missing_package_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "'plot' extra" in cli("plot", "a", "-o", "a.png", status=1)


def test_ui_refuses_a_port_in_use_and_points_to_a_servers_own_dashboard(cli):
    Path("mlflow.db").touch()
    Path("mlruns").mkdir()  # The default before MLflow 3.7.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} cannot be used" in cli("ui", "--port", str(port), status=1)
        out = cli("ui", "--tracking-uri", f"http://me:secret@127.0.0.1:{port}")
    assert out.endswith(f" http://127.0.0.1:{port}\n")


@pytest.mark.slow
def test_light_commands_import_nothing_heavy():
    script = (
        "import sys; from oscilloscope.cli import main\n"
        "for line in ('ls', 'show a', 'compare a b', 'export a'): assert main(line.split()) == 0\n"
        "heavy = {'mlflow', 'matplotlib', 'pandas', 'pyarrow', 'sklearn', 'jax', 'tensorflow', 'rich.console'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.slow
def test_the_installed_command_ends_quietly_when_its_reader_has_gone():
    command = [Path(sysconfig.get_path("scripts"), "oscilloscope"), "export", "a"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
