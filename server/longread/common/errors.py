"""Errors in a request or an input file. `kind` is the error's `type` over HTTP."""

from longread_backends.protocol.errors import LongreadError as LongreadError


class UsageError(LongreadError):
    """An option is invalid, whatever the input file."""

    kind = "invalid_request"


class InputError(LongreadError):
    """A file, or one of its pages, cannot be read."""

    kind = "unreadable_file"


class PasswordError(InputError):
    kind = "password_required"


class PageRangeError(InputError):
    kind = "page_out_of_range"


class TooLargeError(InputError):
    kind = "too_large"


class NotFoundError(LongreadError):
    kind = "not_found"


class BusyError(LongreadError):
    """A capacity limit is reached, and the request may be retried after `retry_after_seconds`."""

    kind = "overloaded"

    def __init__(self, message: str, retry_after_seconds: int) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class DiskError(LongreadError):
    kind = "disk_error"

    def __init__(self, error: OSError) -> None:
        super().__init__(f"The file cannot be kept in the temporary directory: {(error.strerror or '').lower()}.")


def create_file_open_error(error: OSError) -> InputError:
    return InputError(f"The file cannot be opened: {(error.strerror or str(error)).lower()}.")
