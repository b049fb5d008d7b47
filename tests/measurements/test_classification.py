"""The tables and curves of a classifier, against scikit-learn."""

import importlib

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import calibration, metrics

import oscilloscope as osc
from measurements import calibration_curve, confusion_matrix, precision_recall_curve, roc_curve, worst_examples

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(4, size=200)
LOGITS = RANDOM.normal(size=(200, 4)) + 1.5 * np.eye(4)[LABELS]
PROBABILITIES = softmax(LOGITS, 1)
YES = LABELS == 0
# Rounded, so that there are ties, and values on the edges of bins.
CHANCE = PROBABILITIES[:, 0].round(1)
ALL = [confusion_matrix, roc_curve, precision_recall_curve, calibration_curve, worst_examples]


def measured(factory, *columns, function=lambda params, batch: batch[:2], **options):
    """The value for a data set in uneven batches, one of them empty."""
    batches = [tuple(x[part] for x in columns) for part in (slice(7), slice(0), slice(7, 90), slice(90, None))]
    scope = osc.MetricCallback()
    scope.add_measurement("name", osc.every(1), factory(function, batches, **options))
    return osc.Values.of(scope.measure(1, {"params": None}))["name"]


def matrix(table):
    return np.array(list(table.columns.values())[1:]).T


@pytest.mark.parametrize(
    ("scores", "labels", "options"),
    [
        (LOGITS, LABELS, {}),
        (PROBABILITIES, np.eye(4)[LABELS], {}),
        (LOGITS, LABELS[:, None].astype(float), {}),
        (LOGITS.argmax(1), LABELS, {}),
        (LOGITS.reshape(100, 2, 4), LABELS.reshape(100, 2), {"classes": list("abcd")}),
    ],
)
def test_a_confusion_matrix(scores, labels, options):
    table = measured(confusion_matrix, scores, labels, **options)
    np.testing.assert_array_equal(matrix(table), metrics.confusion_matrix(LABELS, LOGITS.argmax(1)))
    names = options.get("classes", list("0123"))
    assert (list(table.columns)[1:], table.columns["true \\ predicted"], table.chart) == (names, names, "heatmap")


def test_a_binary_confusion_matrix():
    np.testing.assert_array_equal(
        matrix(measured(confusion_matrix, CHANCE[:, None], YES)), metrics.confusion_matrix(YES, CHANCE > 0.5)
    )
    found = measured(confusion_matrix, LOGITS[:, 0], YES, from_logits=True)
    np.testing.assert_array_equal(matrix(found), metrics.confusion_matrix(YES, expit(LOGITS[:, 0]) > 0.5))


@pytest.mark.parametrize("scores", [CHANCE, np.stack([1 - CHANCE, CHANCE], 1)])
def test_binary_curves_and_their_areas(scores):
    roc, recall = measured(roc_curve, scores, YES), measured(precision_recall_curve, scores, YES)
    assert roc["auc"] == pytest.approx(metrics.roc_auc_score(YES, CHANCE))
    assert recall["average_precision"] == pytest.approx(metrics.average_precision_score(YES, CHANCE))
    expected = metrics.roc_curve(YES, CHANCE, drop_intermediate=False)
    np.testing.assert_allclose(list(roc["curve"].columns.values()), expected)
    precision, recalls, thresholds = metrics.precision_recall_curve(YES, CHANCE)
    expected = np.array([recalls, precision, [*thresholds, np.inf]])[:, ::-1]
    np.testing.assert_allclose(list(recall["curve"].columns.values()), expected)


@pytest.mark.parametrize(("scores", "from_logits"), [(PROBABILITIES, False), (LOGITS + LOGITS[:, :1] * 9, True)])
def test_each_class_against_the_rest(scores, from_logits):
    roc = measured(roc_curve, scores, LABELS, from_logits=from_logits, classes=list("abcd"))
    assert roc["auc"] == pytest.approx(metrics.roc_auc_score(LABELS, PROBABILITIES, multi_class="ovr"))
    assert roc["class"]["c"]["auc"] == pytest.approx(metrics.roc_auc_score(LABELS == 2, PROBABILITIES[:, 2]))
    found = measured(precision_recall_curve, scores, LABELS, from_logits=from_logits)["average_precision"]
    assert found == pytest.approx(metrics.average_precision_score(np.eye(4)[LABELS], PROBABILITIES))


def test_a_sure_model_is_still_ranked():
    margins = 1000 + LOGITS[:, 0]
    found = measured(roc_curve, np.stack([0 * margins, margins], 1), YES, from_logits=True)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(YES, margins))
    worst = measured(worst_examples, margins, YES, from_logits=True, count=1)["table"]
    assert worst.columns["loss"] == pytest.approx([margins[~YES].max()])


def test_a_long_curve_is_thinned_and_its_area_is_not():
    labels = RANDOM.integers(2, size=20_000)
    scores = RANDOM.normal(size=20_000) + labels
    found = measured(roc_curve, scores, labels)
    x, y, _ = found["curve"].columns.values()
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores), rel=1e-12)
    assert (x[0], y[0], x[-1], y[-1]) == (0, 0, 1, 1) and len(x) <= 500
    assert metrics.auc(x, y) == pytest.approx(found["auc"], abs=1e-3)


@pytest.mark.parametrize(
    ("scores", "labels", "sure", "right"),
    [(CHANCE, YES, CHANCE, YES), (PROBABILITIES, LABELS, PROBABILITIES.max(1), LOGITS.argmax(1) == LABELS)],
)
def test_a_calibration_curve(scores, labels, sure, right):
    found = measured(calibration_curve, scores, labels, bins=5)
    observed, predicted = calibration.calibration_curve(right, sure, n_bins=5)
    x, y, counts = found["curve"].columns.values()
    np.testing.assert_allclose([x, y], [predicted, observed])
    assert (sum(counts), np.dot(counts, y)) == pytest.approx((200, right.sum()))
    assert found["error"] == pytest.approx(np.average(np.abs(observed - predicted), weights=counts))


def test_the_worst_examples_with_their_pictures():
    pictures = np.arange(200, dtype=np.uint8)[:, None, None] * np.ones((2, 3), np.uint8)
    options = {"count": 5, "from_logits": True, "classes": list("abcd"), "show": lambda batch: batch[2]}
    found = measured(worst_examples, LOGITS, LABELS, pictures, **options)
    losses = np.array([metrics.log_loss([y], [p], labels=range(4)) for y, p in zip(LABELS, PROBABILITIES, strict=True)])
    worst, columns = np.argsort(-losses)[:5], found["table"].columns
    assert columns["example"] == worst.tolist() == found["images"].pixels[:, 0, 0, 0].tolist()
    np.testing.assert_allclose([columns["loss"], columns["probability"]], [losses[worst], PROBABILITIES.max(1)[worst]])
    assert found["images"].caption == [f"{'abcd'[LABELS[i]]} as {'abcd'[LOGITS[i].argmax()]}" for i in worst]


def test_the_worst_of_any_loss_with_their_texts():
    losses, texts = np.zeros(200), [f"text {index}" for index in range(200)]
    losses[[150, 3, 100]] = np.nan, 2, np.inf
    found = measured(worst_examples, losses, texts, function=lambda _, x: x[0], count=4, show=lambda x: x[1])
    assert list(found) == ["table"] and found["table"].columns["example"] == [150, 100, 3, 0]
    assert found["table"].columns["input"] == ["text 150", "text 100", "text 3", "text 0"]


def test_a_diverged_model_gives_nan_and_no_error():
    scores = np.where(np.arange(200)[:, None] == 99, np.nan, PROBABILITIES)
    table = measured(confusion_matrix, scores, LABELS)
    assert table.columns["(NaN)"] == np.eye(4)[LABELS[99]].tolist() and matrix(table).sum() == 200
    for factory, key in (
        (roc_curve, "auc"),
        (precision_recall_curve, "average_precision"),
        (calibration_curve, "error"),
    ):
        assert np.isnan(measured(factory, scores, LABELS)[key])
    worst = measured(worst_examples, scores, LABELS)["table"].columns
    assert (worst["example"][0], worst["predicted"][0]) == (99, None)
    assert np.isnan(measured(roc_curve, CHANCE, np.ones(200, int))["auc"])


def test_masked_labels_are_left_out():
    kept = np.arange(200) % 3 > 0
    labels = np.ma.masked_less(np.where(kept, LABELS, -100), 0)
    expected = metrics.confusion_matrix(LABELS[kept], LOGITS.argmax(1)[kept])
    np.testing.assert_array_equal(matrix(measured(confusion_matrix, LOGITS, labels)), expected)
    worst = measured(worst_examples, PROBABILITIES, labels, count=1)["table"].columns["example"]
    assert worst == [np.where(kept, PROBABILITIES[np.arange(200), LABELS], 1).argmin()]


@pytest.mark.parametrize(
    ("factory", "scores", "labels", "options", "message"),
    [
        *((factory, LOGITS, LABELS, {}, "from_logits=True") for factory in ALL[1:]),
        *((factory, PROBABILITIES, LABELS + 1, {}, "A label is 4") for factory in ALL),
        *((factory, LOGITS[:0], LABELS[:0], {"from_logits": True}, "no examples") for factory in ALL),
        (confusion_matrix, LOGITS[:, 0], YES, {}, "from_logits=True"),
        (confusion_matrix, LOGITS, LABELS - 100, {}, "mask their labels"),
        (confusion_matrix, LOGITS, LOGITS > 0, {}, "must be one-hot"),
        (confusion_matrix, LOGITS, LABELS[:150], {}, "a label for each example"),
        (confusion_matrix, LOGITS, LABELS, {"classes": list("abc")}, "3 names, and the data has 4"),
        (confusion_matrix, LABELS * 1000, LABELS, {}, "3,001 classes"),
        (worst_examples, PROBABILITIES.reshape(100, 2, 4), LABELS.reshape(100, 2), {}, "several labels"),
        (worst_examples, PROBABILITIES, LABELS, {"show": lambda batch: batch[0]}, "`show` gave the shape"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(factory, scores, labels, options, message):
    with pytest.raises(ValueError, match=message):
        measured(factory, scores, labels, **options)


@pytest.mark.slow
@pytest.mark.parametrize("convert", ["jax.numpy.asarray", "tensorflow.constant"])
def test_every_framework_gives_the_same(convert):
    module, _, name = convert.rpartition(".")
    convert, logits = getattr(importlib.import_module(module), name), LOGITS.astype(np.float32)
    for factory in ALL:
        found = measured(factory, convert(logits), convert(LABELS), from_logits=True)
        assert found == measured(factory, logits, LABELS, from_logits=True)
