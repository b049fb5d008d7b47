"""Adapters turn a training loop into steps and state. Import `keras`, `tensorflow` or `jax` from here."""

__all__: list[str] = []
