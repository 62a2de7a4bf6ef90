"""Run the migrations on the connection in `config.attributes`. The caller owns its transaction."""

from alembic import context

context.configure(context.config.attributes["connection"], version_table="longread_version")
context.run_migrations()
