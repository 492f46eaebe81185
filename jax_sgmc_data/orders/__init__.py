"""Orders: which rows come at which position. Integer maths that NumPy and JAX both run."""
