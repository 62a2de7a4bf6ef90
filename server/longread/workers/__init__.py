"""The pool of worker processes that open, render and export files."""
