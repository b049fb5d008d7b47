"""Trees of arrays in `.npz` files, for `save_dict` and `load_dict`."""
