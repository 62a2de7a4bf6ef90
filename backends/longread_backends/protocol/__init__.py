"""The interface between the server and an engine: requests, chunks, errors and output markup."""
