"""The constraints and defaults that `--attention-backend rswa` imposes on SGLang's other arguments."""

import os
from argparse import Namespace
from collections.abc import Callable

import torch
from sglang.srt.runtime_context import get_schedule
from sglang.srt.utils import is_cpu

from longread_backends.model_executor.engine_args import DtypeName
from longread_backends.model_executor.hardware import choose_dtype, find_missing_triton_dependency
from longread_backends.model_executor.loading import KV_CACHE_MEMORY_RATIO, choose_batching_config
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.errors import ModelError
from longread_backends.sglang.plugin import RSWA_BACKEND_NAME, models
from longread_backends.sglang.plugin.models.adapter import (
    count_threads_per_worker,
    get_decoder_config,
    read_environment_choice,
)
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS

# A real `mem_fraction_static` of 1 would leave no memory for activations, so this value can mean "not set".
_UNSET_MEM_FRACTION = 1.0
_MAX_CPU_KV_POOL_BYTES = 4 << 30  # SGLang fills its pool with zeros, so all of it is resident.

_FORCED_ARGS = {
    "model_config_parser": RSWA_BACKEND_NAME,
    "radix_cache_backend": RSWA_BACKEND_NAME,
    "speculative_algorithm": RSWA_BACKEND_NAME,
    "speculative_num_draft_tokens": MAX_DRAFT_TOKENS + 1,
    "page_size": 1,
    "skip_tokenizer_init": True,  # Both prompts and outputs are token ids.
    "incremental_streaming_output": True,
    "skip_server_warmup": True,
    "disable_decode_cuda_graph": True,  # `ModelRunner` captures its own graphs.
    "disable_prefill_cuda_graph": True,
    "grammar_backend": "none",
    "sleep_on_idle": True,
}
# The arguments that the backend restricts, each with the values that it allows besides falsy ones.
_ALLOWED_ARG_VALUES: dict[str, tuple[object, ...]] = {
    "tp_size": (1,),
    "pp_size": (1,),
    "page_size": (1,),
    "tokenizer_worker_num": (1,),
    "dtype": ("auto", "bfloat16", "float32"),
    "kv_cache_dtype": ("auto",),
    "load_format": ("auto",),
    "model_impl": ("auto",),
    "disaggregation_mode": ("null",),
    **dict.fromkeys(("quantization", "revision", "enable_lora", "lora_paths", "enable_dp_attention"), ()),
    **dict.fromkeys(("speculative_algorithm", "prefill_attention_backend", "decode_attention_backend"), ()),
    **dict.fromkeys(("enable_hierarchical_cache", "enable_mixed_chunk", "enable_unified_memory"), ()),
}


def resolve_server_args(parsed_args: Namespace) -> None:
    """Set the backend's forced and default arguments in `parsed_args`, and the environment that workers inherit.

    Raises ModelError for an argument that the backend does not support.
    """
    for name, allowed_values in _ALLOWED_ARG_VALUES.items():
        if (value := getattr(parsed_args, name)) and value not in allowed_values:
            raise ModelError(f"The rswa backend does not support {name.replace('_', '-')} = {value}.")
    if parsed_args.chunked_prefill_size is not None and parsed_args.chunked_prefill_size < 1:
        raise ModelError(
            f"The rswa backend does not support chunked-prefill-size = {parsed_args.chunked_prefill_size}; "
            "it needs chunked prefill to replay outputs that are longer than the KV pool."
        )
    device = _resolve_device(parsed_args.device)
    dtype_name = read_environment_choice("DTYPE", DtypeName) if parsed_args.dtype == "auto" else parsed_args.dtype
    os.environ["LONGREAD_DTYPE"] = dtype_name
    dtype = choose_dtype(device, dtype_name)
    vars(parsed_args).update(_FORCED_ARGS, device=device.type, dtype=str(dtype).removeprefix("torch."))
    for name, value in _compute_default_args(parsed_args, device, dtype).items():
        setattr(parsed_args, name, getattr(parsed_args, name) or value)
    for name in ("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH"):  # The dumps delay a restart.
        os.environ.setdefault(name, "0")
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = models.__name__  # This also avoids importing hundreds of its models.


def compute_kv_cache_bytes(original: Callable[..., int], *args: object) -> int:
    """Return the budget that SGLang's `original` computes, times KV_CACHE_MEMORY_RATIO if no memory fraction was set.

    That ratio applies to the memory free after the weights load; `mem_fraction_static` applies to that free before.
    """
    available_bytes = original(*args)
    is_fraction_unset = get_schedule().mem_fraction_static == _UNSET_MEM_FRACTION
    return int(KV_CACHE_MEMORY_RATIO * available_bytes) if is_fraction_unset else available_bytes


def _resolve_device(device_name: str | None) -> torch.device:
    """Return the CPU under SGLANG_USE_CPU_ENGINE=1, else CUDA. Raises ModelError if unusable or not `device_name`."""
    if is_cpu() and device_name in (None, "cpu"):
        return torch.device("cpu")
    if not is_cpu() and device_name in (None, "cuda") and torch.cuda.is_available():
        # SGLang has Triton kernels of its own, so falling back to PyTorch's operators would not help.
        if missing_dependency := find_missing_triton_dependency():
            raise ModelError(f"On a GPU, SGLang needs {missing_dependency}.")
        return torch.device("cuda")
    raise ModelError("The rswa backend needs a CUDA GPU, or else the device cpu with SGLANG_USE_CPU_ENGINE=1.")


def _compute_default_args(parsed_args: Namespace, device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    """Return the default batching and memory arguments. Raises ModelError if `context_length` is not the model's."""
    checkpoint = resolve_checkpoint(parsed_args.model_path)
    max_model_len = load_processor(checkpoint).max_model_len
    decoder_config = get_decoder_config(checkpoint)
    if (parsed_args.context_length or max_model_len) != max_model_len:
        raise ModelError(f"The rswa backend keeps the model's context length, {max_model_len}; it may exceed the pool.")
    max_running_requests, chunked_prefill_size = choose_batching_config(
        device, count_threads_per_worker(parsed_args.dp_size), is_moe=decoder_config.moe_config is not None
    )
    defaults: dict[str, object] = {
        "max_running_requests": max_running_requests,
        "chunked_prefill_size": chunked_prefill_size,
        "mem_fraction_static": _UNSET_MEM_FRACTION,
    }
    if device.type == "cuda":
        return defaults
    budget_slot_count = _MAX_CPU_KV_POOL_BYTES // decoder_config.get_kv_bytes_per_token(dtype)
    peak_slot_count = (parsed_args.max_running_requests or max_running_requests) * (max_model_len + MAX_DRAFT_TOKENS)
    return defaults | {"max_total_tokens": min(budget_slot_count, peak_slot_count)}
