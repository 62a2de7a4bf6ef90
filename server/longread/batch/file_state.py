"""The stored state of one input file: a JSON header line, and then a line for each finished page.

The field names of the structs are the keys of format 1.
"""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from stat import S_ISREG
from typing import Self

import msgspec

from longread.common.atomic_write import write_file_atomically
from longread.common.errors import InputError, create_file_open_error
from longread.common.result import Page, PageStatus, Usage

STATE_FORMAT_VERSION = 1


class PageProblem(msgspec.Struct, frozen=True):
    page: int
    status: PageStatus
    reason: str


class FileOutcome(msgspec.Struct, frozen=True):
    """The page count of a finished file, and its suspect and failed pages."""

    pages: int
    problems: tuple[PageProblem, ...]

    @classmethod
    def from_pages(cls, pages: Sequence[Page]) -> Self:
        return cls(
            len(pages), tuple(PageProblem(page.number, page.status, page.reason) for page in pages if page.reason)
        )

    @property
    def has_failures(self) -> bool:
        return any(problem.status == "failed" for problem in self.problems)


class _StateVersion(msgspec.Struct):
    version: int


class _StateHeader(_StateVersion):
    source: bytes  # the input's path
    recipe: str  # the model and the options
    stamp: tuple[int, ...]  # while this stays the same, the input is not hashed again
    digest: str
    outcome: FileOutcome | None = None  # once the result is written, with no failed page


class _PageEntry(msgspec.Struct):
    page: Page
    usage: Usage  # of all runs so far


class FileState:
    """The state file of one input. It is created before the output file, which marks that output as safe to replace."""

    def __init__(self, state_path: Path, input_path: str, recipe: str) -> None:
        self._state_path = state_path
        self._normalized_input_path = os.fsencode(os.path.normpath(input_path))
        self._recipe = recipe
        self._input_path = input_path
        self.pages_by_number: dict[int, Page] = {}
        self.usage = Usage()
        self._is_appendable = False
        try:
            with state_path.open("rb") as file:
                self._header = _parse_header(file.readline())
                self.state_file_exists = True
        except FileNotFoundError:
            self._header = None
            self.state_file_exists = False

    @property
    def matches_input_path(self) -> bool:
        return self._header is not None and self._header.source == self._normalized_input_path

    def get_cached_outcome(self) -> FileOutcome | None:
        """Return the stored outcome if the path, recipe and file stamp are unchanged, without reading the input."""
        header = self._header
        if header is None or not self.matches_input_path:
            return None
        return (
            header.outcome
            if (header.recipe, header.stamp) == (self._recipe, _get_file_stamp(self._input_path))
            else None
        )

    def revalidate_state(self, *, has_output_file: bool) -> FileOutcome | None:
        """Compare the input's digest and the recipe with the stored ones, and if both match, load the stored pages.

        Return the stored outcome if the file is finished, else None. Raises InputError if an output file exists and
        both the input's path and its content differ from the stored ones.
        """
        old_header = self._header
        stamp = _get_file_stamp(self._input_path)
        digest = (
            old_header.digest
            if old_header and old_header.stamp == stamp and self.matches_input_path
            else self._compute_input_digest()
        )
        if has_output_file and old_header and old_header.digest != digest and not self.matches_input_path:
            raise InputError(
                f"Its result would replace that of {os.fsdecode(old_header.source)!a}; choose another output."
            )
        self._header = _StateHeader(STATE_FORMAT_VERSION, self._normalized_input_path, self._recipe, stamp, digest)
        if old_header and (old_header.recipe, old_header.digest) == (self._recipe, self._header.digest):
            for entry in self._read_page_entries():
                self.pages_by_number[entry.page.number] = entry.page
                self.usage = entry.usage
            if old_header.outcome:
                self.record_outcome(old_header.outcome)
                return old_header.outcome
        return None

    def record_page(self, page: Page, usage: Usage) -> None:
        """Append `page` and the cumulative `usage` to the state file. A failed page is not stored, so it is retried."""
        if page.status != "failed":
            self._prepare_for_append()
            with self._state_path.open("ab") as file:
                file.write(_encode_line(_PageEntry(page, usage)))
        self.pages_by_number[page.number] = page

    def _prepare_for_append(self) -> None:
        """Rewrite the state file before the first append, since a kill may have truncated its last line."""
        if not self._is_appendable:
            assert self._header
            self._header.outcome = None
            self._is_appendable = True
            self._rewrite_state_file(
                [_PageEntry(page, self.usage) for page in self.pages_by_number.values() if page.status != "failed"]
            )

    def record_outcome(self, outcome: FileOutcome) -> None:
        """Mark the file as finished and drop its stored pages, unless `outcome` has a failed page."""
        if not outcome.has_failures:
            assert self._header
            self._header.outcome = outcome
            self._rewrite_state_file([])

    def _rewrite_state_file(self, entries: Sequence[_PageEntry]) -> None:
        self._state_path.parent.mkdir(exist_ok=True)
        write_file_atomically(
            self._state_path, io.BytesIO(b"".join(map(_encode_line, [self._header, *entries]))), self._state_path.name
        )

    def _read_page_entries(self) -> Iterator[_PageEntry]:
        """Yield the stored pages, skipping any line that does not parse."""
        for line in self._state_path.read_bytes().split(b"\n")[1:]:
            try:
                yield msgspec.json.decode(line, type=_PageEntry)
            except ValueError:
                continue

    def _compute_input_digest(self) -> str:
        try:
            with Path(self._input_path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise create_file_open_error(error) from error


def _parse_header(line: bytes) -> _StateHeader | None:
    """Return the header in `line`, or None if it is corrupt. Raises InputError for a newer format version."""
    try:
        if msgspec.json.decode(line, type=_StateVersion).version > STATE_FORMAT_VERSION:
            raise InputError("A newer Longread wrote its result; upgrade, or choose another output.")
        return msgspec.json.decode(line, type=_StateHeader)
    except ValueError:
        return None


def _get_file_stamp(path: str) -> tuple[int, ...]:
    """Return the size, mtime and ctime of `path`. Raises InputError unless it is a regular file."""
    try:
        file_stat = os.stat(path)  # noqa: PTH116 - several times faster
    except OSError as error:
        raise create_file_open_error(error) from error
    if not S_ISREG(file_stat.st_mode):
        raise InputError("It is not a regular file.")
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns


def _encode_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"
