"""Paired measurements of what the library costs. Run them with `make bench`, on a machine with nothing else to do."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
