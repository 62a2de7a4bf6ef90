"""Resolve the model so that Ctrl-C and SIGTERM end a download cleanly."""

import signal
import sys

from longread.common.settings import Settings
from longread.runtime import model_resolution
from longread.runtime.services import LoadedModel


def find_model(settings: Settings) -> LoadedModel:
    """Return the model that `settings` selects, with SIGINT and SIGTERM raised as exceptions meanwhile.

    huggingface_hub never resumes a partial download, and deletes it only when an exception passes through.
    """
    handlers = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: lambda signal_number, _: sys.exit(128 + signal_number),
    }
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler) for signal_number, handler in handlers.items()
    }
    try:
        return model_resolution.find_model(settings)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
