"""Checkpoints with random weights, and independent reference implementations that load them."""
