"""Database migrations. Alembic runs `env.py`, which applies each revision in `versions` that the database lacks."""
