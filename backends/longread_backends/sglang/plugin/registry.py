"""Registration of every class and hook that the plugin adds to SGLang."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.configs.model_config_parser_registry import register_model_config_parser
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.mem_cache.registry import register_radix_cache_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from longread_backends.protocol.errors import ModelError
from longread_backends.sglang.plugin import RSWA_BACKEND_NAME, arguments, cache, server_patches
from longread_backends.sglang.plugin.attention import RswaAttentionBackend
from longread_backends.sglang.plugin.models.adapter import LongreadConfigParser
from longread_backends.sglang.plugin.scheduler import RswaScheduler
from longread_backends.sglang.plugin.worker import RswaSpecAlgorithm, RswaSpecWorker

_RUNNER_COMPONENTS = "model_executor.model_runner_components"


def register_extensions() -> None:
    """Register the rswa backend's classes and hooks.

    SGLang only logs a plugin's errors. So "rswa" becomes a valid `--attention-backend` last, once all else succeeded.
    """
    register_model_config_parser(RSWA_BACKEND_NAME)(LongreadConfigParser)
    register_attention_backend(RSWA_BACKEND_NAME)(RswaAttentionBackend)
    register_radix_cache_backend(RSWA_BACKEND_NAME, lambda context: cache.RswaRadixCache(context.params))
    SpeculativeAlgorithm.register(RSWA_BACKEND_NAME, supports_overlap=True, spec_class=RswaSpecAlgorithm)(
        lambda _: RswaSpecWorker
    )
    _install_hooks(
        {
            "server_args.ServerArgs.from_cli_args": _build_server_args,
            "managers.scheduler.Scheduler.__init__": _wrap_if_active(_init_rswa_scheduler),
            "managers.schedule_batch.ScheduleBatch.new_tokens_required_next_decode": _replace_if_active(
                cache.count_decode_slots
            ),
            "mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes": _wrap_if_active(
                arguments.compute_kv_cache_bytes
            ),
            "speculative.spec_utils.spec_prepare_for_decode": _replace_if_active(cache.allocate_decode_slots),
            "distributed.bootstrap._resolve_dist_init_method": _replace_if_active(
                server_patches.create_dist_init_method
            ),
            "managers.load_snapshot.shm_path_for": _replace_if_active(server_patches.get_load_snapshot_path),
            "managers.data_parallel_controller.DataParallelController.event_loop": _replace_if_active(
                server_patches.run_dp_controller_loop
            ),
            f"{_RUNNER_COMPONENTS}.weight_updater.WeightUpdater.update_weights_from_disk": _replace_if_active(
                server_patches.reject_weight_update
            ),
            # `LongreadForCausalLM` chooses its own thread count and dtype.
            "utils.numa_utils.init_threads_binding": _replace_if_active(_do_nothing),
            "distributed.bootstrap._init_cpu_threads_env": _replace_if_active(_do_nothing),
            f"{_RUNNER_COMPONENTS}.load_model_utils.maybe_downgrade_dtype_for_legacy_gpu": _replace_if_active(
                _do_nothing
            ),
        }
    )
    add_attention_backend_choices([RSWA_BACKEND_NAME])


def _install_hooks(hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Apply each hook around its target, a dotted path under `sglang.srt`. Raises ModelError if one is not patched."""
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    if missing_targets := [target for target in hooks if f"sglang.srt.{target}" not in HookRegistry._patched]:
        raise ModelError(f"The installed SGLang lacks the hook targets {', '.join(missing_targets)}.")


def _is_rswa_active() -> bool:
    return bool(get_exec().kernel.attention_backend == RSWA_BACKEND_NAME)


def _build_server_args(original: Callable[..., Any], cls: type, parsed_args: Any) -> Any:
    """Call `ServerArgs.from_cli_args`. For the rswa backend, first resolve its arguments and hook the HTTP server."""
    if parsed_args.attention_backend == RSWA_BACKEND_NAME:
        arguments.resolve_server_args(parsed_args)
        _install_hooks(  # Only the process that parses the arguments runs the HTTP server.
            {
                "utils.request_logger.RequestLogger._compute_metadata": server_patches.redact_request_payloads,
                "entrypoints.engine._server_args_for_logging": server_patches.redact_api_keys,
                "entrypoints.http_server._wait_and_warmup": server_patches.defer_warmup_until_listening,
            }
        )
    return original(cls, parsed_args)


def _init_rswa_scheduler(original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Make this instance an `RswaScheduler`. Replacing the class itself would also affect other attention backends."""
    scheduler.__class__ = RswaScheduler
    original(scheduler, *args, **kwargs)


def _wrap_if_active(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return a hook that calls `wrapper(original, ...)` under the rswa backend, and `original(...)` under any other."""

    def call_hook(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        function = partial(wrapper, original) if _is_rswa_active() else original
        return function(*args, **kwargs)

    return call_hook


def _replace_if_active(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Return a hook that calls `replacement` instead of the original function, under the rswa backend only."""
    return _wrap_if_active(lambda _, *args, **kwargs: replacement(*args, **kwargs))


def _do_nothing(**_: object) -> None:
    pass
