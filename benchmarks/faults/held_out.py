"""The pairs set aside to score finished rules. Do not read them if you write rules."""

from dataclasses import replace

import numpy as np

from benchmarks.faults import healthy
from benchmarks.faults.program import pair

PAIRS = [
    pair(
        "plane_sgd_rate_high", "learning_rate", "SGD at a rate of 1 on a regression.", healthy.PLANE, learning_rate=1.0
    ),
    pair(
        "conv_rate_high",
        "learning_rate",
        "A convolutional network under Adam at 0.2.",
        healthy.DIGITS_CONV,
        learning_rate=0.2,
    ),
    pair(
        "demand_rate_low",
        "learning_rate",
        "A fine-tuning rate for a GRU trained from scratch.",
        healthy.DEMAND,
        learning_rate=2e-5,
    ),
    pair(
        "churn_categorical_loss",
        "loss",
        "Categorical cross-entropy on a single sigmoid unit.",
        healthy.CHURN,
        loss="categorical_crossentropy",
    ),
    pair("cancer_softmax_one_unit", "activation", "Softmax over a single unit.", healthy.CANCER, output="softmax"),
    pair(
        "conv_relu_output",
        "activation",
        "A classifier ends in ReLU instead of softmax.",
        healthy.DIGITS_CONV,
        output="relu",
    ),
    pair(
        "friedman_ones_weights",
        "initialization",
        "All weights start at one.",
        healthy.FRIEDMAN,
        dense_options={"kernel_initializer": "ones"},
    ),
    pair(
        "jax_digits_large_weights",
        "initialization",
        "Weights are drawn from a standard normal, with no scaling.",
        replace(
            healthy.DIGITS,
            loop="jax",
            output=None,
            dense_options={},
            validation_split=0,
            hidden=(64, 64, 64),
            activation="tanh",
            learning_rate=1e-3,
            epochs=25,
        ),
        dense_options={"kernel_initializer": {"class_name": "RandomNormal", "config": {"stddev": 1.0}}},
    ),
    pair("houses_raw_targets", "data_scale", "The targets are prices in dollars.", healthy.HOUSES, scale_targets=False),
    pair(
        "jax_houses_raw_inputs",
        "data_scale",
        "SGD on areas and years as they are.",
        replace(healthy.HOUSES, loop="jax", validation_split=0, optimizer="sgd", learning_rate=0.02),
        scale_inputs=False,
    ),
    pair(
        "reviews_shuffled_labels",
        "data",
        "The labels are shuffled apart from the texts.",
        healthy.REVIEWS,
        prepare=lambda x, y: (x, np.random.default_rng(0).permutation(y)),
    ),
    pair(
        "circles_adadelta",
        "optimizer",
        "Adadelta at its default rate, where Adam at the same rate does well.",
        replace(healthy.CIRCLES, hidden=(32, 32), learning_rate=1e-3, epochs=45),
        optimizer="adadelta",
    ),
    pair(
        "digits_bottleneck",
        "architecture",
        "Ten classes pass through a layer of one unit.",
        healthy.DIGITS,
        hidden=(64, 1),
    ),
    pair(
        "wine_heavy_penalty",
        "architecture",
        "Every layer has an L2 regularizer of 1.",
        healthy.WINE,
        dense_options=healthy.l2(1.0),
    ),
    pair(
        "conv_one_epoch", "too_few_steps", "`fit` is left at its default of one epoch.", healthy.DIGITS_CONV, epochs=1
    ),
    pair(
        "diabetes_unregularized",
        "overfitting",
        "A wide network on 250 rows, with no weight penalty.",
        replace(healthy.DIABETES, hidden=(128, 128)),
        dense_options={},
    ),
]
