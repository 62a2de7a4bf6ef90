"""Limit the pages that are accepted and unfinished, over all documents."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from longread.common.errors import BusyError, TooLargeError

_THROUGHPUT_SAMPLE_COUNT = 64  # the most recent pages, from which throughput is estimated
_MAX_RETRY_AFTER_SECONDS = 60
_DEFAULT_RETRY_AFTER_SECONDS = 5


class PageQuota:
    def __init__(self, max_queued_pages: float = math.inf, max_pages_per_request: float = math.inf) -> None:
        self.queued_page_count = 0
        self._max_queued_pages = max_queued_pages
        self._max_pages_per_request = min(max_queued_pages, max_pages_per_request)
        self._finish_times: deque[float] = deque(maxlen=_THROUGHPUT_SAMPLE_COUNT)

    def check_capacity(self, page_count: int, reserved_page_count: int = 0) -> None:
        """Raise unless a request of `page_count` pages fits, of which `reserved_page_count` are already queued.

        The error is TooLargeError if it can never fit, and BusyError if the queue is too full now.
        """
        if page_count > self._max_pages_per_request:
            raise TooLargeError(
                f"The request has {page_count} pages, and the limit is {self._max_pages_per_request}; ask for fewer."
            )
        other_page_count = self.queued_page_count - reserved_page_count
        excess_page_count = other_page_count + page_count - self._max_queued_pages
        if excess_page_count > 0:
            raise BusyError(
                f"The queue is full, with {other_page_count} of {self._max_queued_pages} pages.",
                self._estimate_retry_after_seconds(excess_page_count),
            )

    @contextmanager
    def open_reservation(self) -> Iterator["PageReservation"]:
        """Yield a reservation of one page, for a request whose page count is not known yet. It is released on exit."""
        reservation = PageReservation(self)
        reservation.reserve_pages(1)
        try:
            yield reservation
        finally:
            self.queued_page_count -= reservation.page_count

    def record_page_finished(self) -> None:
        self.queued_page_count -= 1
        self._finish_times.append(time.monotonic())

    def _estimate_retry_after_seconds(self, excess_page_count: float) -> int:
        """Return the time in which `excess_page_count` pages will finish, at the recent throughput."""
        if len(self._finish_times) < 2:
            return _DEFAULT_RETRY_AFTER_SECONDS
        return min(
            _MAX_RETRY_AFTER_SECONDS,
            1 + int(excess_page_count * (time.monotonic() - self._finish_times[0]) / len(self._finish_times)),
        )


class PageReservation:
    """One request's unfinished pages in a `PageQuota`."""

    def __init__(self, page_quota: PageQuota) -> None:
        self._page_quota = page_quota
        self.page_count = 0

    def reserve_pages(self, page_count: int) -> None:
        """Change the reservation to `page_count` pages, or raise as `PageQuota.check_capacity` does."""
        self._page_quota.check_capacity(page_count, self.page_count)
        self._page_quota.queued_page_count += page_count - self.page_count
        self.page_count = page_count

    def release_page(self) -> None:
        self.page_count -= 1
        self._page_quota.record_page_finished()
