"""The entry point of the engine process."""

import threading
from queue import SimpleQueue

from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.kv_blocks import KV_BLOCK_SIZE
from longread_backends.embedded.memory_sizing import allocate_kv_cache, build_scheduler_config, run_probe_request
from longread_backends.embedded.messages import CancelRequestMessage, EngineReadyMessage, SubmitRequestMessage
from longread_backends.ipc.worker_process import ParentConnection
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.model_executor.hardware import choose_operators, describe_operators
from longread_backends.model_executor.loading import create_proposer_registry, load_multimodal_model
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.model_executor.warm_up import warm_up_kernels
from longread_backends.models import load_processor
from longread_backends.protocol.errors import ModelError

type _EngineInputQueue = SimpleQueue[SubmitRequestMessage | CancelRequestMessage]


def main() -> None:
    """Load the model named by the parent's `EngineArgs`, report the outcome, and run steps until the parent exits."""
    parent = ParentConnection()
    engine_args: EngineArgs = parent.receive_message()
    input_queue: _EngineInputQueue = SimpleQueue()
    threading.Thread(target=_receive_messages, args=(parent, input_queue), daemon=True).start()
    try:
        engine, ready_message = _load_engine(engine_args)
    except ModelError as error:
        parent.send_message(error)
    except Exception as error:
        parent.send_message(ModelError(f"The model {engine_args.checkpoint.name} cannot be loaded ({error!r})."))
    else:
        parent.send_message(ready_message)
        while True:
            _process_input_queue(engine, input_queue)
            parent.send_message(engine.run_step())


def _load_engine(engine_args: EngineArgs) -> tuple[EmbeddedEngine, EngineReadyMessage]:
    """Load the weights, allocate the KV cache, warm up the kernels, and check the engine with a probe request."""
    checkpoint = engine_args.checkpoint
    processor = load_processor(checkpoint)
    ops = choose_operators(
        engine_args.device, engine_args.dtype, engine_args.attention_backend, supports_int8=processor.supports_int8
    )
    proposer_registry = create_proposer_registry(checkpoint, processor, ops)
    model = load_multimodal_model(checkpoint, ops)
    scheduler_config = build_scheduler_config(processor, model, ops, engine_args.window)
    kv_cache = allocate_kv_cache(model.decoder, ops, scheduler_config)
    runner = ModelRunner(model, ops, kv_cache, scheduler_config.chunked_prefill_size)
    if ops.device.type == "cuda":
        warm_up_kernels(runner, processor)
    engine = EmbeddedEngine(runner, scheduler_config, processor, proposer_registry)
    run_probe_request(engine)
    return engine, EngineReadyMessage(
        checkpoint.name,
        describe_operators(ops),
        scheduler_config.max_running_requests,
        scheduler_config.kv_block_count * KV_BLOCK_SIZE,
    )


def _receive_messages(parent: ParentConnection, input_queue: _EngineInputQueue) -> None:
    while True:
        input_queue.put(parent.receive_message())


def _process_input_queue(engine: EmbeddedEngine, input_queue: _EngineInputQueue) -> None:
    """Apply the messages in `input_queue` to `engine`. If it is idle, block until there is at least one."""
    min_message_count = 1 if engine.is_idle else 0
    for _ in range(max(input_queue.qsize(), min_message_count)):
        match input_queue.get():
            case SubmitRequestMessage(request_id, request):
                engine.add_request(request_id, request)
            case CancelRequestMessage(request_id):
                engine.remove_request(request_id)


if __name__ == "__main__":
    main()
