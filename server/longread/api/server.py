"""The server's lifecycle: accept requests while the model loads, and drain them before exiting."""

import asyncio
import socket
from contextlib import aclosing, closing, suppress

import uvicorn

from longread.api.app import create_app
from longread.api.connection_timeouts import ConnectionStateMiddleware, create_timeout_protocol
from longread.api.file_store import FileStore
from longread.common.settings import ServerSettings
from longread.jobs.service import JobService
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread.scheduling.page_quota import PageQuota

# Longer than clients and proxies keep an idle connection, so that they close it first.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.1


class ApiServer:
    """Runs the application on uvicorn, and owns its reader, file store and job service."""

    def __init__(self, model: LoadedModel, settings: ServerSettings) -> None:
        self._reader = AsyncReader(settings, lambda _: model, PageQuota(settings.max_queued_pages, settings.max_pages))
        self._file_store = FileStore(settings.max_stored_mb)
        self._job_service = JobService(self._reader, settings)
        self._model = model
        config = uvicorn.Config(
            ConnectionStateMiddleware(create_app(model, self._reader, self._file_store, self._job_service, settings)),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=create_timeout_protocol(settings.stall_seconds),
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
        self._uvicorn_server = uvicorn.Server(config)

    def request_shutdown(self) -> None:
        """Start a graceful shutdown. This is safe to call from a signal handler or another thread."""
        self._uvicorn_server.should_exit = True

    async def serve_requests(self, listening_socket: socket.socket) -> None:
        """Serve on `listening_socket` and process jobs until shutdown.

        If loading the model or processing jobs fails, shut down and re-raise that error.
        """
        with closing(self._file_store), closing(self._job_service):
            async with aclosing(self._reader):
                server_task = asyncio.create_task(self._uvicorn_server.serve([listening_socket]))
                load_task = asyncio.create_task(self._reader.load_model())
                jobs_task = asyncio.create_task(self._job_service.process_jobs(self._model.name))
                # A second Ctrl-C sets `force_exit`, but does not by itself end uvicorn's task.
                while not (server_task.done() or self._uvicorn_server.force_exit):
                    if (load_task.done() and load_task.exception()) or jobs_task.done():
                        self.request_shutdown()
                    if self._uvicorn_server.should_exit and not jobs_task.cancelling():  # Jobs resume after a restart.
                        jobs_task.cancel()
                    await asyncio.wait([server_task], timeout=_SHUTDOWN_POLL_INTERVAL_SECONDS)
                await self._abort_remaining_requests()
                await server_task
                if not jobs_task.cancelling():
                    jobs_task.cancel()
                with suppress(asyncio.CancelledError):
                    await jobs_task
                if load_task.done():
                    load_task.result()

    async def _abort_remaining_requests(self) -> None:
        """Cancel the requests that outlasted the drain, let them clean up and send an error, then abort connections."""
        request_tasks = self._uvicorn_server.server_state.tasks
        for task in request_tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*request_tasks, return_exceptions=True)
        for connection in [*self._uvicorn_server.server_state.connections]:
            connection.transport.abort()
