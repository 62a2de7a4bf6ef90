"""The built-in sample, which verifies that a model produces correct output on this machine."""
