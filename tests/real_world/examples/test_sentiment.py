import json
from pathlib import Path

import numpy as np
import pytest

import reporters
import sentiment_data
from tests.real_world.examples.running import run_example

ROWS = [(1, 'a " fine " film'), (0, "dull café")]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def predict(cell, params, tokens):
    h = c = np.zeros(len(params["readout"]))
    total = 0
    for token in tokens:
        x, r = params["embedding"][token] @ params["input"] + params["bias"], h @ params["recurrent"]
        if cell == "gru":
            x, r = x.reshape(3, -1), r.reshape(3, -1)
            z = sigmoid(x[1] + r[1])
            h = (1 - z) * h + z * np.tanh(x[2] + sigmoid(x[0] + r[0]) * r[2])
        elif cell == "lstm":
            i, f, o, g = (x + r).reshape(4, -1)
            c = sigmoid(f + 1) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        else:
            h = np.tanh(x + r)
        total += h @ params["readout"]
    return total > 0


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["gru", "lstm", "vanilla"])
def test_the_saved_weights_reproduce_the_recorded_accuracy(cell):
    rng = np.random.default_rng(0)
    words = [["dull", "weak", "flat", "the", "film"], ["fine", "warm", "keen", "the", "film"]]
    rows = [f"{k % 2}\t{' '.join(rng.choice(words[k % 2], rng.integers(2, 9)))}" for k in range(640)]
    Path("reviews.tsv").write_text("\n".join(["label\ttext", *rows]))
    flags = ["--data=reviews.tsv", f"--cell={cell}", "--units=8", "--epochs=6", "--save_location=out", "--job_name=a"]
    _, run = run_example("sentiment_rnn.py", *flags, "--mlflow" if cell == "gru" else "--nomlflow")

    config = json.loads(Path("out/a/config.json").read_text())
    params, (_, test, _) = reporters.load_dict(config, "final_params"), sentiment_data.load("reviews.tsv", 60, 0)
    guesses = [predict(cell, params, tokens[:n]) for tokens, n in zip(test["inputs"], test["index"], strict=True)]
    steps, values = run.series("test_acc")
    assert list(steps) == [0, 50, 54]
    assert values[-1] == pytest.approx(np.mean(guesses == test["labels"]))
    assert values[-1] > 0.7
    assert np.isnan(run.series("train_loss")[1][0])
    assert run.params["model/cell"] == cell
    np.testing.assert_array_equal(reporters.read_run("out/a").series("train_loss"), run.series("train_loss"))
    assert Path(run.path if run.path.is_file() else run.path / "log.jsonl").read_text().count('"test_acc":') == 3
    assert Path("out/a/checkpoint_0.npz").exists()


@pytest.mark.parametrize(
    "content",
    [
        '\ufefflabel\ttext\r\n\r\n1\ta " fine " film\r\n0\tdull café'.encode(),
        'Text\tLabel\t\n"a "" fine "" film"\t1\t\ndull café\t0.0\t\n\t\t\n'.encode("utf-16"),
    ],
)
def test_the_loader_reads_what_editors_and_spreadsheets_save(content):
    Path("a.tsv").write_bytes(content)
    assert sentiment_data.read_tsv("a.tsv") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"label,text\n1,fine", "tab-separated column names"),
        (b"label\ttext\n\npos\tfine", "line 3: the label must be 0 or 1, not 'pos'"),
        (b"label\ttext\n1\tfine\tfilm", "line 2: expected the fields"),
        (b"label\ttext\n1\tcaf\xe9", "line 2: the text is not UTF-8"),
    ],
)
def test_the_loader_names_the_line_and_the_cause(content, message):
    Path("a.tsv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        sentiment_data.read_tsv("a.tsv")
