"""A JAX job that is pre-empted, and watches for that as Orbax does."""

import os
import signal
import time

import jax
from jax.experimental import multihost_utils

import reporters

order = os.environ["ORDER"]
if order == "handler first":
    signal.signal(signal.SIGTERM, lambda *_: print("the user's handler ran"))
if order == "run first":
    reporters.start_run("other", mlflow=False).close()
    run = reporters.start_run("run", mlflow=False)
jax.distributed.initialize("127.0.0.1:12345", 1, 0, cluster_detection_method="deactivate")
if order != "run first":
    run = reporters.start_run("run", mlflow=False)
for step in range(3000):
    run.report(step, "loss", 1.0)
    if step == 5:
        if order == "run first":
            run.close()  # Which must not put the default action back over JAX's handler.
            run = reporters.start_run("run", resume_from="last", mlflow=False)
        os.kill(os.getpid(), signal.SIGTERM)
    if multihost_utils.reached_preemption_sync_point(step):
        print("checkpoint saved")
        break
    time.sleep(0.01)
