"""The HTTP server: a module or package of routes for each protocol, and the middleware that they share."""
