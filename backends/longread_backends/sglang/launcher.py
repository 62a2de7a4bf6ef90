"""Launch and supervise a private SGLang server on the loopback interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from longread_backends.ipc.supervisor import ProcessSpec, ProcessSupervisor
from longread_backends.model_executor.cuda_detection import will_use_cuda
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.sglang.generate_stream import SglangAddress


@dataclass(frozen=True)
class SglangLaunchConfig:
    """The startup message to the SGLang process."""

    engine_args: EngineArgs  # Its device must not be "auto".
    sglang_args: Sequence[str]  # The user's --sglang-args.
    scratch_directory: str  # TMPDIR for SGLang, which never removes its socket files.


@dataclass(frozen=True)
class SglangReadyMessage:
    """Reports that SGLang accepts requests at `address`. Its string form is the startup log line."""

    model_name: str
    device_name: str
    address: SglangAddress
    max_running_requests: int  # Over all data-parallel workers.

    def __str__(self) -> str:
        return f"{self.model_name} runs on {self.device_name} in SGLang, at {self.address.url}"


class LocalSglangServer:
    """An `SglangServer` in a child process, which is restarted with a new port and API key if it dies."""

    def __init__(self, engine_args: EngineArgs, sglang_args: Sequence[str]) -> None:
        environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}
        if not will_use_cuda(engine_args.device):  # Every SGLang process would warn of the features that a CPU lacks.
            environment |= {"SGLANG_USE_CPU_ENGINE": "1", "PYTHONWARNINGS": "ignore::UserWarning"}
        self._engine_args = engine_args
        self._device_name = engine_args.device
        self._scratch_directory = TemporaryDirectory(prefix="longread-")
        launch_config = SglangLaunchConfig(engine_args, sglang_args, self._scratch_directory.name)
        self._supervisor: ProcessSupervisor[SglangReadyMessage] = ProcessSupervisor(
            ProcessSpec("SGLang", "longread_backends.sglang.process", environment, launch_config)
        )

    async def start(self) -> int:
        """Launch SGLang, wait until it is ready, and return its `max_running_requests`."""
        ready_message = await self._supervisor.start()
        self._device_name = ready_message.device_name
        return ready_message.max_running_requests

    def describe_device(self) -> str:
        args = self._engine_args
        return f"{self._device_name} in SGLang, with dtype {args.dtype} and attention {args.attention_backend}"

    async def get_address(self) -> SglangAddress:
        """Return the address, after any restart in progress. Raises BackendError if SGLang is not running."""
        _, ready_message = await self._supervisor.get_running_process()
        return ready_message.address

    def is_healthy(self) -> bool:
        return self._supervisor.is_alive

    async def aclose(self) -> None:
        await self._supervisor.aclose()
        self._scratch_directory.cleanup()
