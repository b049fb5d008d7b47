"""How the gradient compares with the optimizer's constants."""

import oscilloscope as osc
from measurements._define import Measurement, check_positive
from measurements._formulas import is_above
from measurements._health import norm_then
from measurements._layers import Paths
from measurements._windows import window


def epsilon_ratio(
    key: str = "grads", per_layer: bool = False, *, epsilon: float, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the gradient's RMS in units of Adam's `epsilon`. Other arguments are those of `norm`.

    Near 1 and below, epsilon shrinks the updates (Wortsman et al., 2023). It is 1e-8 in optax and 1e-7 in Keras,
    unless you have set it.

    Formula: √(Σg²/n) / `epsilon`.
    Reads: `key`.
    Cost: one pass over the tree.
    """
    check_positive(epsilon, "epsilon")
    return norm_then(lambda _, rms: rms / float(epsilon), key, per_layer, "rms", paths, stacked)


def clipped_fraction(
    key: str = "grads",
    per_layer: bool = False,
    *,
    limit: float,
    kind: str = "l2",
    paths: Paths = None,
    stacked: Paths = None,
) -> osc.Stateful:
    """Measures the share of the steps since the last report that were clipped. Other arguments are those of `norm`.

    The default suits clipping by global norm. With `per_layer` it suits clipping each array, as Keras's `clipnorm`
    does, and with `kind="max"` clipping by value.

    Formula: the mean over those steps of [‖g‖ > `limit`]. A norm that is NaN counts as above.
    Reads: `key` on every step, which must be the gradient before clipping, as "grads" is.
    Cost: one pass over the tree on every step.
    """
    check_positive(limit, "limit")
    return window(
        norm_then(
            lambda ops, x: ops.asarray(is_above(x, float(limit)), "float32"), key, per_layer, kind, paths, stacked
        )
    )
