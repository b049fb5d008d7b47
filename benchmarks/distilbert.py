"""Fine-tunes DistilBERT plainly, with `auto`, and with its two peers, and checks what `auto` recorded.

    .venv/hub/bin/python -m benchmarks.distilbert reviews.tsv

Each contender has a process of its own. The first step and the validation, which compile, are timed apart.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEPS, CHECKED = 50, (1, 2, 5)
CONTENDERS = ("plain", "auto", "autolog", "tensorboard")


def callbacks_of(contender: str) -> list:
    import keras

    if contender == "auto":
        from oscilloscope import auto

        return [auto.keras_callback(directory="run")]
    if contender == "autolog":
        import mlflow.keras

        mlflow.keras.autolog()
    return [keras.callbacks.TensorBoard("board", histogram_freq=1)] if contender == "tensorboard" else []


def count_recorded(contender: str) -> tuple[int, int]:
    """Returns the number of series and of points."""
    if contender == "auto":
        import reporters

        lengths = [len(history.steps) for history in reporters.read_run("run").histories().values()]
    elif contender == "autolog":
        import mlflow

        run = mlflow.last_active_run()
        lengths = [len(mlflow.MlflowClient().get_metric_history(run.info.run_id, key)) for key in run.data.metrics]
    else:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        boards = [EventAccumulator(str(folder), {"tensors": 0}).Reload() for folder in Path("board").glob("*")]
        lengths = [len(board.Tensors(tag)) for board in boards for tag in board.Tags()["tensors"]]
    return len(lengths), sum(lengths)


def train(contender: str, data: str) -> dict:
    import keras

    import distilbert

    class Clock(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None) -> None:
            marks.append(time.perf_counter())

        def on_test_begin(self, logs=None) -> None:
            marks.append(time.perf_counter())

    (x, y), validation = distilbert.load(data, STEPS)
    model, marks, start = distilbert.classifier(), [], time.perf_counter()
    callbacks = [Clock(), *callbacks_of(contender)]
    model.fit(x, y, distilbert.BATCH, validation_data=validation, shuffle=False, verbose=0, callbacks=callbacks)
    seconds = {"whole": time.perf_counter() - start, "first": marks[1] - start, "rest": marks[-1] - marks[1]}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return seconds | {"peak": peak, "recorded": count_recorded(contender)}


def check(data: str) -> dict:
    """Takes the first steps with a tape, and returns how far the recorded values are from them, relatively."""
    import numpy as np
    import tensorflow as tf

    import distilbert
    import reporters

    (x, y), _ = distilbert.load(data, STEPS)
    model, run, errors = distilbert.classifier(), reporters.read_run("run"), {"loss": [], "grad_norm": []}
    for step in range(1, max(CHECKED) + 1):
        rows = slice((step - 1) * distilbert.BATCH, step * distilbert.BATCH)
        with tf.GradientTape() as tape:
            logits = model({key: tokens[rows] for key, tokens in x.items()}, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y[rows], logits))
        grads = [tf.convert_to_tensor(grad) for grad in tape.gradient(loss, model.trainable_variables)]
        model.optimizer.apply(grads, model.trainable_variables)
        own = {"loss": float(loss), "grad_norm": np.sqrt(sum(np.sum(g.numpy().astype(float) ** 2) for g in grads))}
        for name in errors if step in CHECKED else ():
            errors[name].append(abs(dict(zip(*run.series(name), strict=True))[step] / own[name] - 1))
    return {name: [f"{x:.0e}" for x in values] for name, values in errors.items()}


def main(data: str) -> None:
    print("| | Until step 2 | Steps 2 on | All of `fit` | Peak memory | Series, points |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:

        def apart(task: str) -> dict:
            command = [sys.executable, __file__, str(Path(data).absolute()), task]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            return json.loads(done.stdout.splitlines()[-1]) if not done.returncode else sys.exit(done.stderr[-3000:])

        for contender in CONTENDERS:
            x = apart(contender)
            times = " | ".join(f"{x[key]:.0f} s" for key in ("first", "rest", "whole"))
            print(f"| {contender} | {times} | {x['peak']:.1f} GiB | {x['recorded']} |", flush=True)
        print(f"The relative errors on steps {CHECKED}: {apart('check')}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        sys.path[:1] = [str(ROOT / "examples"), str(ROOT)]
        print(json.dumps(check(sys.argv[1]) if sys.argv[2] == "check" else train(sys.argv[2], sys.argv[1])))
