"""The base of Longread's exception hierarchy. Each message is one sentence for the user that names the cause."""

import traceback


class LongreadError(Exception):
    """The base class of Longread's errors. `kind` is the error `type` that clients receive."""

    kind = "internal_error"


class ModelError(LongreadError):
    """The model cannot be found, or cannot be loaded with the requested settings."""

    kind = "model_error"


class BackendError(LongreadError):
    """The backend rejected a request, or failed while processing it."""

    kind = "backend_error"


class UnsupportedTaskError(LongreadError):
    """The model does not support the task that a prompt requests."""


def format_redacted_traceback(error: BaseException) -> str:
    """Return the stack traces and type names of `error` and its causes, for logging.

    Exception messages are omitted because they may quote a document.
    """
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else filter(None, [error.__cause__])
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    return "\n".join([*map(format_redacted_traceback, causes), stack_trace + type(error).__name__])
