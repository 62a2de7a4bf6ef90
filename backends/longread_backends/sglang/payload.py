"""The data that the client and the plugin add to SGLang's `/generate`. It is typed data, and never executable.

A `RequestPayload` travels in `extra_key`, which reaches the scheduler unchanged; sglang-router drops `custom_params`.
The response's `meta_info` has a `WorkerFingerprint` with the first token, and a `TokenMetadata` for every token.
Attribute names are the serialized keys, and unknown keys are ignored. So raise _FORMAT_VERSION with any rename.
"""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import msgspec
import numpy as np
import zstandard

from longread_backends.layout.text_lines import TextLayer
from longread_backends.models import import_family_module
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import FinishInfo, GenerationRequest, Pixels, SamplingParams, TopLogprobs

WORKER_FINGERPRINT_KEY = "longread_worker_fingerprint"
TOKEN_METADATA_KEY = "longread_token_metadata"

_FORMAT_VERSION = 2
_PAYLOAD_PREFIX = "longread-"
_VERSIONED_PREFIX = f"{_PAYLOAD_PREFIX}{_FORMAT_VERSION}:"
_MAX_REQUEST_PIXELS = 1 << 28  # Twice the pixels that fill the longest context of any model.
_ZSTD_LEVEL = 1

type PositiveInt = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True, slots=True)
class StepMetadata:
    """What a worker reports about one step of a request."""

    draft_token_count: int
    accepted_token_count: int
    kv_usage: float  # The fraction of the worker's KV pool in use.
    finish_info: FinishInfo | None


@dataclass(frozen=True, slots=True)
class TokenMetadata:
    """What a worker reports about one output token."""

    logprob: float
    is_forced: bool  # It replaces a banned token.
    top_logprobs: TopLogprobs
    step_metadata: StepMetadata | None  # Set only on the last token of each step.

    @property
    def finish_info(self) -> FinishInfo | None:
        return self.step_metadata.finish_info if self.step_metadata else None


@dataclass(frozen=True)
class WorkerFingerprint:
    """The SGLang version, model and attention window with which a worker runs a request."""

    sglang_version: str
    model_fingerprint: str
    window: int | None


class CompressedImage(NamedTuple):
    """A uint8 [height, width, 3] image, losslessly compressed with Zstandard."""

    height: PositiveInt
    width: PositiveInt
    compressed_pixels: bytes

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> Self:
        return cls(pixels.shape[0], pixels.shape[1], zstandard.compress(np.ascontiguousarray(pixels).data, _ZSTD_LEVEL))

    def to_pixels(self) -> Pixels:
        """Return the image as a read-only array. At most its declared size is decompressed."""
        byte_count = 3 * self.height * self.width
        data = zstandard.ZstdDecompressor().stream_reader(self.compressed_pixels).read(byte_count)
        return np.frombuffer(data, np.uint8).reshape(self.height, self.width, 3)


@dataclass(frozen=True)
class RequestPayload:
    """A `GenerationRequest` without `use_prefix_cache`, and without the prompt, which travels as `input_ids`.

    Any `input_ids` past `prompt_length` are output from an earlier attempt.
    """

    model_fingerprint: str
    window: PositiveInt | None
    prompt_length: PositiveInt
    sampling_params: SamplingParams
    images: tuple[CompressedImage, ...] = ()
    draft_text_layers: tuple[TextLayer, ...] | None = None
    predicted_token_ids: tuple[int, ...] = ()
    cache_salt: str = ""

    @classmethod
    def from_request(cls, request: GenerationRequest, model_fingerprint: str, window: int | None) -> Self:
        images = tuple(map(CompressedImage.from_pixels, request.images))
        return cls(
            model_fingerprint,
            window,
            len(request.prompt_token_ids),
            request.sampling_params,
            images,
            request.draft_text_layers,
            request.predicted_token_ids,
            request.cache_salt,
        )

    def to_request(self, input_ids: Sequence[int]) -> GenerationRequest:
        """Return the request with decompressed images, and the first `prompt_length` of `input_ids` as its prompt."""
        prompt_token_ids = tuple(input_ids[: self.prompt_length])
        images = tuple(map(CompressedImage.to_pixels, self.images))
        return GenerationRequest(
            prompt_token_ids,
            self.sampling_params,
            images,
            self.draft_text_layers,
            self.predicted_token_ids,
            self.cache_salt,
        )

    def compute_cache_key(self) -> str:
        """Return a hash of `cache_salt` and `images` for the radix cache, since all images have the same token ids."""
        return hashlib.sha256(msgspec.msgpack.encode((self.cache_salt, self.images))).hexdigest()

    def encode(self) -> str:
        """Return the `extra_key` string: a versioned prefix, then this payload as MessagePack in base64."""
        return _VERSIONED_PREFIX + base64.b64encode(msgspec.msgpack.encode(self)).decode()

    @classmethod
    def decode(cls, encoded_payload: str) -> Self:
        """Parse the result of `encode`. Raises BackendError for another format, invalid data or too many pixels."""
        if not encoded_payload.startswith(_PAYLOAD_PREFIX):
            raise BackendError("With the rswa backend, SGLang takes its requests from Longread.")
        if not encoded_payload.startswith(_VERSIONED_PREFIX):
            raise BackendError("The front end and the worker have different releases of Longread.")
        try:
            data = base64.b64decode(encoded_payload.removeprefix(_VERSIONED_PREFIX))
            payload = msgspec.msgpack.decode(data, type=cls)
        except (msgspec.DecodeError, ValueError) as error:
            raise BackendError(f"The request is malformed ({error}).") from error
        pixel_count = sum(image.height * image.width for image in payload.images)
        if pixel_count > _MAX_REQUEST_PIXELS:
            raise BackendError(f"The request has {pixel_count} pixels; it may have at most {_MAX_REQUEST_PIXELS}.")
        return payload


def compute_model_fingerprint(checkpoint: Checkpoint) -> str:
    """Return 16 hex digits that hash config.json and the tokenizer file, but not the weights, which a client lacks."""
    filenames = "config.json", import_family_module(checkpoint, "processor").TOKENIZER_FILENAME
    file_contents = (checkpoint.fetch_file(filename).read_bytes() for filename in filenames)
    return hashlib.sha256(b"".join(file_contents)).hexdigest()[:16]
