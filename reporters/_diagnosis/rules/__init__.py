"""The built-in rules. Their order is that of the findings, so a cause comes before the symptoms that it brings."""

from reporters._diagnosis.finding import Rule
from reporters._diagnosis.rules import curve, data, model, nonfinite, optimization, output

RULES: tuple[Rule, ...] = (
    # What is wrong before the first step, whatever the other settings are.
    data.missing_values,
    data.labels_out_of_range,
    output.unsuitable_loss,
    curve.wrong_sign,
    curve.score_as_loss,
    output.unsuitable_activation,
    output.unreachable_targets,
    output.squashed_twice,
    data.sorted_examples,
    # Scales, which make the steps look too large or too small.
    data.unscaled_inputs,
    data.unscaled_targets,
    model.bad_initialization,
    optimization.strong_penalty,
    optimization.optimizer_settings,
    optimization.batch_size,
    optimization.rate_jumps,
    optimization.rate_too_high,
    # What keeps the signal from getting through, and so makes the steps small.
    model.bottleneck,
    model.no_nonlinearity,
    model.dead_layers,
    model.saturated_layers,
    model.vanishing_gradients,
    optimization.rate_too_low,
    output.bounded_output,
    # Symptoms that many faults share.
    nonfinite.not_finite,
    model.exploding_gradients,
    curve.rising_loss,
    data.unrelated_targets,
    curve.overfitting,
    curve.stopped_early,
    curve.no_progress,
)
