"""Keeps a run in a bucket, or at any fsspec URL, and reads it from there. See docs/buckets.md."""
