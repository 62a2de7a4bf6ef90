"""Admission control: limits on open documents, queued pages and concurrent model requests."""
