"""Access to an SGLang server or router that Longread did not launch."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import aiohttp

from longread_backends.models.checkpoint import Checkpoint, resolve_checkpoint
from longread_backends.protocol.errors import ModelError
from longread_backends.sglang.generate_stream import SglangAddress

# The number of workers is unknown and changes. Their queues still stay short, since the server limits how many page
# groups may wait for a first token.
_MAX_CONCURRENT_REQUESTS = 4096
_HEALTH_CHECK_INTERVAL_SECONDS = 5
_GET_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=10)  # In seconds. SGLang's own health check waits for 20.


class RemoteSglangServer:
    """An `SglangServer` at a fixed address, whose health is polled in the background after `start`."""

    def __init__(self, address: SglangAddress) -> None:
        self._address = address
        self._is_healthy = True
        self._health_check_task: asyncio.Task[None] | None = None

    def resolve_checkpoint(self) -> Checkpoint:
        """Return the checkpoint at the `model_path` that the server reports. Blocks, and raises ModelError."""
        with ThreadPoolExecutor(1) as executor:  # The caller's thread may already be running an event loop.
            status, info = executor.submit(asyncio.run, self._get_json("/get_model_info")).result()
        if status != HTTPStatus.OK or not isinstance(info, dict) or not isinstance(info.get("model_path"), str):
            raise ModelError(f"{self._address.url} did not name its model (status {status}); is it SGLang, and ready?")
        try:
            return resolve_checkpoint(info["model_path"])
        except ModelError as error:
            raise ModelError(f"{error} It is the one that SGLang runs; name a copy of it with --model.") from error

    async def start(self) -> int:
        """Check that the server is reachable and accepts the API key, and return a fixed concurrency limit."""
        await self._get_json("/get_model_info")
        self._health_check_task = asyncio.create_task(self._poll_health())
        return _MAX_CONCURRENT_REQUESTS

    def describe_device(self) -> str:
        return f"SGLang at {self._address.url}"

    async def get_address(self) -> SglangAddress:
        return self._address

    def is_healthy(self) -> bool:
        return self._is_healthy

    async def aclose(self) -> None:
        if self._health_check_task:
            self._health_check_task.cancel()
            await asyncio.wait([self._health_check_task])

    async def _poll_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)
            try:
                status, _ = await self._get_json("/health_generate")
                self._is_healthy = status == HTTPStatus.OK
            except ModelError:
                self._is_healthy = False

    async def _get_json(self, path: str) -> tuple[int, Any]:
        """GET `path`, and return the status and the JSON body, or None for another content type.

        Raises ModelError if the server is unreachable or rejects the API key.
        """
        url = self._address.url
        headers = self._address.headers
        try:
            async with aiohttp.request("GET", url + path, headers=headers, timeout=_GET_TIMEOUT) as response:
                if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    raise ModelError(f"SGLang at {url} requires its API key; set LONGREAD_BACKEND_KEY to it.")
                return response.status, await response.json() if response.content_type == "application/json" else None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ModelError(f"SGLang cannot be reached at {url} ({str(error) or 'no response'}).") from error
