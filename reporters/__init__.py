"""Reporters store measured values, and read them back."""

from reporters._memory import MemoryReporter

__all__ = ["MemoryReporter"]
