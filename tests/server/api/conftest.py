"""Fixtures for one live server with a scripted backend, shared by the API tests."""

import openai
import pytest

from tests.support.live_server import API_KEY, OTHER_API_KEY, start_live_server
from tests.support.scripted_backend import ScriptedBackend, echo_text_layer

SERVER_LIMITS = {"max_upload_mb": 2, "max_json_mb": 1, "max_stored_mb": 1, "max_pages": 150, "max_queued_pages": 200}


@pytest.fixture(scope="session")
def shared_backend(granite_processor):
    return ScriptedBackend(granite_processor)


@pytest.fixture
def backend(shared_backend):
    """The shared backend, reset to its default script and chunk size."""
    shared_backend.script = echo_text_layer
    shared_backend.tokens_per_chunk = None
    return shared_backend


@pytest.fixture(scope="session")
def shared_server(shared_backend):
    with start_live_server(
        shared_backend.model, api_key=[API_KEY, OTHER_API_KEY], keep_alive_seconds=2, stall_seconds=3, **SERVER_LIMITS
    ) as server:
        yield server


@pytest.fixture
def server(shared_server, backend):
    """The shared server, with a scripted granite-docling. Teardown fails if the test leaves work running or queued."""
    yield shared_server
    shared_server.wait_until(lambda: not backend.running_count and not shared_server.fetch_metrics()["queued_pages"])


@pytest.fixture
def client(server):
    return server.http_client


@pytest.fixture
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0) as sdk:
        yield sdk
