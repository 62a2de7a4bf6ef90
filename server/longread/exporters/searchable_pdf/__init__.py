"""Write the searchable PDF. It runs in a worker process."""
