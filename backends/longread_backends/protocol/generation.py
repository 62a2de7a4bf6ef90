"""The requests that the server sends to an engine and the chunks that it receives. All are plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longread_backends.layout.geometry import Size
from longread_backends.layout.text_lines import TextLayer

type Pixels = NDArray[np.uint8]  # [height, width, 3] in RGB; one of the images that an `ImageProcessor` makes of a page
type FinishReason = Literal["stop", "length", "loop"]
type TopLogprobs = tuple[tuple[int, float], ...]  # (token id, log-probability), in descending order of probability

# A prompt that every model accepts without an image: token 1 is not an image placeholder, and it leaves DAN a key to
# attend to.
PROBE_TOKEN_IDS = (1, 1)
OUTPUT_PREFIX_TOKEN_COUNT = 2  # After this many output tokens, the first block has started.


@dataclass(frozen=True)
class NoRepeatNgramParams:
    """Bans any token that would repeat an n-gram of `ngram_size` tokens within the last `window_size` tokens.

    Repetition that `reference_texts` also contain is allowed.
    """

    ngram_size: int
    window_size: int
    reference_texts: tuple[str, ...] = field(default=(), repr=False)  # one for each page with a trusted text layer
    exempt_token_ids: frozenset[int] = frozenset()  # never banned


class TokenBan(NamedTuple):
    """Bans `token_id` directly after the header of a block with `label`.

    If `label` is None, the ban applies to the first `OUTPUT_PREFIX_TOKEN_COUNT` output tokens instead.
    """

    label: str | None
    token_id: int


@dataclass(frozen=True)
class SamplingParams:
    """How to sample and when to stop.

    Temperature 0 is greedy. With a `seed`, each random draw depends only on the seed and the token's position.
    """

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()  # The token that completes a stop string is the last of the output.
    no_repeat_ngram: NoRepeatNgramParams | None = None
    token_bans: tuple[TokenBan, ...] = ()
    top_logprobs: int = 0  # the number of most probable tokens to report for each position


@dataclass(frozen=True)
class GenerationRequest:
    """A tokenized prompt with its images, sampling parameters and sources of draft tokens."""

    prompt_token_ids: tuple[int, ...]
    sampling_params: SamplingParams
    images: tuple[Pixels, ...] = field(default=(), repr=False)
    # One text layer per page, empty for a scan. None disables speculative decoding, which never changes the output.
    draft_text_layers: tuple[TextLayer, ...] | None = field(default=None, repr=False)
    predicted_token_ids: tuple[int, ...] = field(default=(), repr=False)  # the predicted output, another draft source
    cache_salt: str = field(default="", repr=False)  # Only requests with the same salt share cached prefixes.
    use_prefix_cache: bool = False  # Cache the KV of the images, because another request for them may follow.

    @property
    def image_size(self) -> Size | None:
        """The (width, height) of the first image in pixels, or None if there are no images."""
        return (self.images[0].shape[1], self.images[0].shape[0]) if self.images else None


@dataclass(frozen=True)
class FinishInfo:
    """Why a request finished, and the resources that it used."""

    reason: FinishReason
    forward_passes: int
    peak_kv_tokens: int
    repeated_token_count: int = 0  # for the reason "loop", the number of trailing tokens that repeat earlier ones


@dataclass(frozen=True)
class GenerationChunk:
    """The tokens that a request has generated since its previous chunk."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # one per token, before temperature scaling
    finish_info: FinishInfo | None = None  # set only on the last chunk
    forced_indices: tuple[int, ...] = ()  # indices into `token_ids` of the tokens that replace a banned token
    top_logprobs: tuple[TopLogprobs, ...] = ()  # one per token, if requested
    draft_token_count: int = 0  # draft tokens that were verified for this chunk
    accepted_token_count: int = 0  # draft tokens that were accepted into `token_ids`
