"""All that is particular to a framework. `_contract` says what a backend does, and `_registry` lists the backends."""
