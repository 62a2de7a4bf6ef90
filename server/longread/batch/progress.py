"""The progress of a directory run. Unopened files are assumed to have the opened files' mean page count."""

import logging
import time
from typing import NoReturn

from tqdm import tqdm

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30  # when there is no terminal for a progress bar
_PROGRESS_FORMAT = "{desc}: {percentage:3.0f}%{bar}{n:,} of about {total:,} pages, {rate_noinv_fmt}, {remaining} left"


class DirectoryRunProgress:
    def __init__(self, file_count: int) -> None:
        self.finished_page_count = 0
        self._file_count = file_count
        self._opened_file_count = 0
        self._finished_file_count = 0
        self._opened_page_count = 0
        self._bar: tqdm[NoReturn] | None = None
        self._start_time = self._last_log_time = time.monotonic()

    @property
    def pages_per_second(self) -> float:
        return self.finished_page_count / (time.monotonic() - self._start_time)

    def record_file_opened(self, page_count: int) -> None:
        if self._bar is None:  # created late, so that it neither overlaps the download's bar nor counts model loading
            bar_format = _PROGRESS_FORMAT.replace("{bar}", " |{bar}| ")
            self._bar = tqdm(total=1, unit=" pages", disable=None, leave=False, smoothing=0, bar_format=bar_format)
            self._start_time = self._last_log_time = time.monotonic()
        self._opened_file_count += 1
        self._opened_page_count += page_count
        self._display_progress()

    def record_page_finished(self) -> None:
        self.finished_page_count += 1
        self._display_progress()

    def record_file_finished(self, *, was_opened: bool) -> None:
        """Count a file as finished, or remove it from the total if it was never opened."""
        if was_opened:
            self._finished_file_count += 1
        else:
            self._file_count -= 1

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _display_progress(self) -> None:
        """Update the progress bar, or without a terminal, log a line every `_LOG_INTERVAL_SECONDS`."""
        assert self._bar is not None
        estimated_page_count = max(1, self._opened_page_count * self._file_count // self._opened_file_count)
        description = f"{self._finished_file_count:,} of {self._file_count:,} files"
        if not self._bar.disable:
            self._bar.total = estimated_page_count
            self._bar.set_description_str(description, refresh=False)
            self._bar.update(self.finished_page_count - self._bar.n)
        elif (now := time.monotonic()) - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            line = tqdm.format_meter(
                self.finished_page_count,
                estimated_page_count,
                now - self._start_time,
                prefix=description,
                unit=" pages",
                bar_format=_PROGRESS_FORMAT.replace("{bar}", ", "),
            )
            logger.info("%s", line)
