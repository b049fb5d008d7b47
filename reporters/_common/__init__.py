"""Helpers that several reporters share: files, locks, credentials, params and text."""
