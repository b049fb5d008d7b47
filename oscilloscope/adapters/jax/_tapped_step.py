"""Makes a step that returns its own state return its activations too."""

from collections.abc import Callable

from oscilloscope._scope.state import Unavailable
from oscilloscope.adapters.jax._inside import as_entries
from oscilloscope.adapters.jax._observe import optimizers_observed
from oscilloscope.adapters.jax._places import Paths, paths_of
from oscilloscope.adapters.jax._stages import states_in
from oscilloscope.adapters.jax._static import unwrap_static, wrap_static
from oscilloscope.arrays import Taps, Tree
from oscilloscope.arrays.backends._jax_capture import call_with_taps, mark_weight_gradients

_UNKNOWN_SHARE = Unavailable(
    'the share of each micro-batch in the update is unknown. Return each one\'s own gradients as "grads", and let '
    "them be `averaged`."
)


def call_tapped(
    step: Callable[[Tree, Tree], tuple[Tree, dict[str, Tree]]],
    carry: Tree,
    args: Tree,
    read: Callable[[dict[str, Tree]], object] | None,
    averaged: tuple[str, ...] | None,
) -> tuple[Tree, dict[str, Tree]]:
    """Returns `step(carry, args)`, with the activations that `read` asks for, or all of them, in its state.

    Args:
        averaged: Under accumulation, the keys that are averaged over the calls of an update.
    """
    has_multi_steps = bool(states_in(carry, "MultiStepsState".__eq__))

    def call(carry: Tree, args: Tree) -> tuple[Tree, dict[str, Tree]]:
        with optimizers_observed():
            carry, state = step(unwrap_static(carry), unwrap_static(args))
        mark_weight_gradients(state.get("grads"), overrides=True)
        return wrap_static(carry), state

    def with_taps(state: dict[str, Tree], taps: dict[str, Taps]) -> dict[str, Tree]:
        entries = as_entries(taps)
        if averaged is not None and not ("grads" in averaged if "grads" in state else has_multi_steps):
            entries["activation_grads"] = _UNKNOWN_SHARE
        return entries | state

    def weights(carry: Tree, args: Tree) -> Paths:
        return paths_of(unwrap_static(carry), "step") | paths_of({"args": unwrap_static(args)}, "step")

    (carry, state), taps = call_with_taps(
        call,
        (wrap_static(carry), wrap_static(args)),
        read and (lambda outputs, taps: read(with_taps(outputs[1], taps))),
        weights,
    )
    return unwrap_static(carry), with_taps(state, taps)
