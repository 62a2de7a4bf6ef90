"""The file that a request reads."""

from dataclasses import dataclass, field
from pathlib import Path
from uuid import UUID, uuid4


@dataclass(frozen=True)
class InputDocument:
    """A file and its password. `id` is unique to one read; a worker keeps the file of the latest `id` open."""

    path: Path
    password: str | None = field(repr=False)
    id: UUID = field(default_factory=uuid4)
