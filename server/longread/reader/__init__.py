"""The Python API, synchronous and asynchronous. The CLI and the HTTP routes call it too."""
