"""The messages to a draft worker: first a `Checkpoint`, then lists of commands.

For a list with any `ProposeDraftCommand`, the worker responds with a list of (request id, draft token ids).
"""

from collections.abc import Sequence
from typing import NamedTuple

from longread_backends.spec_decode.proposer_registry import DraftSources


class AddProposerCommand(NamedTuple):
    """Creates the draft proposer of a request."""

    request_id: int
    draft_sources: DraftSources


class ProposeDraftCommand(NamedTuple):
    """Appends `token_ids` to a request's output, and requests the draft that follows them."""

    request_id: int
    token_ids: Sequence[int]
    draft_costs: Sequence[float]  # The relative duration of a step, indexed by draft length.


class RemoveProposerCommand(NamedTuple):
    """Discards the draft proposer of a request."""

    request_id: int


type DraftWorkerCommand = AddProposerCommand | ProposeDraftCommand | RemoveProposerCommand
