"""Run the embedded engine in the test's own process."""

from dataclasses import replace

from bench.teacher_forcing import ScriptedProposerRegistry
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.memory_sizing import allocate_kv_cache
from longread_backends.embedded.scheduler import SchedulerConfig
from longread_backends.model_executor.loading import load_multimodal_model
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.models import load_processor

DEFAULT_SCHEDULER_CONFIG = SchedulerConfig(
    kv_block_count=400, max_running_requests=4, chunked_prefill_size=64, max_model_len=32768, window=None
)


class EngineHarness:
    def __init__(self, checkpoint, ops):
        self.processor = load_processor(checkpoint)
        self.model = load_multimodal_model(checkpoint, ops)
        self.ops = ops

    def create_runner(self, scheduler_config):
        kv_cache = allocate_kv_cache(self.model.decoder, self.ops, scheduler_config)
        return ModelRunner(self.model, self.ops, kv_cache, scheduler_config.chunked_prefill_size)

    def run_requests(self, requests, propose_draft=lambda request, token_count: [], **config_overrides):
        """Return each request's chunks or error. `propose_draft` replaces the draft proposer."""
        config = replace(DEFAULT_SCHEDULER_CONFIG, **config_overrides)
        proposer_registry = ScriptedProposerRegistry(
            lambda request_id, token_count: propose_draft(requests[request_id], token_count)
        )
        engine = EmbeddedEngine(self.create_runner(config), config, self.processor, proposer_registry)
        events = [[] for _ in requests]
        for request_id, request in enumerate(requests):
            engine.add_request(request_id, request)
        while True:
            for request_id, event in engine.run_step().events:
                events[request_id].append(event)
            if engine.is_idle:
                return events


def collect_token_ids(chunks):
    return [token_id for chunk in chunks for token_id in chunk.token_ids]
