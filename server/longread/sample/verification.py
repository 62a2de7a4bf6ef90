"""Verify a model on the sample once, and cache the result for its checkpoint, device and versions."""

import hashlib
import io
import json
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

from longread.common.atomic_write import write_file_atomically
from longread.runtime.services import LoadedModel, Services
from longread.sample.comparison import SampleComparison, compare_with_sample
from longread_backends.protocol.errors import ModelError

logger = logging.getLogger(__name__)

_PASSED = "passed"  # Any other content of a cache file describes a failure.


async def require_verified_model(services: Services) -> None:
    """Raise ModelError if the model misreads the sample, which is read only if no result is cached."""
    model = services.model
    result = _load_result(model)
    if not result:
        logger.info("Checking %s on a built-in sample, once for this device", model.name)
        result = save_verification_result(model, [comparison async for comparison in compare_with_sample(services)])
    if result != _PASSED:
        raise ModelError(
            f"{model.name} misreads the built-in sample on {model.backend.describe_device()}: {result}. "
            "Run `longread check` to read the sample again, or choose a model with --model, which skips this check."
        )


def save_verification_result(model: LoadedModel, comparisons: Sequence[SampleComparison]) -> str:
    """Cache and return the first failure of `comparisons`, or `_PASSED`."""
    result = next(filter(None, (comparison.describe_failure() for comparison in comparisons)), _PASSED)
    path = _get_cache_path(model)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(path, io.BytesIO(result.encode()), uuid4().hex)
    except OSError as error:
        logger.warning("The result of the sample check cannot be saved in %s: %s", path.parent, error.strerror)
    return result


def _load_result(model: LoadedModel) -> str | None:
    """Return the cached verification result of `model`, or None if it is absent or unreadable."""
    try:
        return _get_cache_path(model).read_text(errors="replace")
    except OSError:
        return None


def _get_cache_path(model: LoadedModel) -> Path:
    """Return the cache file for the model's revision, window and device, and the Longread and torch versions."""
    key = [model.revision, model.window, model.backend.describe_device(), version("longread"), version("torch")]
    return user_cache_path("longread") / "sample-checks" / hashlib.sha256(json.dumps(key).encode()).hexdigest()
