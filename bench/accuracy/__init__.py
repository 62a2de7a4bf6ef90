"""Accuracy benchmarks that compare the bare model with Longread. docs/accuracy.md gives the method."""
