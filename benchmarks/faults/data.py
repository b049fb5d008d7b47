"""Data sets in their own units, as (inputs, targets). Targets are integers for classes, and floats for regression."""

import numpy as np
from sklearn import datasets

Data = tuple[np.ndarray, np.ndarray]


def houses() -> Data:
    """Prices in dollars, from area, rooms, year built and distance to town."""
    rng = np.random.default_rng(0)
    x = rng.uniform([500, 1, 1920, 0], [4000, 7, 2020, 40], (1500, 4))
    area, rooms, year, distance = x.T
    price = area * (80 + 120 * np.exp(-distance / 15)) + 9000 * rooms + 700 * (year - 1920)
    return x, price + rng.normal(0, 30_000, len(x))


def friedman() -> Data:
    return datasets.make_friedman1(2500, n_features=6, noise=1.2, random_state=0)


def plane() -> Data:
    return datasets.make_regression(1000, n_features=8, n_informative=6, noise=30, random_state=0)


def wave() -> Data:
    rng = np.random.default_rng(0)
    x = rng.uniform(-4, 4, (1200, 1))
    return x, np.sin(x[:, 0]) + rng.normal(0, 0.15, len(x))


def diabetes() -> Data:
    return datasets.load_diabetes(return_X_y=True, scaled=False)


def demand() -> Data:
    """An hour's demand for power, from the twelve hours before."""
    hours = np.arange(1200)
    load = 3000 + 600 * np.sin(hours * np.pi / 12) + 250 * np.sin(hours * np.pi / 4)
    windows = np.lib.stride_tricks.sliding_window_view(load + np.random.default_rng(0).normal(0, 90, len(hours)), 13)
    return windows[:, :-1, None], windows[:, -1]


def cancer() -> Data:
    return datasets.load_breast_cancer(return_X_y=True)


def wine() -> Data:
    return datasets.load_wine(return_X_y=True)


def iris() -> Data:
    return datasets.load_iris(return_X_y=True)


def digits() -> Data:
    """Images of 8 by 8 pixels, from 0 to 255."""
    x, y = datasets.load_digits(return_X_y=True)
    return x.reshape(-1, 8, 8, 1) * 255 / 16, y


def moons() -> Data:
    return datasets.make_moons(1200, noise=0.22, random_state=0)


def circles() -> Data:
    return datasets.make_circles(1200, noise=0.15, factor=0.5, random_state=0)


def blobs() -> Data:
    return datasets.make_blobs(1500, n_features=6, centers=5, cluster_std=4, random_state=0)


def churn() -> Data:
    """Whether a customer leaves, from columns whose sizes range from 0.1 to 10,000."""
    x, y = datasets.make_classification(3000, n_features=10, n_informative=5, flip_y=0.08, random_state=0)
    return (x + 3) * np.logspace(-1, 4, 10), y


def loans() -> Data:
    """Whether a loan is repaid, which thirty columns predict only in part."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2400, 30))
    return x, (x[:, :4].sum(1) + rng.logistic(size=len(x)) > 0).astype(int)


def reviews() -> Data:
    """Whether a text of 20 tokens is favourable. Each class leans to its own words among the 200."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=6000)
    leaning = rng.integers(20, size=(len(y), 20)) + 20 * y[:, None]
    return np.where(rng.random(leaning.shape) < 0.15, leaning, rng.integers(200, size=leaning.shape)), y
