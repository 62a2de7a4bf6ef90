"""Execution of a scheduled batch on a device, shared by the embedded engine and the SGLang plugin."""
