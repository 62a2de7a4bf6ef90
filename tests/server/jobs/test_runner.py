"""The delays, logging and cancellation of the job runner's storage retries."""

import asyncio
import errno
import logging
from unittest.mock import AsyncMock

import pytest

from longread.common.errors import DiskError, InputError
from longread.jobs.database import StorageError, StorageFullError
from longread.jobs.queue import ClaimLostError
from longread.jobs.runner import _retry_with_backoff


@pytest.fixture
def sleep_mock(monkeypatch):
    mock = AsyncMock()
    monkeypatch.setattr(_retry_with_backoff.retry, "sleep", mock)  # not asyncio.sleep, which other threads may call
    return mock


def list_delays(sleep_mock):
    return [call.args[0] for call in sleep_mock.await_args_list]


def test_storage_errors_are_logged_and_retried_with_capped_exponential_backoff(sleep_mock, caplog):
    errors = [StorageFullError(), DiskError(OSError(errno.ENOSPC, "No space")), *[StorageError("Unreachable.")] * 5]
    operation = AsyncMock(side_effect=[*errors, "result"])
    # The runner passes lambdas, which return an awaitable but are not coroutine functions.
    assert asyncio.run(_retry_with_backoff(lambda: operation())) == "result"
    assert list_delays(sleep_mock) == [0.5, 1, 2, 4, 8, 15, 15]
    assert caplog.record_tuples == [
        ("longread.jobs.runner", logging.WARNING, f"{error} A job is waiting.") for error in errors
    ]


def test_each_call_starts_with_initial_delay(sleep_mock):
    for _ in range(2):
        asyncio.run(_retry_with_backoff(AsyncMock(side_effect=[StorageFullError, StorageFullError, None])))
    assert list_delays(sleep_mock) == [0.5, 1, 0.5, 1]


@pytest.mark.parametrize("error_type", [ClaimLostError, InputError, ValueError])
def test_other_errors_propagate_without_retry(sleep_mock, error_type):
    with pytest.raises(error_type):
        asyncio.run(_retry_with_backoff(AsyncMock(side_effect=[error_type, None])))
    assert list_delays(sleep_mock) == []


@pytest.mark.parametrize("phase", ["operation", "backoff"])
def test_cancellation_stops_retries(phase):
    call_count = 0

    async def fail_or_block():
        nonlocal call_count
        call_count += 1
        if phase == "backoff":
            raise StorageFullError
        await asyncio.Event().wait()

    async def start_and_cancel():
        task = asyncio.create_task(_retry_with_backoff(fail_or_block))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        assert task.cancelled()

    asyncio.run(start_and_cancel())
    assert call_count == 1
