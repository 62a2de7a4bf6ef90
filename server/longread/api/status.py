"""The liveness, readiness and metrics routes."""

import asyncio

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from longread.api.errors import NotReadyError
from longread.reader.async_reader import AsyncReader


def create_status_router(reader: AsyncReader, max_queued_pages: int) -> APIRouter:
    """Return the router of /health, /ready and /metrics, and register the server's gauges with `reader.metrics`."""
    router = APIRouter(tags=["Status"])
    _register_gauges(reader, max_queued_pages)

    @router.get("/health")
    async def get_health() -> dict[str, str]:
        """Return 200 while the server is running, whether or not the model is loaded."""
        return {"status": "ok"}

    @router.get("/ready")
    async def get_readiness() -> dict[str, str]:
        """Return 200 and the model's name while the model is loaded, and 503 otherwise."""
        if not reader.is_ready:
            raise NotReadyError("The model is not loaded yet.")
        return {"status": "ready", "model": (await reader.load_model()).model.name}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return the server's metrics in the Prometheus text format."""
        await asyncio.to_thread(reader.metrics.update_memory_gauges)
        return Response(reader.metrics.to_prometheus_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def _register_gauges(reader: AsyncReader, max_queued_pages: int) -> None:
    """Register the gauges that are read from the state of `reader` at each scrape."""
    register_gauge = reader.metrics.register_callback_gauge
    register_gauge("ready", "1 while the model is loaded", lambda: reader.is_ready)
    register_gauge(
        "queued_pages", "Pages that are accepted and not yet done", lambda: reader.page_quota.queued_page_count
    )
    register_gauge("queued_pages_limit", "The queued pages beyond which requests get 429", lambda: max_queued_pages)
    register_gauge(
        "num_requests_running",
        "Requests that the model is working on",
        lambda: reader.get_backend_stats().running_request_count,
    )
    register_gauge(
        "num_requests_waiting",
        "Requests that wait in the engine",
        lambda: reader.get_backend_stats().waiting_request_count,
    )
    register_gauge(
        "kv_cache_usage_perc", "From 0 to 1, of the fullest KV pool", lambda: reader.get_backend_stats().kv_cache_usage
    )
