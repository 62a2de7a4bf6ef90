"""The report of a directory run: a JSON line for each page or file with a problem, and a summary."""

import io
import json
from collections import Counter
from pathlib import Path

from longread.batch.discovery import DiscoveredFile, SkippedPath
from longread.batch.file_state import FileOutcome
from longread.common.atomic_write import write_file_atomically


class DirectoryRunReport:
    """Covers the files that earlier runs finished too."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lines: list[tuple[str, str | None, int | None, str, str]] = []

    @property
    def has_failures(self) -> bool:
        return bool(self._counts["failed files"] or self._counts["failed"])

    def add_finished_file(
        self, discovered_file: DiscoveredFile, outcome: FileOutcome, *, is_from_previous_run: bool
    ) -> None:
        self._counts.update({"earlier" if is_from_previous_run else "read": 1, "pages": outcome.pages})
        self._counts.update(problem.status for problem in outcome.problems)
        self._lines += [
            (
                discovered_file.relative_input_path,
                discovered_file.relative_output_path,
                problem.page,
                problem.status,
                problem.reason,
            )
            for problem in outcome.problems
        ]

    def add_skipped_path(self, skipped_path: SkippedPath) -> None:
        self._counts["failed files" if skipped_path.is_failure else "skipped"] += 1
        status = "failed" if skipped_path.is_failure else "skipped"
        self._lines.append((skipped_path.relative_input_path, None, None, status, skipped_path.reason))

    def write_jsonl(self, report_path: Path) -> None:
        fields = "input", "output", "page", "status", "reason"
        lines = sorted(self._lines, key=lambda line: (line[0], line[2] or 0))
        text = "".join(json.dumps(dict(zip(fields, line, strict=True))) + "\n" for line in lines)
        write_file_atomically(report_path, io.BytesIO(text.encode()), report_path.name)

    def format_summary(self) -> str:
        counts = self._counts
        return (
            f"Files: {counts['read']:,} read, {counts['earlier']:,} done before, {counts['failed files']:,} failed, "
            f"{counts['skipped']:,} skipped. "
            f"Pages: {counts['pages']:,}, of which {counts['suspect']:,} suspect and {counts['failed']:,} failed."
        )
