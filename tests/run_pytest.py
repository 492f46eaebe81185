"""The main file of Bazel's test targets, which runs pytest on its arguments."""

import os
import sys

import pytest

if __name__ == "__main__":
    # The folder of this file comes first on the path, where tests/ could hide other modules.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    options = ["-p", "no:cacheprovider"]
    if report := os.environ.get("XML_OUTPUT_FILE"):
        options += ["--junitxml", report]
    if selection := os.environ.get("TESTBRIDGE_TEST_ONLY"):  # Bazel's --test_filter.
        options += ["-k", selection]
    sys.exit(pytest.main([*options, *sys.argv[1:]]))
