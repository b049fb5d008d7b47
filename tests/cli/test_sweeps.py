"""ls, compare, plot and export on many runs."""

import json
from pathlib import Path

import pytest

import reporters
from tests.cli.test_commands import rows_of, table
from tests.reporters.runs import sweep


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(sweep(tmp_path_factory.mktemp("sweep"))[0].path.parents[1])


def test_runs_are_filtered_sorted_and_the_best_picked(cli, folder):
    def listed(*options):
        return [run["name"] for run in json.loads(cli("ls", folder, "--json", *options))]

    assert listed("--where", "lr>0.001", "seed=1") == ["0.01-1", "0.1-1"]
    assert listed("--sort", "loss", "--top", "2") == ["0.01-1", "0.1-0"]
    assert listed("--sort", "loss", "--top", "1", "--value", "best") == ["0.1-1"]
    assert listed("--sort", "score", "--maximize", "score", "--top", "1") == ["0.001-1"]
    assert listed("--sort", "lr", "--maximize", "lr", "--where", "seed=0") == ["0.1-0", "0.01-0", "0.001-0"]
    assert cli("ls", folder, "--where", "lr>1").startswith("There are no such runs")


def test_a_sorted_list_shows_what_it_is_sorted_by(cli, folder):
    def last_column(*options):
        return [row[-1] for row in table(cli("ls", folder, "--sort", *options)).values()]

    assert last_column("loss") == ["loss", "1", "1.2", "2", "3", "4", "nan"]
    assert last_column("loss", "--value", "best", "--top", "2") == ["loss", "0.25", "0.5"]
    assert last_column("lr", "--where", "seed=0") == ["optim/lr", "0.001", "0.01", "0.1"]


def test_compare_gives_best_values_and_a_row_for_each_run(cli, folder):
    found = table(cli("compare", folder, "--where", "seed=1", "--sort", "loss", "--value", "best", "--rows"))
    assert list(found) == ["RUN", "0.1-1", "0.01-1", "0.001-1"]
    assert found["RUN"][2:4] == ["optim/lr", "loss"] and found["0.1-1"][2:] == ["0.1", "0.25", "-", "-"]


def test_compare_ranks_a_group_with_a_diverged_run_last(cli, folder):
    found = table(cli("compare", folder, "--group-by", "lr", "--sort", "loss"))
    assert found["GROUP"] == ["lr=0.01", "lr=0.001", "lr=0.1"]
    assert found["loss"] == ["1.5 +/- 0.71", "3.5 +/- 0.71", "1.2 (1 of 2)"]
    [best] = json.loads(cli("compare", folder, "--group-by", "lr", "--sort", "loss", "--top", "1", "--json"))
    assert best["params"] == {"optim/lr": 0.01} and [run["name"] for run in best["runs"]] == ["0.01-0", "0.01-1"]
    assert best["values"]["loss"] == pytest.approx({"mean": 1.5, "std": 0.5**0.5, "min": 1, "max": 2, "runs": 2})


def test_exports_carry_params_an_axis_means_or_a_summary(cli, folder):
    def exported(*options):
        return [",".join(row) for row in rows_of(cli("export", folder, "--names", "loss", *options))]

    one = "--where", "lr=0.01", "seed=1"
    assert exported(*one, "--params", "--x", "tokens")[::2] == [
        "run,step,loss,tokens,optim/lr,optim/name,seed,width",
        "0.01-1,2,1.5,400.0,0.01,sgd,1,8",
    ]
    header, *_, last = exported(*one, "--long", "--params")
    assert header.startswith("run,name,step,time,value,text,optim/lr") and last.endswith(",1.0,,0.01,sgd,1,8")
    assert exported("--group-by", "lr")[::4][:2] == [
        "optim/lr,name,step,mean,std,min,max,runs",
        "0.001,loss,5,3.0,nan,3.0,3.0,1",
    ]
    assert exported("--summary", "--sort", "loss")[1] == "0.01-1,finished,5,0.01,sgd,1,1.0,8"


def test_plot_passes_the_options_of_a_sweep_on(cli, folder):
    options = "--names loss --where lr<0.1 --group-by lr --x tokens --band std"
    cli("plot", folder, "-o", "a.png", *options.split())
    expected = reporters.read_runs(folder).filter("lr<0.1").plot("loss", group_by="lr", x="tokens", band="std")
    assert Path("a.png").read_bytes() == expected._repr_png_()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--where lr=7", "None of the 6 runs has lr=7"),
        ("--group-by sed", "Did you mean 'seed'?"),
        ("--top 1", "--top needs --sort"),
        ("--sort score", "--minimize or --maximize"),
        ("--sort loss --maximize los", "Did you mean 'loss'?"),
        ("--where lr=0.1 seed=1 --sort loss --top 1", "No run has a finite final value"),
    ],
)
def test_a_mistake_gets_one_line(cli, folder, options, said):
    [line] = cli("compare", folder, *options.split(), status=1).splitlines()
    assert said in line
