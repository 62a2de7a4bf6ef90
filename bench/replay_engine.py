"""The real engine process, with Unlimited-OCR's output teacher-forced and its experts routed uniformly at random.

A request for the pages of a recording emits that recording. Any other, such as a repair, emits output that is built
from its text layers.
"""

from unittest import mock

from bench import export
from bench.replay import RandomExpertRouter
from bench.synthetic_output import build_output_from_text_layers
from bench.teacher_forcing import TeacherForcedOutput
from longread_backends.embedded import process
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.layout.text_lines import to_plain_text
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.protocol.generation import PROBE_TOKEN_IDS


def get_text_key(request):
    """Return the plain text of each of the request's draft text layers, which identifies its pages."""
    return tuple(map(to_plain_text, request.draft_text_layers))


class ReplayEngine(EmbeddedEngine):
    """An engine that patches `runner` to emit, for each request, the token ids that belong to its text layers."""

    def __init__(self, runner, scheduler_config, processor, proposer_registry):
        super().__init__(runner, scheduler_config, processor, proposer_registry)
        self._processor = processor
        recordings = export.load_exported_data("recordings").values()
        self._token_ids_by_text = {get_text_key(recording.request): recording.token_ids for recording in recordings}
        self._token_ids_by_request = {}
        launch_batch = runner.launch_batch

        def launch_forced_batch(batch, prompt_chunks):
            return TeacherForcedOutput(launch_batch(batch, prompt_chunks), self._token_ids_by_request)

        runner.launch_batch = launch_forced_batch

    def add_request(self, request_id, request):
        is_probe = request.draft_text_layers is None
        self._token_ids_by_request[request_id] = (
            list(PROBE_TOKEN_IDS) if is_probe else self._get_forced_token_ids(request)
        )
        super().add_request(request_id, request)

    def _get_forced_token_ids(self, request):
        """Return the recorded token ids for the request's pages, or else synthetic ones, which are cached."""
        text_key = get_text_key(request)
        if text_key not in self._token_ids_by_text:
            output = build_output_from_text_layers(request.draft_text_layers)
            token_ids = self._processor.tokenizer.encode(output, add_special_tokens=False).ids
            self._token_ids_by_text[text_key] = [*token_ids, *self._processor.stop_token_ids]
        return self._token_ids_by_text[text_key]


def choose_evenly_routed_operators(*args, **kwargs):
    return RandomExpertRouter(choose_operators(*args, **kwargs)).ops


def main():
    with mock.patch.multiple(process, EmbeddedEngine=ReplayEngine, choose_operators=choose_evenly_routed_operators):
        process.main()


if __name__ == "__main__":
    main()
