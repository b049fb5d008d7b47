"""Trains a set of pairs, and scores `diagnose` on their runs."""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import reporters
from benchmarks.faults.program import Pair

SIDES = ("faulty", "fixed")


def score_file(folder: Path, pair: Pair, side: str) -> Path:
    """It is written after training, so it also marks a run as complete."""
    return folder / pair.name / f"{side}_score.txt"


def train_missing(subset: str, pairs: list[Pair], folder: Path) -> None:
    from benchmarks.faults.training import train

    elsewhere = []
    for pair in pairs:
        missing = [side for side in SIDES if not score_file(folder, pair, side).exists()]
        if missing and pair.fixed.loop == "tensorflow" and os.environ["KERAS_BACKEND"] != "tensorflow":
            elsewhere.append(f"--only={pair.name}")
            continue
        for side in missing:
            directory = folder / pair.name / side
            if directory.exists():  # Its training was interrupted.
                shutil.rmtree(directory)
            print(f"Training {pair.name}/{side}", file=sys.stderr)
            score = train(getattr(pair, side), directory)
            score_file(folder, pair, side).write_text(str(score))
    if elsewhere:  # A process has one Keras backend.
        command = [sys.executable, "-m", "benchmarks.faults", subset, f"--runs={folder}", "--train-only", *elsewhere]
        subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "tensorflow"}, stdout=subprocess.DEVNULL, check=True)


def print_scores(pairs: list[Pair], folder: Path) -> None:
    print("| Pair | Label | Faulty test score | Fixed test score |\n|---|---|---|---|")
    for pair in pairs:
        faulty, fixed = (float(score_file(folder, pair, side).read_text()) for side in SIDES)
        print(f"| {pair.name} | {pair.cause} | {faulty:.3f} | {fixed:.3f} |")


def print_diagnoses(pairs: list[Pair], folder: Path) -> None:
    print("| Pair | Label | First cause | Findings on the fixed run |\n|---|---|---|---|")
    right = flagged = 0
    for pair in pairs:
        faulty, fixed = (reporters.read_run(folder / pair.name / side).diagnose() for side in SIDES)
        first = faulty[0]["causes"][0] if faulty else "none"
        right += first == pair.cause
        flagged += bool(fixed)
        print(f"| {pair.name} | {pair.cause} | {first} | {'; '.join(found['symptom'] for found in fixed) or 'none'} |")
    print(f"\nFaulty runs whose first cause is right: {right} of {len(pairs)} ({right / len(pairs):.0%})")
    print(f"Fixed runs with any finding: {flagged} of {len(pairs)} ({flagged / len(pairs):.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("subset", choices=["development", "held_out"])
    parser.add_argument("--runs", type=Path, metavar="FOLDER", help="keep the runs here, and reuse those already here")
    parser.add_argument("--only", action="append", metavar="NAME", help="only this pair; may be repeated")
    parser.add_argument("--train-only", action="store_true", help="print the test accuracy or R², and no diagnosis")
    options = parser.parse_args()

    os.environ.setdefault("KERAS_BACKEND", "jax")  # It compiles faster.
    pairs = importlib.import_module(f"benchmarks.faults.{options.subset}").PAIRS
    if options.only:
        if unknown := set(options.only) - {pair.name for pair in pairs}:
            parser.error(f"{options.subset} has no pair {sorted(unknown)}")
        pairs = [pair for pair in pairs if pair.name in options.only]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.runs or Path(scratch)
        train_missing(options.subset, pairs, folder)
        (print_scores if options.train_only else print_diagnoses)(pairs, folder)


if __name__ == "__main__":
    main()
