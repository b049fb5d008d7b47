"""Small logged runs to look at."""

import reporters


def logged(directory, series, events=(), **options):
    """Writes `{name: {step: value}}` and `(step, name)` events as a run, and reads it back."""
    with reporters.start_run(directory, mlflow=False, **options) as run:
        for name, points in series.items():
            for step, value in points.items():
                run.report(step, name, value)
        for step, name in events:
            run.report_event(step, name, {"why": "planted"})
    return reporters.read_run(directory)
