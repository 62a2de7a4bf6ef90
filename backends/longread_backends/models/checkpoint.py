"""Locate a model's files in a local directory or on the Hugging Face Hub."""

import hashlib
import json
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from longread_backends.models.conversion import get_or_convert_checkpoint
from longread_backends.paths import expand_user_path, get_file_mode
from longread_backends.protocol.errors import ModelError

_WEIGHTS_FILENAME = "model.safetensors"
_SHARD_INDEX_FILENAME = "model.safetensors.index.json"
_DIGEST_SAMPLES_PER_FILE = 256
_DIGEST_SAMPLE_BYTES = 2**13


class MissingFileError(ModelError):
    """The directory or the Hub definitely has no such file, as opposed to a download that failed."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. If `is_from_hub`, `name` is a repository ID and `directory` is its snapshot in the Hub cache."""

    name: str
    directory: Path
    is_from_hub: bool = False

    def fetch_file(self, filename: str) -> Path:
        """Return the local path of `filename`, downloading it if this is a Hub checkpoint and it is not cached.

        Raise `MissingFileError` if the file does not exist, and `ModelError` for any other failure.
        """
        path = self.directory / filename
        try:
            if stat.S_ISREG(get_file_mode(path)):
                return path
        except OSError as error:
            raise ModelError(f"The {filename} of the model {self.name} cannot be opened: {error.strerror}.") from error
        if not self.is_from_hub:
            raise MissingFileError(f"The model directory {self.name} has no {filename}.")
        return _download_file(self.name, filename, revision=self.directory.name)

    def get_revision(self) -> str:
        """Return the Hub commit hash or, for a local directory, a SHA-256 digest that is equal for copies of it.

        The digest covers evenly spaced samples of each safetensors and JSON file.
        """
        if self.is_from_hub:
            return self.directory.name
        digest = hashlib.sha256()
        for path in sorted([*self.directory.glob("*.safetensors"), *self.directory.glob("*.json")]):
            with suppress(OSError), path.open("rb") as file:  # An unreadable file is reported when the model loads.
                size_bytes = path.stat().st_size
                stride_bytes = max(_DIGEST_SAMPLE_BYTES, size_bytes // _DIGEST_SAMPLES_PER_FILE)
                for offset in range(0, size_bytes, stride_bytes):
                    digest.update(os.pread(file.fileno(), _DIGEST_SAMPLE_BYTES, offset))
        return digest.hexdigest()

    def fetch_weight_files(self) -> list[Path]:
        """Return the path of model.safetensors, or of each shard in the shard index, downloading them if needed."""
        if (self.directory / _WEIGHTS_FILENAME).is_file():
            return [self.directory / _WEIGHTS_FILENAME]
        try:
            self.fetch_file(_SHARD_INDEX_FILENAME)
        except MissingFileError:
            return [self.fetch_file(_WEIGHTS_FILENAME)]
        except ModelError as index_error:  # This is a transient failure, or how a mirror reports a missing file.
            try:
                return [self.fetch_file(_WEIGHTS_FILENAME)]
            except MissingFileError:
                raise index_error from index_error.__cause__
            except ModelError as weights_error:
                raise ModelError(f"{index_error} {weights_error}") from weights_error
        shard_filenames = set(self.read_json(_SHARD_INDEX_FILENAME)["weight_map"].values())
        return [self.fetch_file(filename) for filename in sorted(shard_filenames)]

    def load_tokenizer(self, filename: str) -> Tokenizer:
        return Tokenizer.from_file(str(self.fetch_file(filename)))

    def read_json(self, filename: str) -> Any:
        """Fetch and parse `filename`. Raise `ModelError` if it is missing or is not valid JSON."""
        try:
            return json.loads(self.fetch_file(filename).read_bytes())
        except ValueError as error:
            raise ModelError(f"The {filename} of the model {self.name} is not valid JSON.") from error


def resolve_checkpoint(name_or_path: str) -> Checkpoint:
    """Resolve `name_or_path` as a local directory, a DAN `.pt` file or a Hub repository ID, in that order.

    A Hub model that is already cached is resolved without network access.
    """
    path = expand_user_path(name_or_path)
    if os.path.isdir(path):  # noqa: PTH112 - `Path.is_dir` raises for a name that is too long.
        return Checkpoint(name_or_path, path.resolve())
    if path.suffix.lower() == ".pt":
        return Checkpoint(name_or_path, get_or_convert_checkpoint(path))
    return Checkpoint(name_or_path, _download_file(name_or_path, "config.json", revision=None).parent, is_from_hub=True)


def _download_file(repo_id: str, filename: str, revision: str | None) -> Path:
    """Return the path of `filename` in the Hub cache, downloading it on a miss. Hub errors become `ModelError`."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo_id, filename, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repo_id, filename, revision=revision))
    except errors.HFValidationError as error:
        raise ModelError(f"The model {repo_id} is neither a directory nor a name on the Hugging Face hub.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise MissingFileError(f"The model {repo_id} has no {filename} on the Hugging Face hub.") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"The model {repo_id} is gated; accept its terms on the hub, and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        message = f"The model {repo_id} is not a directory, and the hub has no such model that you can access."
        raise ModelError(message) from error
    except Exception as error:  # The Hub's HTTP client has its own exception types, and changes between releases.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        message = f"The model {repo_id} is not a directory, and its {filename} could not be downloaded ({cause})."
        raise ModelError(message) from error
