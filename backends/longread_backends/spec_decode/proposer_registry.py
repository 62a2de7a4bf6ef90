"""The draft proposers of an engine's requests. Drafts only save time, so a proposer's failure fails no request."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenizers import Tokenizer

from longread_backends.layout.geometry import Size
from longread_backends.layout.text_lines import TextLayer
from longread_backends.protocol.errors import format_redacted_traceback
from longread_backends.protocol.markup import OutputMarkup
from longread_backends.spec_decode.proposer import DraftProposer


class DraftSources(NamedTuple):
    """The parts of a request that its proposer needs. Without the images, it is cheap to send to another process."""

    text_layers: Sequence[TextLayer]
    predicted_token_ids: Sequence[int] = ()
    image_size: Size | None = None


class ProposerRegistry(Protocol):
    """Holds one draft proposer per request. A request that was never added gets empty drafts."""

    def add_request(self, request_id: int, draft_sources: DraftSources) -> None: ...

    def remove_request(self, request_id: int) -> None: ...

    def advance_request(self, request_id: int, token_ids: Sequence[int], draft_costs: Sequence[float]) -> None:
        """Record the newly generated `token_ids`, and start computing the request's next draft.

        `draft_costs[n]` is the relative duration of a forward pass with n draft tokens.
        """

    def pop_draft(self, request_id: int) -> list[int]:
        """Remove and return the draft for the last `advance_request` call, or [] if there is none."""


class LocalProposerRegistry:
    """A `ProposerRegistry` that computes drafts synchronously in the calling process."""

    def __init__(self, tokenizer: Tokenizer, markup: OutputMarkup) -> None:
        self._tokenizer = tokenizer
        self._markup = markup
        self._proposers: dict[int, DraftProposer] = {}
        self._drafts: dict[int, list[int]] = {}

    def add_request(self, request_id: int, draft_sources: DraftSources) -> None:
        markup = self._markup.with_image_size(draft_sources.image_size)
        self._proposers[request_id] = DraftProposer(
            self._tokenizer, markup, draft_sources.text_layers, draft_sources.predicted_token_ids
        )

    def remove_request(self, request_id: int) -> None:
        self._proposers.pop(request_id, None)
        self._drafts.pop(request_id, None)

    def advance_request(self, request_id: int, token_ids: Sequence[int], draft_costs: Sequence[float]) -> None:
        """Compute the next draft. If the proposer raises, log the error and stop drafting for this request."""
        if proposer := self._proposers.get(request_id):
            try:
                proposer.append_tokens(token_ids)
                self._drafts[request_id] = proposer.propose_draft(draft_costs)
            except Exception as error:
                logging.getLogger(__name__).error(
                    "Drafting failed for request_id=%s; the request continues without speculative decoding\n%s",
                    request_id,
                    format_redacted_traceback(error),
                )
                self.remove_request(request_id)

    def pop_draft(self, request_id: int) -> list[int]:
        return self._drafts.pop(request_id, [])
