"""The transformers baseline for replays: Unlimited-OCR forced to emit recorded tokens, in its fastest config."""

import time
from itertools import product

import torch

from bench.models import reference_unlimited
from longread_backends.models.unlimited_ocr.image_processor import is_base_image

TRIAL_TOKEN_COUNT = 24
_WARM_UP_STEP_COUNT = 3  # Decode steps of a trial that are not timed.


class TransformersBaseline:
    """Unlimited-OCR in transformers, on `device`.

    On a CPU without bfloat16 instructions, float32 is much faster for the encoder and prefill, and bfloat16 for
    decoding. So on a CPU the vision tower is float32, and the language model's dtype is part of the config.
    """

    def __init__(self, checkpoint, device):
        self._device = device
        self._model = reference_unlimited.load_model(checkpoint, torch.bfloat16).to(device)
        if device.type == "cpu":
            for module in (self._model.model.vision_tower, self._model.model.multi_modal_projector):
                module.float()

    def select_fastest_config(self, recording):
        """Apply the fastest (dtype, experts implementation, cache implementation), and return it and its seconds.

        Each config's time for all of `recording` is extrapolated from its prefill and first `TRIAL_TOKEN_COUNT` tokens.
        """
        is_cuda = self._device.type == "cuda"
        if is_cuda:
            configs = product([torch.bfloat16], ["eager", "grouped_mm", "batched_mm"], [None, "static"])
        else:
            configs = product([torch.bfloat16, torch.float32], ["eager", "grouped_mm"], [None])
        estimated_seconds = {}
        for config in configs:
            dtype, experts, cache = config
            if cache and experts == "eager":
                continue  # Eager experts cannot be compiled.
            self._apply_config(*config)
            if is_cuda:
                self._measure_token_times(recording, TRIAL_TOKEN_COUNT)  # Warm up and compile.
            token_times = self._measure_token_times(recording, TRIAL_TOKEN_COUNT)
            steady_times = token_times[_WARM_UP_STEP_COUNT:]
            step_seconds = (steady_times[-1] - steady_times[0]) / (len(steady_times) - 1)
            estimated_seconds[config] = token_times[0] + step_seconds * len(recording.token_ids)
            timing = f"prefill {token_times[0]:.2f} s, {step_seconds * 1e3:.1f} ms per token"
            print(f"transformers {dtype} {experts} {cache}: {timing}")
        fastest_config = min(estimated_seconds, key=estimated_seconds.get)
        self._apply_config(*fastest_config)
        return fastest_config, estimated_seconds[fastest_config]

    def measure_replay_seconds(self, recording):
        """Return the wall time to generate all of `recording`. Call `select_fastest_config` first."""
        return self._measure_token_times(recording, len(recording.token_ids))[-1]

    def _apply_config(self, dtype, experts_implementation, cache_implementation):
        """Set the config of later runs. A static cache makes `generate` compile the decode step, with CUDA graphs."""
        for module in (self._model.model.language_model, self._model.lm_head):
            module.to(dtype)
        self._experts_implementation = experts_implementation
        self._cache_options = {"cache_implementation": cache_implementation} if cache_implementation else {}

    def _build_inputs(self, request):
        """Return the model inputs for a `GenerationRequest` whose images are all in base mode."""
        assert all(map(is_base_image, request.images))
        pixels = torch.stack([torch.tensor(image) for image in request.images]).to(self._device).permute(0, 3, 1, 2)
        pixels = (pixels / 127.5 - 1).to(self._model.model.vision_tower.dtype)
        input_ids = torch.tensor([request.prompt_token_ids], device=self._device)
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "pixel_values": pixels}

    def _measure_token_times(self, recording, token_count):
        """Generate the first `token_count` tokens of `recording`, and return the seconds from the start to each."""
        token_times = []
        start_time = time.perf_counter()
        inputs = self._build_inputs(recording.request)
        prompt_length = len(recording.request.prompt_token_ids)
        # batched_mm copies the expert weights for each token, so prefill is faster with grouped_mm.
        self._model.set_experts_implementation(self._experts_implementation.replace("batched", "grouped"))

        def force_recorded_token(input_ids, scores):
            if not token_times:
                self._model.set_experts_implementation(self._experts_implementation)
            token_times.append(time.perf_counter() - start_time)
            scores[:, recording.token_ids[input_ids.shape[1] - prompt_length]] = torch.inf
            return scores

        def is_finished(input_ids, scores, **_):
            return torch.full((1,), len(token_times) >= token_count, device=self._device)

        no_repeat_ngram = recording.request.sampling_params.no_repeat_ngram
        self._model.generation_config.update(
            allow_custom_entries=True,
            no_repeat_ngram_size=no_repeat_ngram.ngram_size,
            no_repeat_ngram_window_size=no_repeat_ngram.window_size,
        )
        hooks = {"logits_processor": [force_recorded_token], "stopping_criteria": [is_finished]}
        options = {"pad_token_id": 1, "max_new_tokens": len(recording.token_ids), "do_sample": False}
        self._model.generate(**inputs, **hooks, **options, **self._cache_options)
        return token_times[:token_count]  # With a static cache, `generate` stops one step late.
