"""TensorBoardReporter, read back by each of TensorBoard's own readers."""

import html
import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from reporters import TensorBoardReporter

pytestmark = pytest.mark.slow


def accumulated():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator("tb", size_guidance={"scalars": 0, "histograms": 0, "tensors": 0}).Reload()


def by_accumulator():
    events = accumulated()
    return {tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def as_tensors():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator("tb", size_guidance={"tensors": 0}).Reload()


def by_plugin_accumulator():
    from tensorboard.util.tensor_util import make_ndarray

    events = as_tensors()
    return {
        tag: [(x.step, make_ndarray(x.tensor_proto).item()) for x in events.Tensors(tag)]
        for tag in events.PluginTagToContent("scalars")
    }


def by_data_server():
    """What the `tensorboard` command uses by default. It serves on localhost, and loads in the background."""
    import grpc
    import tensorboard_data_server
    from tensorboard import context
    from tensorboard.data import grpc_provider

    # TensorBoard's own launcher needs pkg_resources in older releases, which setuptools no longer has.
    port_file = Path(tempfile.mkdtemp(dir="."), "port")
    options = ["--logdir=tb", "--reload=once", "--host=localhost", "--port=0", f"--port-file={port_file}"]
    command = [tensorboard_data_server.server_binary(), *options, "--die-after-stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        for _ in range(600):
            if port_file.exists() and (port := port_file.read_text()).endswith("\n"):
                with grpc.insecure_channel(address := f"localhost:{int(port)}") as channel:
                    found = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel)).read_scalars(
                        context.RequestContext(), experiment_id="", plugin_name="scalars", downsample=10_000
                    )
                if found:
                    return {tag: [(x.step, x.value) for x in points] for tag, points in found["."].items()}
            time.sleep(0.05)
    raise TimeoutError("The data server loaded nothing.")


@pytest.fixture(autouse=True)
def _readers_without_tensorflow(monkeypatch):
    """TensorBoard's readers load TensorFlow, which is slow, unless they find this module."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", sys)
    monkeypatch.setattr("tensorboard.compat.notf", sys, raising=False)


@pytest.fixture(params=[by_accumulator, by_plugin_accumulator, by_data_server])
def scalars(request):
    return request.param


def text_of(tag):
    return [(x.step, x.tensor_proto.string_val[0].decode()) for x in as_tensors().Tensors(tag)]


def point(tag, step, value):
    return {"step": step, "summary": {"value": [{"tag": tag, "simple_value": value}]}}


def write_events(name, events):
    """By TensorBoard's own writer."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    Path("tb").mkdir()
    with open(f"tb/{name}", "wb") as file:
        for event in [{"file_version": "brain.Event:2"}, *events]:
            RecordWriter(file).write(Event(wall_time=1, **event).SerializeToString())


def test_scalars_keep_their_names_steps_and_times():
    before = time.time()
    with TensorBoardReporter("tb") as board:
        board.report_all(np.int32(3), {"loss": np.float32(0.5), "norm": {"a": 2, "b": True}, "big": 1e300})
        board.report(4, "loss", math.nan)
    found = by_accumulator()
    (first, second) = found.pop("loss")
    assert first == (3, 0.5) and second[0] == 4 and math.isnan(second[1])
    assert found == {"norm/a": [(3, 2.0)], "norm/b": [(3, 1.0)], "big": [(3, math.inf)]}
    assert before <= accumulated().Scalars("loss")[0].wall_time <= time.time()


def test_a_histogram_has_its_bins_where_they_were():
    from tensorboard.util.tensor_util import make_ndarray

    with TensorBoardReporter("tb") as board:
        board.report(1, "w", osc.Histogram(np.array([0, 3, 1, 0]), np.array([-2.0, -1, 0, 2, 5]), 0, 0.5, 2.0))
        board.report(2, "w", osc.Histogram(np.array([0]), np.array([0.0, 1.0]), 7))
    shown = as_tensors().Tensors("w")
    assert make_ndarray(shown[0].tensor_proto).tolist() == [[-1, 0, 3], [0, 2, 1]]
    assert make_ndarray(shown[1].tensor_proto).size == 0
    stored = accumulated().Histograms("w")[0].histogram_value
    assert (stored.num, stored.sum, stored.sum_squares) == (4, 2, 17)


@pytest.mark.parametrize("text", ["hello, world", "**a** _b_ [c](d)", "<b>x</b> &amp;", "# a\n```\n- b", "1. one"])
def test_text_is_shown_as_it_was_written(text):
    from tensorboard.plugin_util import markdown_to_safe_html

    with TensorBoardReporter("tb") as board:
        board.report(1, "note", text)
    [(_, stored)] = text_of("note")
    assert html.unescape(re.sub("<[^>]*>", "", markdown_to_safe_html(stored))).strip() == text


def test_a_vector_gives_a_series_for_each_entry_and_one_entry_a_number(caplog):
    with TensorBoardReporter("tb") as board:
        for step in (1, 2):
            board.report_all(step, {"v": step * np.arange(128), "v/1": -1, "one": [[step]], "long": np.ones(129)})
    expected = {f"v/{index}": [(1, index), (2, 2 * index)] for index in range(128)} | {"one": [(1, 1), (2, 2)]}
    assert by_accumulator() == expected | {"v/1": [(1, -1), (2, -1)], "v/1 (entry)": [(1, 1), (2, 2)]}
    assert caplog.text.count("'long', which is an array of shape (129,)") == 1


def test_params_and_events_are_text_and_an_array_is_said_once(caplog):
    with TensorBoardReporter("tb") as board:
        board.report_params({"optim": {"lr": 0.1}})
        board.flush()
        board.report_params({"db": "postgresql://me:secret@host/db"})
        board.report_event(7, "alarm/loss/spike", {"layers": ["a"]})
        for step in (8, 9):
            board.report_all(step, {"matrix": np.eye(2), "mixed": 1.0 if step == 8 else "one"})
    [(_, params)], [(step, details)] = text_of("params"), text_of("events/alarm/loss/spike")
    assert json.loads(params.strip("`")) == {"optim": {"lr": 0.1}, "db": "postgresql://***@host/db"}
    assert (step, json.loads(details.strip("`"))) == (7, {"layers": ["a"]})
    assert caplog.text.count("'matrix', which is an array") == 1
    assert by_accumulator() == {"mixed": [(8, 1.0)]} and text_of("mixed (text)") == [(9, "one")]


def test_a_resumed_run_is_one_curve(scalars):
    for resume_from, steps, value in ((0, range(1, 151), 1.0), (100, range(101, 121), 2.0)):
        run = reporters.start_run("run", mlflow=False, resume_from=resume_from)
        with run.plus(TensorBoardReporter("tb")) as both:
            assert both.last_step == resume_from
            for step in steps:
                both.report_all(step, {"loss": value} | ({"rare": value} if step % 70 == 0 else {}))
    assert scalars() == {"loss": [(step, 1.0 + (step > 100)) for step in range(1, 121)], "rare": [(70, 1.0)]}


def test_the_late_steps_of_an_alarm_displace_nothing(scalars):
    with TensorBoardReporter("tb") as board:
        scope = osc.MetricCallback(reporter=board)
        scope.add_measurement("loss", osc.every(10) | osc.at_end(), lambda s: 99.0 if s["step"] == 45 else s["step"])
        scope.add_alarm("loss", lambda loss: loss == 99, before=20, after=2)
        for step in range(1, 61):
            scope.record(step, {})
            board.flush()
        scope.finish(60, {})
    assert scalars() == {"loss": [(step, 99 if step == 45 else step) for step in [10, 20, *range(25, 48), 50, 60]]}


@pytest.mark.oldest
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_reports_rewinds_and_restarts_matches_a_dictionary(scalars, seed, monkeypatch):
    monkeypatch.setattr("reporters._tensorboard.files._BOOKMARK_BYTES", 200)
    rng, expected, step, floor = np.random.default_rng(seed), {("a", 0): 0, ("b", 0): 0}, 0, 0
    board = TensorBoardReporter("tb")
    board.report_all(0, {"a": 0, "b": 0})
    for action in rng.random(300):
        if action < 0.05:
            step = floor = max(0, step - int(rng.integers(8)))
            expected = {key: value for key, value in expected.items() if key[1] <= step}
            if action < 0.025:
                board.close()
                board = TensorBoardReporter("tb", resume_from=step)
            else:
                board.rewind(step)
        elif action < 0.4:
            board.flush()
        else:
            step += 1
            key = ("ab"[rng.integers(2)], max(floor, step - int(rng.integers(15))) if action < 0.55 else step)
            expected[key] = int(rng.integers(3))
            board.report(key[1], key[0], expected[key])
    board.close()
    assert scalars() == {tag: sorted((at, x) for (name, at), x in expected.items() if name == tag) for tag in "ab"}


@pytest.mark.oldest
def test_another_writers_points_outlast_our_start_late_points_and_rewinds(scalars):
    write_events("events.out.tfevents.0000000001.host", [point("theirs", step, step) for step in range(10)])
    with TensorBoardReporter("tb") as board:
        for step in (1, 4, 6, 2):
            board.report(step, "ours", step)
            board.flush()
    with TensorBoardReporter("tb", resume_from=4) as board:
        board.report(5, "ours", 50)
    assert scalars() == {"theirs": [(step, step) for step in range(10)], "ours": [(1, 1), (2, 2), (4, 4), (5, 50)]}


@pytest.mark.oldest
def test_beside_the_files_of_tf_summary_and_keras():
    script = """
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
model.compile(keras.optimizers.SGD(0.25), "mse")
model.fit(np.ones((1, 1)), np.zeros((1, 1)), epochs=3, verbose=0, callbacks=[keras.callbacks.TensorBoard("logs")])
with tf.summary.create_file_writer("logs/train", filename_suffix=".own").as_default():
    tf.summary.scalar("own", 7, step=2)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
    Path("logs/train").rename("tb")
    with TensorBoardReporter("tb") as board:
        board.report(2, "ours", 1)
        board.rewind(0)
        board.report(1, "ours", 2)
    expected = {"epoch_loss": [(0, 1), (1, 0.25), (2, 0.0625)], "own": [(2, 7)], "ours": [(1, 2)]}
    for read in (by_plugin_accumulator, by_data_server):
        assert expected.items() <= read().items()
    assert [event.step for event in accumulated().Tensors("epoch_loss")] == [0, 1, 2]


@pytest.mark.parametrize("read", [by_accumulator, by_plugin_accumulator])
def test_a_tag_whose_points_are_all_superseded_is_left_with_none(read):
    with TensorBoardReporter("tb") as board:
        board.report(1, "kept", 1)
        board.report(5, "gone", 1)
        board.rewind(2)
    with TensorBoardReporter("tb") as board:
        assert board.last_step == 1
    assert read() == {"kept": [(1, 1)], "gone": []}


def test_files_that_change_the_past_with_a_start_are_continued(scalars):
    """Earlier releases wrote them so."""
    events = [{"session_log": {"status": "START", "msg": "opened"}}, *(point("loss", step, 1) for step in (1, 3, 9))]
    events += [{"step": 3, "session_log": {"status": "START"}}, point("loss", 3, 1), point("loss", 4, 2)]
    write_events("events.out.tfevents.0000000001.1.oscilloscope", events)
    with TensorBoardReporter("tb") as board:
        assert board.last_step == 4
        board.rewind(3)
        board.report(5, "loss", 3)
    assert scalars() == {"loss": [(1, 1), (3, 1), (5, 3)]}


@pytest.mark.parametrize(
    "also",
    [
        lambda board, step: board.report_params({"rate": 1 / step}),
        lambda board, step: board.report_params({f"rate_{step}": 0.1}),
        lambda board, step: board.report_event(0, "status", {"at": step}),
        lambda board, step: board.report(0, "best", step),
        lambda board, step: board.report(step // 2, "behind", step),
        lambda board, step: board.rewind(step - 1),
    ],
)
def test_ten_times_the_steps_write_ten_times_the_bytes(also):
    def size(steps):
        with TensorBoardReporter(f"tb{steps}") as board:
            for step in range(1, steps + 1):
                board.report(step, "loss", 1.0)
                also(board, step)
                board.flush()
        return sum(path.stat().st_size for path in board.logdir.iterdir())

    assert size(200) < 11.5 * size(20)


def test_params_are_shown_on_their_steps_and_all_together_at_the_end():
    with TensorBoardReporter("tb") as board:
        for step in range(4):
            board.report(step, "loss", 1.0)
            board.report_params({f"p{step}": step})
        board.rewind(2)
    texts = [(step, json.loads(text.strip("`"))) for step, text in text_of("params")]
    assert texts == [(0, {"p0": 0}), (1, {"p1": 1}), (2, {"p0": 0, "p1": 1, "p2": 2, "p3": 3})]


@pytest.mark.parametrize("damage", ["a huge length", "no event"])
def test_a_record_with_good_checksums_and_bad_content_ends_its_file(damage):
    from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

    with TensorBoardReporter("tb") as board:
        board.report(1, "loss", 1.0)
    [path] = Path("tb").iterdir()
    with open(path, "ab") as file:
        if damage == "no event":
            RecordWriter(file).write(b"\xff\xff")
        else:
            file.write((length := struct.pack("<Q", 2**50)) + struct.pack("<I", masked_crc32c(length)))
    Path("tb/events.out.tfevents.copy.oscilloscope").touch()
    with TensorBoardReporter("tb") as board:
        assert board.last_step == 1
        board.report(2, "loss", 2.0)
        board.flush()
        assert board.dropped == 0


def test_a_torn_file_resumes_from_its_last_whole_record(tmp_path):
    with TensorBoardReporter("tb") as board:
        for step in (1, 2, 3):
            board.report(step, "loss", 1.0)
    [file] = (tmp_path / "tb").iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    with TensorBoardReporter("tb") as board:
        assert board.last_step == 2
        board.report(3, "loss", 2.0)
    assert by_accumulator() == {"loss": [(1, 1.0), (2, 1.0), (3, 2.0)]}


def test_history_is_not_replaced_by_accident(tmp_path):
    with TensorBoardReporter("tb") as board:
        board.report(50, "loss", 1.0)
    with TensorBoardReporter("tb") as board, pytest.raises(osc.ReportRefused, match="resume_from=1"):
        board.report(1, "loss", 2.0)
    with reporters.start_run("run", mlflow=False), pytest.raises(FileExistsError, match="up to 50"):
        TensorBoardReporter("tb")
    with pytest.raises(NotADirectoryError):
        TensorBoardReporter(tmp_path / "run" / "log.jsonl")
    assert by_accumulator() == {"loss": [(50, 1.0)]}


def test_only_the_chief_writes_but_all_continue_from_one_step(monkeypatch, tmp_path):
    with TensorBoardReporter("old") as board:
        board.report(50, "loss", 1.0)
    config = {"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with TensorBoardReporter("tb") as board:
        board.report(1, "loss", 1.0)
        board.report_params({"a": 1})
        board.rewind(0)
    with TensorBoardReporter("old") as board:
        assert board.last_step == 50
    assert [path.name for path in tmp_path.iterdir()] == ["old"] and len(list(tmp_path.glob("old/*"))) == 1


def test_it_needs_neither_tensorflow_nor_a_close():
    script = (
        "import sys, reporters; board = reporters.TensorBoardReporter('tb'); board.report(1, 'note', 'text');"
        "board.flush(); assert 'tensorflow' not in sys.modules; board.report(2, 'loss', 0.25)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert by_accumulator() == {"loss": [(2, 0.25)]}


def test_a_run_that_goes_on_from_its_last_step_keeps_a_later_event():
    with reporters.start_run("run", mlflow=False) as run, run.plus(TensorBoardReporter("tb")) as both:
        both.report(10, "loss", 1.0)
        both.report_event(14, "preempted")
    with reporters.start_run("run", resume_from="last", mlflow=False), TensorBoardReporter("tb"):
        pass
    assert [event.step for event in as_tensors().Tensors("events/preempted")] == [14]


@pytest.mark.oldest
def test_images_audio_and_tables_by_step_without_what_is_superseded():
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    pictures = [osc.Image(np.full((2, 4, 5, 3), level, np.uint8), ["*a*", "b"]) for level in range(4)]
    sound, table = osc.Audio(np.zeros((7, 2)), 8000), osc.Table({"<i>": ["<b>|x", "", None], "n": [-1.5, np.nan, 2]})
    with TensorBoardReporter("tb") as board:
        for step in (1, 2, 3):
            board.report_all(step, {"picture": pictures[step], "sound": sound, "table": table})
    with TensorBoardReporter("tb", resume_from=1) as board:
        board.report_all(2, {"picture": pictures[0], "long": osc.Table({"n": range(5003)})})
    events = accumulated()
    assert [(x.step, x.width, x.height, x.encoded_image_string) for x in events.Images("picture")] == [
        (1, 12, 4, pictures[1].to_bytes()),
        (2, 12, 4, pictures[0].to_bytes()),
    ]
    [heard] = events.Audio("sound")
    assert (heard.step, heard.sample_rate, heard.encoded_audio_string) == (1, 8000, sound.to_bytes())

    def cells(tag):
        page = text_array_to_html(make_ndarray(events.Tensors(tag)[-1].tensor_proto), True)
        return [html.unescape(re.sub("<.*?>", "", x)).strip() for x in re.findall("<td>(.*?)</td>", page, re.S)]

    assert cells("table") == ["<i>", "n", "<b>|x", "-1.5", "", "nan", "", "2"]
    assert cells("picture (caption)") == ["*a*", "b"]
    assert make_ndarray(events.Tensors("long")[0].tensor_proto)[-2:, 0].tolist() == [b"4999", b"And 3 more rows."]
