"""Longread's models as an SGLang model. SGLang sees each as a plain decoder, and allocates a plain KV pool for it."""

import os
from typing import Any, TypeAliasType, get_args, override

import torch
from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_device, get_model, get_parallel
from transformers import PretrainedConfig

from longread_backends.host_resources import get_usable_cpu_count
from longread_backends.model_executor.engine_args import AttentionBackendName, DtypeName
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.model_executor.loading import load_multimodal_model
from longread_backends.models import import_family_module, load_processor
from longread_backends.models.checkpoint import Checkpoint, resolve_checkpoint
from longread_backends.models.network import DecoderConfig
from longread_backends.protocol.errors import ModelError
from longread_backends.sglang.payload import compute_model_fingerprint


def get_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Return the decoder's dimensions from the model family of `checkpoint`, without loading the model."""
    config: DecoderConfig = import_family_module(checkpoint, "network").get_decoder_config(checkpoint)
    return config


def count_threads_per_worker(worker_count: int) -> int:
    return max(1, min(torch.get_num_threads(), get_usable_cpu_count()) // worker_count)


class LongreadConfigParser(ModelConfigParserBase):
    """Presents any Longread checkpoint to SGLang as a `LongreadForCausalLM`."""

    @override
    def parse(self, model: str, *_: object, **__: object) -> Any:
        """Return a `PretrainedConfig` with the decoder dimensions of `model`, a directory or a hub name."""
        checkpoint = resolve_checkpoint(str(model))
        config = get_decoder_config(checkpoint)
        dimensions = {
            "num_hidden_layers": config.layer_count,
            "hidden_size": config.hidden_size,
            "num_attention_heads": config.head_count,
            "num_key_value_heads": config.kv_head_count,
            "head_dim": config.head_dim,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": load_processor(checkpoint).max_model_len,
        }
        return PretrainedConfig.from_dict({"architectures": [LongreadForCausalLM.__name__], **dimensions})


class LongreadForCausalLM(torch.nn.Module):
    """Loads the weights on construction, after which SGLang sizes its KV pool. Only the rswa backend runs the model."""

    def __init__(self, **_: object) -> None:
        super().__init__()
        self._is_initial_load_done = False
        self.checkpoint = resolve_checkpoint(get_model().model_path)
        self.processor = load_processor(self.checkpoint)
        self.model_fingerprint = compute_model_fingerprint(self.checkpoint)
        device = "cpu" if get_device().device == "cpu" else f"cuda:{get_device().gpu_id}"
        if device == "cpu":
            torch.set_num_threads(count_threads_per_worker(get_parallel().dp_size))
        dtype_name = read_environment_choice("DTYPE", DtypeName)
        attention_backend = read_environment_choice("ATTENTION", AttentionBackendName)
        with set_default_torch_dtype(torch.float32), torch.device("cpu"):  # SGLang's loader changes both defaults.
            self.ops = choose_operators(
                device, dtype_name, attention_backend, supports_int8=self.processor.supports_int8
            )
            self.multimodal_model = load_multimodal_model(self.checkpoint, self.ops)

    def load_weights(self, _: object) -> None:
        """Ignore SGLang's call at startup, since the weights are loaded. Raise ModelError for any later update."""
        if self._is_initial_load_done:
            raise ModelError("The rswa backend cannot change its weights; start it again.")
        self._is_initial_load_done = True


def read_environment_choice(setting_name: str, literal_type: TypeAliasType) -> Any:
    """Return the variable LONGREAD_`setting_name`, or "auto". It carries a value that SGLang's arguments cannot.

    Raises ModelError unless the value is a member of `literal_type`.
    """
    value = os.environ.get(f"LONGREAD_{setting_name}", "").strip().lower() or "auto"
    choices = get_args(literal_type.__value__)
    if value not in choices:
        raise ModelError(f"LONGREAD_{setting_name} must be one of {', '.join(choices)}.")
    return value


EntryClass = LongreadForCausalLM
