"""The Prometheus metrics. The front end observes all of them, so every backend has the same names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import product
from typing import Literal, get_args, override

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, Metric, generate_latest
from prometheus_client.registry import Collector

from longread.common.result import PageStatus

type ProcessingStage = Literal["open", "survey", "wait", "render", "prefill", "decode", "check", "repair", "output"]

_DURATION_BUCKETS_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKEN_LATENCY_BUCKETS_SECONDS = [round(bound / 10, 5) for bound in _DURATION_BUCKETS_SECONDS[:15]]


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.model_info = Info("longread_model", "The model that is served", registry=self._registry)
        self.finished_pages = self._create_counter("pages", "Finished pages; those of a chat are unchecked", "status")
        self.page_repairs = self._create_counter(
            "repairs", "Pages that failed validation, by repair outcome", "outcome"
        )
        self.repair_requests = self._create_counter("repair_requests", "Model requests made by repair")
        self.model_requests = self._create_counter(
            "model_requests", "Model requests, by finish reason", "finish_reason"
        )
        self.prompt_tokens = self._create_counter("prompt_tokens", "Prompt tokens, including image tokens")
        self.generation_tokens = self._create_counter("generation_tokens", "Generated tokens")
        self.draft_tokens = self._create_counter("spec_decode_num_draft_tokens", "Draft tokens verified")
        self.accepted_draft_tokens = self._create_counter("spec_decode_num_accepted_tokens", "Draft tokens accepted")
        self.kv_evicted_tokens = self._create_counter("kv_evicted_tokens", "Generated tokens evicted from the window")
        self.http_requests = self._create_counter(
            "http_requests", "HTTP requests; 499 is a client disconnect", "route", "status"
        )
        self.kv_prefix_tokens = self._create_gauge(
            "kv_prefix_tokens", "KV entries pinned for running requests' prompts"
        )
        self.kv_window_tokens = self._create_gauge("kv_window_tokens", "KV entries held for running requests' outputs")
        self.unfinished_jobs = self._create_gauge(
            "jobs", "Unfinished jobs, of all front ends that share the database", "status"
        )
        self.time_to_first_token = self._create_histogram(
            "time_to_first_token", "From a model request to its first token"
        )
        self.time_to_first_page = self._create_histogram(
            "time_to_first_page", "From a document's upload to its first page"
        )
        self.inter_token_latency = self._create_histogram(
            "inter_token_latency",
            "A decode step's duration divided by its accepted tokens",
            buckets=_TOKEN_LATENCY_BUCKETS_SECONDS,
        )
        self.http_request_duration = self._create_histogram(
            "http_request_duration", "From a request's start to its end", "route"
        )
        self.stage_duration = self._create_histogram(
            "stage", "Duration of a stage, per file, page or page group", "stage"
        )
        self._resident_memory = self._create_gauge(
            "resident_memory_bytes", "RSS of the front end and of its child processes", "process"
        )
        self._initialize_series()

    def _initialize_series(self) -> None:
        """Create the common series at 0, since PromQL's `rate` misses the first increment of a new series."""
        initial_label_values: Mapping[Counter | Histogram, tuple[str, ...]] = {
            self.finished_pages: (*get_args(PageStatus.__value__), "unchecked"),
            self.page_repairs: ("mended", "flawed"),
            self.model_requests: ("stop", "length", "loop", "error", "cancelled"),
            self.stage_duration: get_args(ProcessingStage.__value__),
        }
        for route, status in product(("/ocr", "/v1/ocr", "/v1/chat/completions"), (200, 429, 503)):
            self.http_requests.labels(route, status)
        for metric, values in initial_label_values.items():
            for value in values:
                metric.labels(value)

    def time_stage(self, stage: ProcessingStage) -> AbstractContextManager[object]:
        """Return a context manager that records its duration under `stage`."""
        timer: AbstractContextManager[object] = self.stage_duration.labels(stage).time()
        return timer

    def register_callback_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Add a gauge that calls `get_value` at each scrape."""
        self._create_gauge(name, description).set_function(get_value)

    def update_memory_gauges(self) -> None:
        process = psutil.Process()
        self._resident_memory.labels("front_end").set(_get_resident_bytes(process))
        self._resident_memory.labels("children").set(sum(map(_get_resident_bytes, process.children(recursive=True))))

    def to_prometheus_text(self) -> bytes:
        return generate_latest(self)

    @override
    def collect(self) -> Iterator[Metric]:
        """Yield the metrics without their `_created` series, which the library can only disable process-wide."""
        for metric in self._registry.collect():
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
            yield metric

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, "longread", registry=self._registry)

    def _create_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(name, description, labels, "longread", registry=self._registry)

    def _create_histogram(
        self, name: str, description: str, *labels: str, buckets: list[float] = _DURATION_BUCKETS_SECONDS
    ) -> Histogram:
        return Histogram(
            name, description, labels, "longread", unit="seconds", registry=self._registry, buckets=buckets
        )


def _get_resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):  # it may have just ended
        return process.memory_info().rss
    return 0
