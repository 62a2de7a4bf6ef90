"""The embedded engine. `client` implements `Backend`; the other modules run in the engine process."""
