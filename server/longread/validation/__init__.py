"""Validate a page's blocks against its foreground mask and its text layer, independently of model and backend.

Boxes are in fractions of the upright page.
"""
