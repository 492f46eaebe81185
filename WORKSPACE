# Marks the root for Bazel 6. Later versions read MODULE.bazel.
workspace(name = "jax_sgmc_data")
