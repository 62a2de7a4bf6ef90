"""Logging to stderr for the commands other than `serve`."""

import logging


def configure_cli_logging() -> None:
    logging.basicConfig(format="longread: %(message)s")
    for name in ("longread", "longread_backends"):
        logging.getLogger(name).setLevel(logging.INFO)
