"""The array operations of NumPy, JAX and TensorFlow. Each of the last two is imported once its arrays are seen."""
