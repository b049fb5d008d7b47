"""Ready-made measurements: each turns the training state into a value.

The `measure_*` names are functions of state. `add_starter_set` takes a scope. All others are factories, whose result
is what to register.
"""

from measurements._classification import calibration_curve, confusion_matrix, precision_recall_curve, roc_curve
from measurements._classifier import (
    measure_batch_acc,
    measure_batch_loss,
    measure_l2_norm,
    measure_shuffled_acc,
    measure_test_acc,
)
from measurements._cosine import successive_cosine
from measurements._curvature import hessian_trace, sharpness
from measurements._distance import distance
from measurements._distribution import histogram, summary
from measurements._evaluation import evaluate
from measurements._health import nonfinite, norm, param_count, update_ratio, value, zero_fraction
from measurements._logits import attention_entropy, attention_logit_rms, log_z, max_attention_logit
from measurements._machine import device_memory, overhead, process_cpu, process_memory
from measurements._noise import gradient_noise_scale, gradient_snr, inner_product_test, norm_test, orthogonality_test
from measurements._optimizer import clipped_fraction, epsilon_ratio
from measurements._precision import overflow, underflow
from measurements._rates import examples_per_second, flop_utilization, steps_per_second, tokens_per_second
from measurements._spectrum import spectral_norm, stable_rank
from measurements._starter import add_starter_set
from measurements._units import dead_units, saturation
from measurements._windows import moving_average, window
from measurements._worst import worst_examples

__all__ = [
    "add_starter_set",
    "attention_entropy",
    "attention_logit_rms",
    "calibration_curve",
    "clipped_fraction",
    "confusion_matrix",
    "dead_units",
    "device_memory",
    "distance",
    "epsilon_ratio",
    "evaluate",
    "examples_per_second",
    "flop_utilization",
    "gradient_noise_scale",
    "gradient_snr",
    "hessian_trace",
    "histogram",
    "inner_product_test",
    "log_z",
    "max_attention_logit",
    "measure_batch_acc",
    "measure_batch_loss",
    "measure_l2_norm",
    "measure_shuffled_acc",
    "measure_test_acc",
    "moving_average",
    "nonfinite",
    "norm",
    "norm_test",
    "orthogonality_test",
    "overflow",
    "overhead",
    "param_count",
    "precision_recall_curve",
    "process_cpu",
    "process_memory",
    "roc_curve",
    "saturation",
    "sharpness",
    "spectral_norm",
    "stable_rank",
    "steps_per_second",
    "successive_cosine",
    "summary",
    "tokens_per_second",
    "underflow",
    "update_ratio",
    "value",
    "window",
    "worst_examples",
    "zero_fraction",
]
