"""Rules about the model: its first weights, its shape, and what goes on in its layers."""

import collections
import math
import re

import numpy as np

from reporters._diagnosis.evidence import Evidence, NotRecorded, Series
from reporters._diagnosis.finding import Finding, finding, may_follow
from reporters._diagnosis.progress import finite, progress_of, since
from reporters._diagnosis.task import Facts, noted

_NO_KERNEL = re.compile(r"embed|lora|pos|bias|norm|scale|gamma|beta|(^|/)b\d*$", re.IGNORECASE)
# Their gradients pass through a softmax, and are small in any sound transformer.
_QUERY_OR_KEY = re.compile(r"(^|[/._])(query|key|w?[qk])(_proj|_lin|_dense)?($|[/.])", re.IGNORECASE)
_LINEAR = re.compile(r"Dense|Conv\dD|Flatten|Reshape|Dropout|Activation|BatchNormalization|Normalization|Rescaling")


def _first_kernels(evidence: Evidence) -> dict[str, Facts]:
    evidence.setup("weights")
    weights = progress_of(evidence).setup.get("weights", {})
    return {path: x for path, x in weights.items() if len(x["shape"]) > 1 and not _NO_KERNEL.search(path)}


def _gains(kernel: Facts) -> list[float]:
    """Returns by how much a kernel scales a signal, the lesser and the greater of forward and backward."""
    size, shape = math.hypot(kernel["mean"], kernel["std"]), kernel["shape"]
    return sorted(size * math.sqrt(math.prod(shape) / fan) for fan in (shape[-1], max(shape[0], shape[-2])))


def _by_layer(evidence: Evidence, prefix: str) -> dict[str, Series]:
    step = progress_of(evidence).first_step
    found = {path: finite(since(series, step)) for path, series in evidence.layers(prefix).items()}
    return {path: series for path, series in found.items() if len(series.steps)}


def _hidden(evidence: Evidence) -> list[Facts]:
    return [layer for layer in evidence.setup("layers") if layer != noted(evidence, "output")]


def bad_initialization(evidence: Evidence) -> Finding | None:
    """Units that start alike stay alike, and weights far from 1/√fan-in scale the signal up or down at each layer."""
    kernels, progress = _first_kernels(evidence), progress_of(evidence)
    alike = [path for path, x in kernels.items() if x["std"] <= 1e-3 * abs(x["mean"]) and math.prod(x["shape"]) > 1]
    large = [path for path, x in kernels.items() if _gains(x)[0] > 2.5 or (_gains(x)[1] > 12 and x["std"] > 1.5)]
    small = [path for path, x in kernels.items() if _gains(x)[1] < 0.2]
    starts_high = progress.guess is not None and progress.first > 5 * progress.guess.loss
    if len(kernels) < 2:  # One layer has no symmetry to break, and nothing to compound.
        return None
    # A last layer or a residual branch often starts at zero, on purpose.
    hidden = [path for path in alike if path != list(kernels)[-1]]
    are_many = 2 * len(hidden) >= len(kernels) - 1
    may_be_meant = not any(kernels[path]["mean"] for path in hidden) and len(hidden) < len(kernels) - 1
    if len(alike) == len(kernels) or (
        are_many and (progress.is_poor if may_be_meant else progress.falls_short_of(0.5))
    ):
        paths, what = alike, f"has all its entries at {kernels[alike[0]]['mean']:.3g}"
    elif large and (starts_high or progress.falls_short_of(0.8)):
        paths, what = large, f"scales its input up {_gains(kernels[large[0]])[1]:.3g} times"
    elif 2 * len(small) > len(kernels) and progress.is_poor:
        paths, what = small, f"scales its input by at most {_gains(kernels[small[0]])[1]:.2g}"
    else:
        return None
    return finding(
        "The weights are badly initialized",
        progress.first_step,
        f"Before training, {paths[0]!r} {what}, and {len(paths)} of {len(kernels)} kernels are like that. "
        f"{progress.outcome()}",
        ["initialization"],
        "Use the default initializer, or He's for ReLU layers and Glorot's for others.",
    )


def no_nonlinearity(evidence: Evidence) -> Finding | None:
    """Without activations between them, any number of layers is one linear map."""
    progress, layers = progress_of(evidence), noted(evidence, "layers")
    if layers is None:
        depth = len(evidence.setup("weights"))
        # Unseen, it shows only where the data has more to give than a line.
        if depth > 1 and noted(evidence, "neighbour_fit", 0) < noted(evidence, "linear_fit", 0) + 0.25:
            raise NotRecorded("auto could not tell the layers of this loop.")
    else:
        evidence.setup("output")
        depth = sum("units" in layer for layer in layers)
        if not all(_LINEAR.fullmatch(x["kind"]) for x in layers):
            return None
        if any(layer.get("activation", "linear") != "linear" for layer in _hidden(evidence)):
            return None
    progress.require_trend()
    if (fit := noted(evidence, "linear_fit")) is None or (skill := progress.skill) is None or progress.broke_at:
        return None
    # A linear model that explains much may be just what was wanted, and one that is below the fit has other trouble.
    if skill >= (0.9 if depth > 1 else 0.25) or abs(skill - fit) > 0.2 or progress.is_falling_fast:
        return None
    facts = f"{progress.outcome()} That is about what a linear fit reaches."
    if depth > 1 and layers is None:
        ratios = progress.optional("update_ratio")
        is_sound = ratios is not None and 1e-3 < np.median(ratios.values) < 0.05 and not evidence.findings
        if not is_sound or abs(skill - fit) > 0.05 + 2 * progress.end.error / progress.end.mean or progress.steps < 200:
            return None
        why = f"{facts} Nearest neighbours explain {noted(evidence, 'neighbour_fit'):.0%} of the targets' variance."
        advice = "Check that each hidden layer has an activation, and more than a few units."
        return finding("The model acts as if linear", progress.last_step, why, ["activation", "architecture"], advice)
    if depth > 1:
        why, advice = f"None of its hidden layers has an activation. {facts}", "Give them one, such as ReLU."
        return finding("The model is linear", progress.first_step, why, ["activation", "architecture"], advice)
    why, advice = f"It has no hidden layer. {facts}", "Add a hidden layer with an activation, or better features."
    return finding("The model is linear", progress.first_step, why, ["architecture", "data"], advice)


def bottleneck(evidence: Evidence) -> Finding | None:
    """All that a model knows of an input has to get through its narrowest layer, its dropout and any hidden softmax."""
    progress, hidden = progress_of(evidence), noted(evidence, "layers") and _hidden(evidence)
    if hidden is None:  # The shapes of the weights still show a narrow layer.
        kernels = {path: x["shape"] for path, x in _first_kernels(evidence).items() if not path.endswith("weight")}
        fed = collections.Counter(shape[-2] for shape in kernels.values())
        fed.subtract((x["shape"] or [1])[-1] for x in noted(evidence, "inputs", []))
        hidden = [{"path": path, "units": shape[-1]} for path, shape in kernels.items() if fed[shape[-1]] > 0]
    is_chain = all(_LINEAR.fullmatch(layer.get("kind", "Dense")) for layer in hidden)
    if noted(evidence, "layers") and not noted(evidence, "output"):  # Any of its layers may be a head.
        hidden = [layer for layer in hidden if "dropout" in layer]
    # An autoencoder's narrow layer is its purpose.
    shapes = [[x["shape"] for x in noted(evidence, role, [])] for role in ("inputs", "targets")]
    may_narrow = not is_chain or (shapes[0] == shapes[1] and shapes[0] != [[1]]) or not shapes[1]
    for layer in hidden:
        if layer.get("dropout", 0) >= 0.7 and progress.falls_short_of(0.8):
            what, causes = f"drops {layer['dropout']:.0%} of its inputs", ["architecture"]
            advice = "The rate is the share to drop, not to keep. Try 0.1 to 0.5."
        elif layer.get("units", 3) <= 2 and not may_narrow and progress.falls_short_of(0.7):
            what, causes, advice = f"is only {layer['units']} wide", ["architecture"], "Widen it."
        elif layer.get("activation") == "softmax" and is_chain and progress.falls_short_of(0.8):
            what, causes = "has a softmax, so its units share a total of 1", ["activation"]
            advice = "Use ReLU in hidden layers."
        else:
            continue
        why = f"{layer['path']!r} {what}. {progress.outcome()}"
        return finding("A hidden layer lets too little through", progress.first_step, why, causes, advice)
    return None


@may_follow
def dead_layers(evidence: Evidence) -> Finding | None:
    """A ReLU that is never positive passes no gradient, so it does not recover."""
    evidence._family("layer_dead_units", "layer_grad_norm")
    progress = progress_of(evidence)
    if progress.broke_at or not progress.falls_short_of(0.5):  # First, so that a sound run's layers are not read.
        return None
    try:
        shares = _by_layer(evidence, "layer_dead_units")
        dead = {path: Series(x.steps, (x.values >= 0.9).astype(float)) for path, x in shares.items()}
    except NotRecorded:  # Without activations, it shows as a gradient of exactly zero.
        shares, norms = {}, _by_layer(evidence, "layer_grad_norm")
        dead = {path: Series(x.steps, (x.values == 0).astype(float)) for path, x in norms.items() if x.values.any()}
    dead = {path: x for path, x in dead.items() if x.values[-2:].all()}
    if not dead:
        return None
    onsets = {path: x.steps[len(x.steps) - np.argmin(np.append(x.values[::-1], 0))] for path, x in dead.items()}
    path = min(onsets, key=onsets.__getitem__)
    is_stillborn = dead[path].values.all()
    what = f"{shares[path].values[-1]:.0%} of the units of {path!r} are" if shares else f"The gradient of {path!r} is"
    return finding(
        "A layer is dead",
        onsets[path],
        f"{what} zero for the whole batch, from step {onsets[path]:,} on. {progress.outcome()}",
        ["initialization", "activation"] if is_stillborn else ["learning_rate", "activation", "initialization"],
        "Start the biases at zero, and use He's initializer."
        if is_stillborn
        else "Lower the learning rate or warm it up. A leaky ReLU or GELU can recover.",
    )


@may_follow
def saturated_layers(evidence: Evidence) -> Finding | None:
    """At its limits a tanh or a sigmoid is flat, and passes almost no gradient."""
    evidence._family("layer_activation_rms")
    if not (progress := progress_of(evidence)).falls_short_of(0.7):
        return None
    sizes = _by_layer(evidence, "layer_activation_rms")
    tanhs = {x["path"] for x in noted(evidence, "layers", [])[:-1] if x.get("activation") == "tanh"}
    found = {path: (x, 0.95, "an RMS of {:.3g}") for path, x in sizes.items() if path in tanhs or path.endswith("tanh")}
    if any(name.startswith("layer_saturation/") for name in evidence.run.names):
        shares = _by_layer(evidence, "layer_saturation")
        found |= {path: (x, 0.7, "{:.0%} of its outputs at a limit") for path, x in shares.items()}
    for path, ((steps, values), limit, text) in found.items():
        if values[-1] > limit:
            is_early = values[0] > limit
            return finding(
                "A layer is saturated",
                steps[np.argmax(values > limit)],
                f"{path!r} ends with {text.format(values[-1])}{', and was saturated from the start' * bool(is_early)}. "
                f"{progress.outcome()}",
                ["initialization", "data_scale", "activation"] if is_early else ["learning_rate", "activation"],
                "Scale down the inputs or the first weights." if is_early else "Lower the learning rate, or use ReLU.",
            )
    return None


def _early_gradients(evidence: Evidence) -> list[tuple[str, float]]:
    """Returns the gradient norm of each kernel over the first steps, from the input to the output."""
    norms = _by_layer(evidence, "layer_grad_norm")
    early = [(path, float(np.median(x.values[:3]))) for path, x in norms.items() if not _NO_KERNEL.search(path)]
    if noted(evidence, "layers") is None:  # JAX sorts its keys as text, which puts Dense_10 before Dense_2.
        early.sort(key=lambda item: re.sub(r"\d+", lambda digits: digits[0].zfill(9), item[0]))
    return [(path, norm) for path, norm in early if norm > 0 and not _QUERY_OR_KEY.search(path)]


@may_follow
def vanishing_gradients(evidence: Evidence) -> Finding | None:
    """If each layer shrinks the gradient, the first ones hardly learn, and the later ones get nothing to work on."""
    evidence._family("layer_grad_norm")
    if (progress := progress_of(evidence)).broke_at or not progress.falls_short_of(0.4):
        return None
    if len(early := _early_gradients(evidence)) < 3:
        return None
    # In a deep model one small gradient says little, since the kernels of a block differ.
    (first, low), (last, high) = max(early[: max(1, len(early) // 6)], key=lambda item: item[1]), early[-1]
    if low > 0.02 * high:
        return None
    activations = {layer.get("activation") for layer in noted(evidence, "layers", [])[:-1]}
    is_deep = activations and not activations & {"sigmoid", "hard_sigmoid", "softmax", "softplus"}
    return finding(
        "The gradients vanish",
        progress.first_step,
        f"In the first steps, that of {first!r} is {low:.2g} and that of {last!r} {high:.2g}. {progress.outcome()}",
        ["architecture", "initialization"] if is_deep else ["activation", "initialization", "architecture"],
        "Use ReLU in place of sigmoids, with He's initializer. A deep model needs skip connections or normalization.",
    )


@may_follow
def exploding_gradients(evidence: Evidence) -> Finding | None:
    """A gradient that grows by orders of magnitude makes steps that undo what was learned."""
    evidence.series("grad_norm")
    progress = progress_of(evidence)
    if (norm := progress.optional("grad_norm")) is None:
        return None
    # A norm that collapses after the first step has not grown to that step's.
    usual, peak = max(norm.values[0], np.median(norm.values[: 1 + len(norm.values) // 4][:3])), norm.values.max()
    # The gradient of a sound model is of the order of its loss, or of the root of that for a squared error.
    if norm.values[0] > 1e3 * max(1, abs(progress.first)):
        step, why = norm.steps[0], f"Their norm is {norm.values[0]:.3g} on the first step."
        causes = ["initialization", "architecture", "data_scale"]
    elif peak > 1e3 * max(usual, 0.01):
        step = norm.steps[np.argmax(norm.values > 30 * max(usual, 0.01))]
        why, causes = f"Their norm grows from {usual:.3g} to {peak:.3g}.", ["learning_rate", "initialization"]
    else:
        return None
    if not progress.is_poor:
        return None
    advice = "Lower the learning rate, clip the gradients' norm, and check the scale of the first weights."
    return finding("The gradients explode", step, f"{why} {progress.outcome()}", causes, advice)
