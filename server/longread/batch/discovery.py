"""Find the documents in a directory tree, and choose each one's output path."""

import hashlib
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from unicodedata import normalize

from longread.common.errors import UsageError
from longread_backends.paths import get_file_mode

_DOCUMENT_SUFFIX_PATTERN = re.compile(
    r"\.(pdf|png|jpe?g|jp2|jpx|j2k|tiff?|webp|hei[cf]|avif|bmp|gif|p[bgpn]m)", re.IGNORECASE
)
_DOCUMENT_SIGNATURES = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")  # for a file with any other suffix


class DiscoveredFile(NamedTuple):
    input_path: str
    relative_input_path: str  # within the input tree, and so the same on every machine
    relative_output_path: str  # within the output directory
    alternative_output_paths: tuple[str, ...]  # that an earlier run may have chosen, to avoid a collision

    @property
    def state_key(self) -> str:
        """The hash that names this file's state."""
        return _hash_name(self.relative_output_path)


class SkippedPath(NamedTuple):
    """A path in the tree that is not read, with the reason."""

    relative_input_path: str
    reason: str
    is_failure: bool = False


class Shard(NamedTuple):
    """One of `shard_count` disjoint parts of a tree, by a hash of each path. `shard_number` counts from 1."""

    shard_number: int = 1
    shard_count: int = 1

    @classmethod
    def from_string(cls, text: str | None) -> Self:
        """Parse "K/N" or "K of N". None means the whole tree."""
        match = re.fullmatch(r"\s*(\d{1,6})\s*(?:/|of)\s*(\d{1,6})\s*", text or "1/1")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError("The shard must be like 2/4, for the second of four; they count from 1.")
        return cls(int(match[1]), int(match[2]))

    def contains_path(self, relative_input_path: str) -> bool:
        return int(_hash_name(normalize("NFC", relative_input_path)), 16) % self.shard_count == self.shard_number - 1

    @property
    def filename_suffix(self) -> str:
        return "" if self.shard_count == 1 else f"-{self.shard_number}-of-{self.shard_count}"


@dataclass(frozen=True)
class DirectoryWalker:
    output_directory: Path
    output_suffix: str

    def discover_files(self, input_paths: Sequence[Path]) -> Iterator[DiscoveredFile | SkippedPath]:
        """Yield each document or skipped path under `input_paths`.

        The contents of a single directory go directly into the output directory. Of several inputs, each keeps its
        name.
        """
        if len(input_paths) == 1:
            return self._walk_directory(str(input_paths[0]), "", ())
        paths = [os.path.abspath(path) for path in input_paths]  # noqa: PTH100 - a link keeps its own name
        entries = {Path(path).name: path for path in paths}
        if len(entries) < len(paths):
            raise UsageError("Two inputs have the same name; read them in separate calls, or name their parent.")
        return self._walk_entries(entries, "", (), is_explicit_input=True)

    def _walk_directory(
        self, path: str, prefix: str, ancestors: tuple[str, ...]
    ) -> Iterator[DiscoveredFile | SkippedPath]:
        """Yield the contents of the directory `path`, with `prefix` before each relative path.

        `ancestors` has the real paths of the directories above it, to detect symlink cycles.
        """
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            yield SkippedPath(prefix, "It links to a directory above itself.")
        elif not ancestors or real_path != str(self.output_directory):
            try:
                with os.scandir(path) as directory_entries:
                    entries = {entry.name: entry.path for entry in directory_entries}
            except OSError as error:
                yield SkippedPath(
                    prefix or ".", f"The directory cannot be listed: {(error.strerror or '').lower()}.", is_failure=True
                )
            else:
                yield from self._walk_entries(
                    dict(sorted(entries.items())), prefix, (*ancestors, real_path), is_explicit_input=False
                )

    def _walk_entries(
        self, entries: dict[str, str], prefix: str, ancestors: tuple[str, ...], *, is_explicit_input: bool
    ) -> Iterator[DiscoveredFile | SkippedPath]:
        """Yield the files among `entries`, which maps names to paths, and then walk the directories among them.

        An explicit input is read even if it is hidden or has no known suffix or signature.
        """
        directory_names = []
        file_names = []
        for name, path in entries.items():
            if name.startswith(".") and not is_explicit_input:
                if name != ".longread":
                    yield SkippedPath(prefix + name, "It is hidden.")
            elif os.path.isdir(path):  # noqa: PTH112 - several times faster
                directory_names.append(name)
            elif is_explicit_input or _is_document(path):
                file_names.append(name)
            else:
                yield SkippedPath(prefix + name, "It is not a PDF or an image.")
        for name, (output_name, *alternative_names) in zip(
            file_names, _rank_output_names(file_names, directory_names, self.output_suffix), strict=True
        ):
            yield DiscoveredFile(
                entries[name],
                prefix + name,
                prefix + output_name,
                tuple(prefix + alternative for alternative in alternative_names),
            )
        for name in directory_names:
            yield from self._walk_directory(entries[name], f"{prefix}{name}/", ancestors or ("",))


def _is_document(path: str) -> bool:
    """Return whether `path` has a known suffix or signature. An unreadable file counts, so that it is reported."""
    if _DOCUMENT_SUFFIX_PATTERN.fullmatch(path[path.rfind(".") :]):
        return True
    try:
        file = Path(path)
        if not stat.S_ISREG(get_file_mode(file)):
            return False
        with file.open("rb") as stream:
            return stream.read(8).startswith(_DOCUMENT_SIGNATURES)
    except OSError:
        return True


def _rank_output_names(file_names: Sequence[str], directory_names: Sequence[str], suffix: str) -> list[list[str]]:
    """Return three candidate output names for each file: `a.md`, `a.pdf.md` and `a.pdf.HASH.md`.

    Names that collide with a directory or with another file's candidates are moved to the end.
    """
    candidates_by_file = [
        (Path(name).stem + suffix, name + suffix, f"{name}.{_hash_name(name)[:8]}{suffix}") for name in file_names
    ]
    name_counts = Counter(map(_fold_name, directory_names))
    for candidates in candidates_by_file:
        name_counts.update(set(map(_fold_name, candidates[:2])))
    return [sorted(candidates, key=lambda name: name_counts[_fold_name(name)] > 1) for candidates in candidates_by_file]


def _fold_name(name: str) -> str:
    """Return `name` as a case-insensitive file system compares it."""
    return normalize("NFC", name).casefold()


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
