"""Settings, errors, metrics, result types and file utilities that every other package may import."""
