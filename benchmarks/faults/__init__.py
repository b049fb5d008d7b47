"""Pairs of small training programs, one with a beginner's mistake and one without, to score `diagnose` on.

The programs were written by a model, and their causes are model-labelled: a cause is what the fix changes. A third of
the pairs is in `held_out`, which whoever writes rules must neither read nor tune on. The draw put each cause's pairs
in an order shuffled by `random.Random(0)`, joined the causes' lists and took every third pair.

    python -m benchmarks.faults development --runs FOLDER
"""
