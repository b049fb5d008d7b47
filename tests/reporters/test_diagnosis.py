"""The rules of the diagnosis, on runs that are written by formula."""

import json
import math

import numpy as np
import pytest

import reporters
from reporters._diagnosis.rules import RULES

STEPS = np.arange(5, 1001, 5)
CHANCE = math.log(4)
NOISE = np.random.default_rng(0).normal(0, 0.02, len(STEPS))


def logged(directory, series, events=(), **options):
    by_step = {}
    for name, points in series.items():
        for step, value in points.items():
            by_step.setdefault(step, {})[name] = value
    with reporters.start_run(directory, mlflow=False, **options) as run:
        for step in sorted(by_step):
            run.report_all(step, by_step[step])
        for step, name in events:
            run.report_event(step, name, {})
    return reporters.read_run(directory)


def curve(values):
    return dict(zip(STEPS.tolist(), np.broadcast_to(values, STEPS.shape).tolist(), strict=True))


def falling(start, end, time=80):
    return curve((end + (start - end) * np.exp(-(STEPS - 5) / time)) * (1 + NOISE))


def dense(index, activation="relu", units=16):
    return {"path": f"d{index}", "kind": "Dense", "activation": activation, "units": units}


def scale(low, high, mean, std, **more):
    facts = {"dtype": "float32", "shape": [1], "rows": 1024, "min": low, "max": high, "mean": mean, "std": std}
    size = math.hypot(mean, std)
    return [facts | {"is_whole": False, "variance": std**2, "largest_feature": size, "nonfinite": 0} | more]


def labels(low=0, count=4, **more):
    own = {"is_whole": True, "classes": count, "entropy": math.log(count), "repeats_by_chance": 1 / count}
    return scale(low, low + count - 1, low + (count - 1) / 2, 1.1, **own | {"repeats": 1 / count} | more)


def model(*layers):
    return {"layers": list(layers), "output": layers[-1]}


def kernels(std, mean=0.0, **more):
    return {"weights": {f"d{i}/kernel": {"shape": [16, 16], "mean": mean, "std": std, **more} for i in range(3)}}


def loss(name, **more):
    return {"loss": {"name": name, "is_custom": False, **more}}


CLASSIFIER = {
    "first_step": 1,
    "inputs": scale(-3, 3, 0, 1, shape=[16]),
    "targets": labels(),
    "examples": 4000,
    "linear_fit": 0.6,
    "optimizer": {"name": "Adam", "beta_1": 0.9, "epsilon": 1e-7},
    **loss("sparse_categorical_crossentropy", from_logits=False),
    **model(dense(0), dense(1), dense(2, "softmax", 4)),
    **kernels(0.25),
}
REGRESSOR = {"targets": scale(-3, 3, 0, 1), **loss("mse"), **model(dense(0), dense(1), dense(2, "linear", 1))}
HEALTHY = {
    "loss": falling(1.5, 0.2),
    "val_loss": falling(1.5, 0.25),
    "learning_rate": curve(1e-3),
    "update_ratio": curve(3e-3),
    "grad_norm": curve(1.0),
    "param_norm": curve(7.0),
    **{f"layer_grad_norm/d{i}/kernel": curve(0.5) for i in range(3)},
    **{f"layer_activation_rms/d{i}": curve(0.5) for i in range(3)},
    **{f"layer_dead_units/d{i}": curve(0.1) for i in range(3)},
}
LATE = range(800, 1001, 5)
STUCK = {"loss": falling(1.5, CHANCE), "val_loss": falling(1.5, CHANCE)}
AT_MEAN = {"loss": falling(1.2, 1), "val_loss": falling(1.2, 1)}
BROKEN = {"loss": curve(np.where(STEPS < 300, 1.5 - STEPS / 400, math.nan))}


def diagnosed(setup=None, series=None, fit=None, directory="run"):
    text = json.dumps({key: x for key, x in (CLASSIFIER | (setup or {})).items() if x is not None})
    params = {"fit": {"batch_size": 32, "shuffle": True} | (fit or {})}
    diagnosis = logged(directory, HEALTHY | {"training_setup": {1: text}} | (series or {}), params=params).diagnose()
    assert diagnosis.failed == {}
    return diagnosis


# For each rule, the first cause and a word of the symptom, and what is changed in a healthy run.
FAULTS = {
    "missing_values": ("data", "not finite", {"inputs": scale(-3, 3, 0, 1, nonfinite=2)}, BROKEN),
    "labels_out_of_range": ("data", "labels", {"targets": labels(low=1)}, {}),
    "unsuitable_loss": ("loss", "suit the targets", loss("mse"), {}),
    "wrong_sign": ("loss", "sign", loss("log_softmax", from_logits=True), {"loss": curve(-CHANCE - STEPS / 5)}),
    "score_as_loss": ("loss", "an accuracy", {}, {"loss": curve(0.95 - 0.7 * np.exp((5 - STEPS) / 80))}),
    "unsuitable_activation": ("activation", "suit the loss", model(dense(0), dense(1, "relu", 4)), {}),
    "unreachable_targets": ("activation", "reach", REGRESSOR | model(dense(0), dense(1, "tanh", 1)), {}),
    "squashed_twice": (
        "activation",
        "floor",
        loss("SparseCategoricalCrossentropy", from_logits=True),
        {"loss": falling(1.4, 0.8)},
    ),
    "sorted_examples": ("data", "sorted", {"targets": labels(repeats=0.99), "examples": None, "batch_size": 32}, {}),
    "unscaled_inputs": ("data_scale", "inputs", {"inputs": scale(0, 255, 80, 90)}, {"loss": falling(60, 0.3)}),
    "unscaled_targets": (
        "data_scale",
        "targets",
        REGRESSOR | {"targets": scale(1e5, 9e5, 4e5, 1e5)},
        {"loss": falling(1.7e11, 1.6e11)},
    ),
    "bad_initialization": ("initialization", "initialized", kernels(0.01), STUCK),
    "strong_penalty": ("loss", "penalty", kernels(0.25, penalty=0.45), STUCK | {"param_norm": falling(7, 0.1)}),
    "optimizer_settings": ("optimizer", "optimizer", {"optimizer": {"name": "SGD", "momentum": 0.999}}, STUCK),
    "batch_size": ("batch_size", "too small", {"examples": None, "batch_size": 1}, STUCK),
    "rate_jumps": (
        "learning_rate",
        "jumps",
        {},
        {"learning_rate": curve(np.where(STEPS < 800, 1e-3, 1)), "loss": falling(1.5, 0.2) | dict.fromkeys(LATE, 9.0)},
    ),
    "rate_too_high": ("learning_rate", "too high", {}, STUCK | {"update_ratio": falling(0.9, 0.02)}),
    "bottleneck": ("architecture", "too little", model(dense(0), dense(1, units=1), dense(2, "softmax", 4)), STUCK),
    "no_nonlinearity": (
        "activation",
        "linear",
        model(dense(0, "linear"), dense(1, "softmax", 4)) | {"linear_fit": 0.0},
        STUCK,
    ),
    "dead_layers": ("learning_rate", "dead", {}, STUCK | {"layer_dead_units/d1": curve(1.0 * (STEPS >= 50))}),
    "saturated_layers": ("initialization", "saturated", {}, STUCK | {"layer_saturation/d0": curve(0.9)}),
    "vanishing_gradients": (
        "activation",
        "vanish",
        model(dense(0, "sigmoid"), dense(1, "sigmoid"), dense(2, "softmax", 4)),
        STUCK | {"layer_grad_norm/d0/kernel": curve(1e-4), "update_ratio": curve(1e-4)},
    ),
    "rate_too_low": ("learning_rate", "too low", {}, STUCK | {"update_ratio": curve(1e-6)}),
    "bounded_output": (
        "activation",
        "seems unable",
        REGRESSOR | {"output": None, "targets": scale(-3, 3, 0, 1, floors={"relu": 0.5}), "neighbour_fit": 0.9},
        {"loss": falling(1.2, 0.52)},
    ),
    "not_finite": ("loss", "diverged", {}, BROKEN),
    "exploding_gradients": ("learning_rate", "explode", {}, STUCK | {"grad_norm": curve(1.01**STEPS)}),
    "rising_loss": (
        "learning_rate",
        "rises",
        {},
        {"loss": falling(1.5, 0.2) | dict.fromkeys(range(600, 1001, 5), 3.0)},
    ),
    "unrelated_targets": ("data", "relates", {"linear_fit": -0.01}, STUCK),
    "overfitting": ("overfitting", "overfits", {}, {"val_loss": curve(0.5 + np.abs(STEPS - 300) / 500)}),
    "stopped_early": ("too_few_steps", "still falling", {}, dict.fromkeys(("loss", "val_loss"), falling(1.5, 0, 700))),
    "no_progress": ("architecture", "predicting the mean", REGRESSOR, AT_MEAN),
}


def test_every_rule_has_a_reason_and_a_fault_to_find():
    assert [rule.__name__ for rule in RULES if rule.__doc__] == list(FAULTS)


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_is_found_first(rule):
    cause, word, setup, series = FAULTS[rule]
    first = diagnosed(setup, series)[0]
    assert word in first["symptom"] and first["causes"][0] == cause
    assert list(json.loads(json.dumps(first))) == ["symptom", "step", "evidence", "causes", "advice"]


@pytest.mark.parametrize(("least", "width", "count"), [(-2.0, 1, 0), (0.1, 1, 1), (-2.0, 16, 1)])
def test_an_output_that_was_seen_below_zero_is_not_blamed_on_a_relu(least, width, count):
    _, _, setup, series = FAULTS["bounded_output"]
    seen = {"last_activation/min": curve(least), "last_activation/max": curve(2.0)}
    diagnosis = diagnosed(setup | {"last_activation": {"path": "net", "shape": [width]}}, series | seen)
    assert sum("seems unable" in x["symptom"] for x in diagnosis) == count


def test_a_loss_that_creeps_down_at_a_low_rate_is_not_said_to_settle():
    creeping = dict.fromkeys(("loss", "val_loss"), curve((1.55 - STEPS / 10_000) * (1 + 3 * NOISE)))
    diagnosis = diagnosed(series=creeping | {"update_ratio": curve(3e-5)})
    assert [found["symptom"] for found in diagnosis] == ["The learning rate is too low"]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("gradient", "advice"), [(1.0, "Multiply the learning rate"), (0.0, "Every gradient is zero")])
def test_weights_that_stand_still_are_put_down_to_the_rate_only_if_there_is_a_gradient(gradient, advice, sign):
    flat = dict.fromkeys(("loss", "val_loss"), curve(CHANCE * (1 + sign * NOISE)))
    norms = {name: curve(gradient) for name in HEALTHY if "grad_norm" in name}
    [found] = diagnosed(series=flat | norms | {"update_ratio": curve(0.0)})
    assert found["advice"].startswith(advice)


def test_a_healthy_run_is_checked_by_every_rule_and_has_no_finding():
    diagnosis = diagnosed()
    assert (diagnosis, diagnosis.unchecked, str(diagnosis)) == ([], {}, "No findings.")


@pytest.mark.parametrize(
    ("setup", "series"),
    [
        pytest.param({}, {"loss": falling(0.21, 0.2), "update_ratio": curve(1e-6)}, id="fine-tuning"),
        pytest.param({}, STUCK | {"learning_rate": curve(STEPS * 1e-9), "update_ratio": curve(1e-6)}, id="warm-up"),
        pytest.param({"inputs": scale(-3, 3, 0, 1, nonfinite=9)}, {}, id="masked NaN"),
        pytest.param(
            REGRESSOR | {"linear_fit": 0.3},
            {"loss": falling(1.2, 0.7), "val_loss": falling(1.2, 0.7), "update_ratio": falling(0.3, 0.01)},
            id="noisy data and a large first step",
        ),
        pytest.param({}, {"loss": falling(1.5, 0, 700)}, id="only the training loss still falls"),
        pytest.param(
            {
                "linear_fit": None,
                "weights": kernels(0.25)["weights"] | {"d1/kernel": kernels(0)["weights"]["d1/kernel"]},
            },
            {"loss": falling(1.5, 0.8), "val_loss": falling(1.5, 0.8)},
            id="a residual branch that starts at zero",
        ),
        pytest.param({}, {"loss": HEALTHY["loss"] | {50: math.inf}}, id="a step that loss scaling skips"),
        pytest.param(
            REGRESSOR | {"loss": {"name": "nll", "is_custom": True}},
            {"loss": falling(1, -2), "val_loss": falling(1, -1.9)},
            id="a negative loss",
        ),
        pytest.param(
            loss("SparseCategoricalCrossentropy", from_logits=False, reduction="sum"),
            {"loss": falling(48, 6)},
            id="a sum over the batch",
        ),
        pytest.param(
            {},
            STUCK | {"learning_rate/critic": curve(1e-3), "learning_rate/generator": curve(1e-3)},
            id="two optimizers",
        ),
    ],
)
def test_what_is_only_unusual_is_no_finding(setup, series):
    assert diagnosed(setup, series) == []


@pytest.mark.parametrize("kind", ["Embedding", "Rescaling"])
def test_token_ids_and_pixels_that_the_model_rescales_are_not_blamed(kind):
    layers = model({"path": "front", "kind": kind}, dense(0), dense(1, "softmax", 4))
    setup = layers | {"inputs": scale(0, 255, 80, 90, is_whole=True)}
    assert diagnosed(setup, STUCK | {"update_ratio": curve(1e-6)})[0]["causes"][0] == "learning_rate"


def test_a_brief_run_whose_loss_is_slowly_leaving_chance_has_not_settled():
    steps = np.arange(1, 81)
    slow = dict(zip(steps.tolist(), (1.02 * CHANCE - 0.0008 * steps).tolist(), strict=True))
    series = {"loss": slow, "learning_rate": dict.fromkeys(slow, 1e-3), "training_setup": {1: json.dumps(CLASSIFIER)}}
    assert [found["causes"][0] for found in logged("run", series).diagnose()] == ["too_few_steps"]


def test_a_symptom_takes_the_cause_of_the_fault_that_explains_it():
    series = {"loss": falling(60, CHANCE), "update_ratio": curve(0.5), "layer_dead_units/d1": curve(1.0)}
    diagnosis = diagnosed({"inputs": scale(0, 255, 80, 90)}, series)
    assert [found["causes"][0] for found in diagnosis] == ["data_scale"] * 4


@pytest.mark.parametrize(("blocks", "shrink", "vanishes"), [(1, 1, False), (6, 1, False), (6, 4, True)])
def test_the_small_gradients_that_any_transformer_has_are_not_vanishing(blocks, shrink, vanishes):
    sizes = {"attention/query": 0.005, "attention/key": 0.005, "attention/value": 0.03 / blocks, "up": 0.1, "down": 0.1}
    norms = {
        f"layer_grad_norm/block_{i}/{name}/kernel": curve(size / shrink ** (blocks - i))
        for i in range(blocks)
        for name, size in sizes.items()
    }
    history = {name: x for name, x in HEALTHY.items() if not name.startswith("layer_grad_norm")}
    series = (
        history
        | STUCK
        | norms
        | {"layer_grad_norm/head/kernel": curve(1.0), "training_setup": {1: json.dumps(CLASSIFIER)}}
    )
    symptoms = [found["symptom"] for found in logged("run", series).diagnose()]
    assert ("The gradients vanish" in symptoms) == vanishes


@pytest.mark.parametrize(("count", "symptom"), [(1, "The data has values"), (0, "Training diverged")])
def test_ruined_weights_are_found_behind_a_finite_loss(count, symptom):
    series = STUCK | {"param_norm": curve(np.where(STEPS < 50, 7, math.nan))}
    first = diagnosed({"inputs": scale(-3, 3, 0, 1, nonfinite=count)}, series)[0]
    assert first["symptom"].startswith(symptom) and first["step"] == 50


def test_a_loss_that_set_off_an_alarm_and_recovered_is_a_finding():
    [found] = logged("run", {"loss": falling(1.5, 0, 700)}, [(33, "alarm/loss/nonfinite")]).diagnose()
    assert (found["step"], found["causes"][0]) == (33, "data")


def test_a_sound_rate_is_not_blamed_for_an_infinite_input():
    series = BROKEN | {"update_ratio": curve(0.06)}
    diagnosis = diagnosed({"inputs": scale(-3, 3, 0, 1, nonfinite=1)}, series)
    assert [found["symptom"] for found in diagnosis] == ["The data has values that are not finite", "Training diverged"]


@pytest.mark.parametrize(("last_losses", "symptom"), [(0.6, "Training diverged"), (4, "The learning rate is too high")])
def test_brisk_steps_are_blamed_for_a_nan_only_if_the_loss_rose_first(last_losses, symptom):
    losses = np.select([STEPS < 20, STEPS < 290, STEPS < 300], [1.5, 0.6, last_losses], math.nan)
    assert diagnosed(series={"loss": curve(losses), "update_ratio": curve(0.05)})[0]["symptom"] == symptom


@pytest.mark.parametrize(("last_finite", "where"), [(59, "that step's batch"), (40, "the batches of steps 41 to 60")])
def test_a_nan_is_placed_only_as_closely_as_the_samples_allow(last_finite, where):
    [found] = logged("run", {"loss": {1: 2.0, last_finite: 1.0, 60: math.nan}}).diagnose()
    assert where in found["advice"]


def test_a_later_fit_with_another_loss_is_judged_alone():
    later = CLASSIFIER | REGRESSOR | {"first_step": 1001, "targets": scale(-20, 20, 0, 8)}
    series = {
        "training_setup": {1: json.dumps(CLASSIFIER), 1001: json.dumps(later)},
        "loss": HEALTHY["loss"] | {step + 1000: x for step, x in falling(70, 5).items()},
    }
    assert diagnosed(series=series) == []


def test_a_resumed_run_is_judged_whole():
    setups = {1: json.dumps(CLASSIFIER), 901: json.dumps(CLASSIFIER | {"first_step": 901})}
    [found] = diagnosed(series=FAULTS["overfitting"][3] | {"training_setup": setups})
    assert found["causes"] == ["overfitting"] and abs(found["step"] - 300) <= 10


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ({"loss": falling(3, 0.1)}, None),
        ({"loss": falling(-1, -50)}, None),
        ({"loss": {1: 2.0, 2: 2.1, 3: 2.0}}, None),
        ({"loss": {1: "text"}}, None),
        ({"d_loss": curve(1.38), "g_loss": curve(0.7 + STEPS / 1000)}, None),
        ({"loss/d": curve(1.38), "loss/g": BROKEN["loss"]}, ("Training diverged", 300, "data")),
        ({"loss": {1: 2.0, 2: 90.0, 3: 1e9, 4: math.inf}}, ("Training diverged", 4, "learning_rate")),
        ({"loss": {1: math.nan}}, ("Training diverged", 1, "data")),
        ({"loss": curve(1.02**STEPS)}, ("Training diverged", None, "learning_rate")),
        ({"train/loss": curve(5 + NOISE)}, ("The loss never moves", 1000, "learning_rate")),
        ({"loss": falling(2.6, math.log(10))}, ("The loss settles at chance", 1000, "learning_rate")),
        (
            {"loss": curve(2 - STEPS / 1000)},
            ("Training stopped while the loss was still falling", 1000, "too_few_steps"),
        ),
    ],
)
def test_a_run_that_has_only_losses(series, expected):
    diagnosis = logged("run", series).diagnose()
    assert diagnosis.failed == {} and "auto records" in diagnosis.unchecked["missing_values"]
    if expected is None:
        assert diagnosis == []
    else:
        [found] = diagnosis
        assert (found["symptom"], expected[1] and found["step"], found["causes"][0]) == expected


def test_a_live_run_has_not_stopped_early():
    with reporters.start_run("run", mlflow=False) as run:
        for step in range(1, 201):
            run.report(step, "loss", 2 - step / 200)
        run.flush()
        live = reporters.read_run("run").diagnose()
    assert (live, live.unchecked["stopped_early"]) == ([], "the run has not ended.")
    assert reporters.read_run("run").diagnose()[0]["causes"][0] == "too_few_steps"


def test_an_empty_run_is_not_called_healthy():
    diagnosis = logged("run", {}).diagnose()
    assert len(diagnosis.unchecked) == len(RULES) and str(diagnosis).startswith("No rule could check this run.")


def test_of_a_sound_run_not_even_the_layers_are_read(monkeypatch):
    log, read = logged("run", {"loss": falling(3, 0.1), "other": {1: 0.0}, "layer_grad_norm/a": {1: 1.0}}), []
    monkeypatch.setattr(log, "histories", lambda names, real=log.histories: read.extend(names) or real(names))
    log.diagnose()
    assert read == ["loss"]


def test_rules_of_the_users_own_come_first_and_one_that_fails_costs_only_itself():
    def low_accuracy(evidence):
        steps, values = evidence.series("accuracy")
        return {"symptom": "Low", "step": steps[-1], "evidence": str(values[-1]), "causes": ("data",), "advice": ""}

    def unrecorded(evidence):
        return evidence.layers("attention")

    def buggy(evidence):
        return {}["key"]

    def misspelled(evidence):
        return low_accuracy(evidence) | {"causes": ["learning_rat"]}

    log = logged("run", BROKEN | {"accuracy": {7: 0.25}})
    diagnosis = log.diagnose([buggy, misspelled, unrecorded, low_accuracy, lambda _: "bad", lambda _: None])
    assert diagnosis[0] == {"symptom": "Low", "step": 7, "evidence": "0.25", "causes": ["data"], "advice": ""}
    assert type(diagnosis[0]["step"]) is int and diagnosis[1:] == log.diagnose() != []
    assert list(diagnosis.failed) == ["buggy", "misspelled", "<lambda>"]
    assert "Did you mean 'learning_rate'" in diagnosis.failed["misspelled"] and "'attention'" in str(diagnosis)
    assert "The rule buggy failed: KeyError('key')" in str(diagnosis)
    with pytest.raises(TypeError, match="A rule is a function"):
        log.diagnose(["low_accuracy"])


def test_a_nan_after_good_progress_is_not_put_down_to_the_large_first_steps():
    sudden = {step: x if step < 600 else math.nan for step, x in falling(1.5, 0.2).items()}
    [found] = diagnosed({}, {"loss": sudden, "update_ratio": falling(0.3, 0.003, time=10)})
    assert (found["symptom"], found["step"], found["causes"][0]) == ("Training diverged", 600, "loss")
    with reporters.amend_run("run", mlflow=False) as run:
        run.report_event(598, "replay/loss", {"reproduced": True, "examples": [3], "story": ["Row 3 causes it."]})
    diagnosis = reporters.read_run("run").diagnose()
    assert diagnosis[0]["causes"][0] == "data"
    assert str(diagnosis).startswith("replay/loss (step 598)")


def _replayed(step, **details):
    with reporters.amend_run("run", mlflow=False) as run:
        run.report_event(step, "replay/loss", {"reproduced": True, "story": ["It happens again."]} | details)
    [found] = reporters.read_run("run").diagnose()
    return found


def test_a_run_with_a_replay_is_not_called_free_of_findings():
    diagnosed()
    with reporters.amend_run("run", mlflow=False) as run:
        run.report_event(500, "replay/loss", {"reproduced": True, "story": ["Row 3 causes it."]})
    assert str(reporters.read_run("run").diagnose()) == (
        "replay/loss (step 500)\n   Row 3 causes it.\n\nNo other findings."
    )


def test_a_nan_is_explained_by_its_own_replay_and_not_by_that_of_an_earlier_spike():
    diagnosed({}, {"loss": falling(1.5, 0.2) | dict.fromkeys(LATE, math.nan)})
    assert "replay" not in _replayed(500, examples=[3])["evidence"]
    found = _replayed(797, examples=[], operation="sqrt", source="model.py:12")
    assert found["evidence"].endswith("A replay of step 797 found no example at fault.")
    assert "data" not in found["causes"] and found["advice"] == "Guard sqrt at model.py:12."


def test_a_late_jump_of_the_rate_is_not_dated_to_the_first_step():
    ratios = curve(np.where(STEPS < 800, 1e-3, 1))
    diagnosis = diagnosed({}, FAULTS["rate_jumps"][3] | {"update_ratio": ratios})
    assert {found["step"] for found in diagnosis} == {800}


def test_a_jump_of_the_rate_that_did_no_harm_is_not_blamed_for_a_later_nan():
    series = {"learning_rate": curve(np.where(STEPS < 150, 1e-4, 1e-3))}
    [found] = diagnosed({}, series | {"loss": falling(1.5, 0.2) | dict.fromkeys(LATE, math.nan)})
    assert (found["step"], found["causes"][0]) == (800, "loss")


def test_a_model_that_had_learned_is_not_said_to_settle_at_chance():
    erratic = dict(zip(STEPS[150:].tolist(), [0.0, 0.0, 0.0, 0.0, 7.0] * 10, strict=True))
    [found] = diagnosed({}, {"loss": falling(1.5, 0.05) | erratic, "val_loss": {}})
    assert (found["symptom"], found["step"]) == ("The model lost what it had learned", 775)


def test_a_loss_by_hand_that_settles_at_the_mean_may_broadcast():
    setup = REGRESSOR | {"loss": None, "targets": scale(-3, 3, 0, 1, shape=[])}
    [found] = diagnosed(setup, AT_MEAN)
    assert found["causes"][0] == "loss" and "reshape" in found["advice"]


def test_a_held_out_loss_that_is_high_but_still_falls_is_given_as_it_ends():
    [found] = diagnosed({}, {"loss": falling(1.5, 0.02), "val_loss": curve(1.9 - STEPS / 1000)})
    assert found["evidence"].startswith("'val_loss' ends at 0.9, while")
    assert "Stop" not in found["advice"]


def test_gradients_that_collapse_after_the_first_step_do_not_explode():
    diagnosis = diagnosed(series=STUCK | {"grad_norm": curve(np.where(STEPS == 5, 40.0, 0.0))})
    assert diagnosis and not any("explode" in found["symptom"] for found in diagnosis)


@pytest.mark.parametrize(("held_out", "causes"), [([1.0, 1.1, 1.2], []), ([1.2, 1.1, 1.0], ["too_few_steps"])])
def test_early_stopping_after_a_few_epochs_is_not_too_early(held_out, causes):
    series = {"loss": curve(2 - STEPS / 1000), "val_loss": dict(zip((330, 660, 1000), held_out, strict=True))}
    assert [found["causes"][0] for found in logged("run", series).diagnose()] == causes


def test_overfitting_names_the_best_value_that_was_recorded():
    held_out = curve(np.where(STEPS == 5, 0.5, 1 + STEPS / 1000))
    [found] = diagnosed(series={"val_loss": held_out})
    assert found["step"] == 5 and "was lowest at step 5, with 0.5," in found["evidence"]


def test_the_evidence_tells_of_a_leap_between_start_and_end():
    [found, *_] = diagnosed(series=STUCK | {"loss": STUCK["loss"] | {20: 8e4}, "update_ratio": curve(0.9)})
    assert "by way of 8e+04 at step 20," in found["evidence"]


def test_a_bare_model_with_one_output_is_suspected_of_broadcasting():
    weights = {"w": {"shape": [16, 1], "mean": 0.0, "std": 0.25}}
    setup = {"loss": None, "layers": None, "output": None, "targets": scale(-3, 3, 0, 1, shape=[]), "weights": weights}
    [found] = diagnosed(setup, AT_MEAN)
    assert found["causes"][0] == "loss" and "reshape" in found["advice"]
