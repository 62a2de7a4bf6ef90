"""Background processing of documents. Jobs and their finished pages are stored, so they survive a server crash."""
