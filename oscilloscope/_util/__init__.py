"""Helpers that know nothing of arrays: checks, logging, optional imports, the place in a job, and the work queue."""
