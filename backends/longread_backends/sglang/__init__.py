"""Longread on SGLang: the client, the launcher, and in `plugin/` all code that touches SGLang's internals."""

from importlib.metadata import PackageNotFoundError, version

from longread_backends.protocol.errors import ModelError

SUPPORTED_SGLANG_VERSION = "0.5.23"


def check_sglang_version() -> None:
    """Raise ModelError unless SUPPORTED_SGLANG_VERSION is installed.

    SGLang's internals change between releases, and a hook that no longer matches them can fail silently.
    """
    try:
        installed_version = version("sglang").partition("+")[0]
    except PackageNotFoundError:
        raise ModelError("SGLang is not installed; install Longread with its sglang extra.") from None
    if installed_version != SUPPORTED_SGLANG_VERSION:
        raise ModelError(
            f"Longread is tested with SGLang {SUPPORTED_SGLANG_VERSION} only, and {installed_version} is installed."
        )
