"""`oscilloscope demo`."""

import argparse
import importlib.util
import os
import shlex
import shutil
import sysconfig
from pathlib import Path

import oscilloscope as osc
from oscilloscope.cli import _digits
from oscilloscope.cli._text import escaped
from reporters import ConsoleReporter, add_commands, read_run, start_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", choices=list(_digits.LOOPS), default="numpy", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=0.03, metavar="RATE", help="default: %(default)s")
    parser.add_argument("--directory", help="the run's directory; default: a new one under runs/")
    parser.add_argument("--tracking-uri", metavar="URI", help="the store; default: the one MLflow itself would use")
    parser.add_argument("--no-mlflow", dest="mlflow", action="store_false", help="keep only the local log")


def _scope(data: _digits.Digits, reporter: osc.Reporter) -> osc.MetricCallback:
    from measurements import histogram, norm, value

    scope = osc.MetricCallback(reporter=reporter)
    scope.add_measurement("loss", osc.every(10), value("loss"))
    scope.add_measurement(
        "test_accuracy", osc.at(1) | osc.every(50) | osc.at_end(), lambda s: _digits.accuracy(s["params"], *data.test)
    )
    scope.add_measurement("grad_norm", osc.every(25), norm("grads", per_layer=True))
    scope.add_measurement("weight_norm", osc.log_spaced() | osc.at_end(), norm("params"))
    scope.add_measurement("weights", osc.at(1) | osc.every(100), histogram("params"))
    scope.add_measurement("train_accuracy", osc.never(), lambda s: _digits.accuracy(s["params"], *data.train))
    scope.add_alarm("loss", osc.alarms.nonfinite(), before=20)
    return scope


def run(arguments: argparse.Namespace) -> None:
    """Train a small network on handwritten digits, and record it."""
    framework, steps, rate = arguments.framework, arguments.steps, arguments.learning_rate
    if steps < 1 or not rate > 0:
        raise ValueError("--steps and --learning-rate must be positive.")
    if arguments.directory and Path(arguments.directory, "log.jsonl").expanduser().exists():
        raise FileExistsError(f"{arguments.directory} already holds a run. Choose another --directory.")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if importlib.util.find_spec("tensorflow") is None:
        os.environ.setdefault("KERAS_BACKEND", "jax")
    osc.require(framework, framework, f"--framework {framework}")
    data = _digits.load()
    with start_run(
        arguments.directory,
        experiment_name="oscilloscope-demo",
        run_name=f"digits-{framework}",
        params={"framework": framework, "steps": steps, "learning_rate": rate, **_digits.SETTINGS},
        tracking_uri=arguments.tracking_uri,
        mlflow=arguments.mlflow,
    ) as recording:
        with ConsoleReporter(steps) as console:
            scope = _scope(data, recording.plus(console))
            state = _digits.LOOPS[framework](scope, _digits.initial_weights(), *data.batches(steps), rate)
            scope.record(steps, state, ["train_accuracy"])  # Forced: its trigger never fires.
        if arguments.mlflow:
            print("Waiting for MLflow to catch up ...", flush=True)
    _print_results(recording.directory)


def _shell_word(path: Path) -> str:
    """Returns a path as a user would type it: quoted, and relative if it is below the working directory."""
    return escaped(shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)))


def _program() -> str:
    """Returns how to type this command. `make demo` runs it from an environment that is not on the path."""
    script = shutil.which("oscilloscope", path=sysconfig.get_path("scripts"))
    return "oscilloscope" if script is None or script == shutil.which("oscilloscope") else _shell_word(Path(script))


def _print_results(path: Path) -> None:
    """Prints what `oscilloscope show` does, and the commands to try next."""
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    show = parser.parse_args(["show", str(path)])
    print()
    show.command(show)
    log, program, directory = read_run(path), _program(), _shell_word(path)
    print(f"\nTest accuracy: {log.series('test_accuracy')[1][-1]:.4f}")
    print(f"Run directory: {directory}")
    print(f"Plot it:       {program} plot {directory} --out plot.png")
    delivery = "" if log.mlflow_run_id else f"{program} sync {directory} && "
    print(f"Dashboard:     {delivery}{program} ui {directory}")
