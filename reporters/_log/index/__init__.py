"""What is derived from a log to read it quickly: a summary, and its points in Parquet. See docs/run-format.md.

Nothing here is the record. A part that is missing, out of date or damaged is built again or passed over.
"""
