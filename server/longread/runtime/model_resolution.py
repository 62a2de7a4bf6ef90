"""Resolve the model that the settings select, or the default for this machine, and create its backend."""

import shlex
from dataclasses import replace

from longread.common.settings import Settings
from longread.runtime.services import LoadedModel
from longread_backends.embedded.client import EmbeddedBackend
from longread_backends.model_executor.cuda_detection import will_use_cuda
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.backend import Backend
from longread_backends.sglang import check_sglang_version

_DEFAULT_CUDA_MODEL = "baidu/Unlimited-OCR"  # tested on random weights only
_DEFAULT_CPU_MODEL = "ibm-granite/granite-docling-258M"


def get_default_model_name(device: str) -> str:
    return _DEFAULT_CUDA_MODEL if will_use_cuda(device) else _DEFAULT_CPU_MODEL


def find_model(settings: Settings) -> LoadedModel:
    """Return the selected model with a backend that is not started yet, downloading its files if necessary."""
    model = _find_remote_model(settings) if settings.is_remote else _find_local_model(settings)
    return replace(model, needs_verification=settings.model is None and model.name == _DEFAULT_CUDA_MODEL)


def _find_local_model(settings: Settings) -> LoadedModel:
    device = settings.device
    if settings.backend == "sglang":
        check_sglang_version()
        if device == "auto":  # resolved once, since on a GPU machine it takes a process that loads torch
            device = "cuda" if will_use_cuda(device) else "cpu"
    checkpoint = resolve_checkpoint(settings.model or get_default_model_name(device))
    processor = load_processor(checkpoint)
    engine_args = EngineArgs(
        checkpoint, _resolve_window(settings, processor), device, settings.dtype, settings.attention
    )
    backend = (
        _create_local_sglang_backend(engine_args, settings)
        if settings.backend == "sglang"
        else EmbeddedBackend(engine_args)
    )
    return LoadedModel(checkpoint.name, processor, backend, engine_args.window, checkpoint.get_revision())


def _resolve_window(settings: Settings, processor: ModelProcessor) -> int | None:
    if settings.window == "auto":
        return processor.window
    return None if settings.window == "none" else settings.window


def _create_local_sglang_backend(engine_args: EngineArgs, settings: Settings) -> Backend:
    from longread_backends.sglang.client import SglangBackend
    from longread_backends.sglang.launcher import LocalSglangServer

    return SglangBackend(
        LocalSglangServer(engine_args, shlex.split(settings.sglang_args)), engine_args.checkpoint, engine_args.window
    )


def _find_remote_model(settings: Settings) -> LoadedModel:
    """Return the model of a remote SGLang server, by default the one that it names. No weights are downloaded."""
    from longread_backends.sglang.client import SglangBackend
    from longread_backends.sglang.generate_stream import SglangAddress
    from longread_backends.sglang.remote import RemoteSglangServer

    api_key = settings.backend_key
    server = RemoteSglangServer(SglangAddress(settings.backend, api_key.get_secret_value() if api_key else None))
    checkpoint = resolve_checkpoint(settings.model) if settings.model else server.resolve_checkpoint()
    processor = load_processor(checkpoint, download_weights=False)
    window = _resolve_window(settings, processor)
    return LoadedModel(
        checkpoint.name, processor, SglangBackend(server, checkpoint, window), window, checkpoint.get_revision()
    )
