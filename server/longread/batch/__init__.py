"""Directory runs: read every document in a tree, and resume after an interruption."""
