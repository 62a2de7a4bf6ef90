from contextlib import closing

import pytest

from tests.support.colored_pages import ReaderHarness


@pytest.fixture(scope="session")
def reader_harness(granite_processor):
    with closing(ReaderHarness(granite_processor)) as harness:
        yield harness
