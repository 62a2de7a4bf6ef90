"""The SGLang servers and reference implementations that the tests of this package share."""

from contextlib import ExitStack

import pytest

from bench import concurrency
from bench.sglang_servers import STOCK_SGLANG_MODULE, start_sglang_process
from longread_backends.model_executor.hardware import choose_operators
from tests.support.engines import EngineHarness
from tests.support.fleet import InstrumentedWorker

# Each worker's KV pool size in slots, its other arguments, and its environment. "retracting" retracts a request at
# every eleventh step. The pool of "small_pool" holds exactly eight single-page requests with drafts.
WORKER_CONFIGS = {
    "retracting": (2000, ["--chunked-prefill-size=200"], {"SGLANG_TEST_RETRACT": "1"}),
    "small_pool": (concurrency.KV_POOL_SLOT_COUNT, ["--chunked-prefill-size=450", "--disable-overlap-schedule"], {}),
}
LOGGING_ARGS = ["--log-requests", "--log-requests-level=1"]


def build_model_args(checkpoint):
    return f"--model-path={checkpoint.directory}", "--device=cpu", "--dtype=float32"


@pytest.fixture(scope="package")
def sglang_workers(tiny_unlimited_checkpoint, tmp_path_factory):
    """An `InstrumentedWorker` for each name in WORKER_CONFIGS."""
    workers = {}
    with ExitStack() as stack:
        for name, (kv_pool_slot_count, worker_args, worker_environment) in WORKER_CONFIGS.items():
            step_log_path = tmp_path_factory.mktemp(name) / "steps"
            environment = worker_environment | {"SGLANG_TEST_RETRACT_INTERVAL": "11", "OMP_NUM_THREADS": "1"}
            args = [
                *build_model_args(tiny_unlimited_checkpoint),
                f"--max-total-tokens={kv_pool_slot_count}",
                *worker_args,
                "--attention-backend=rswa",
                "--max-running-requests=16",
                *LOGGING_ARGS,
            ]
            server = stack.enter_context(
                start_sglang_process("tests.support.sglang_spy", *args, SPY_LOG=str(step_log_path), **environment)
            )
            workers[name] = InstrumentedWorker(server, kv_pool_slot_count, step_log_path)
        for worker in workers.values():
            worker.server.wait_until_ready()
        yield workers


@pytest.fixture
def _no_client_retries(caplog):
    """Fails a test in which Longread logs anything, since a resumed stream would hide what interrupted it."""
    yield
    assert not [record.message for record in caplog.get_records("call") if record.name.startswith("longread")]


@pytest.fixture(scope="package")
def retracting_worker(sglang_workers):
    return sglang_workers["retracting"]


@pytest.fixture(scope="package")
def small_pool_worker(sglang_workers):
    return sglang_workers["small_pool"]


@pytest.fixture(scope="package")
def stock_server(tiny_unlimited_checkpoint):
    """SGLang with its own model and attention, instead of the rswa backend."""
    args = *build_model_args(tiny_unlimited_checkpoint), *concurrency.STOCK_SERVER_ARGS, "--sleep-on-idle"
    with start_sglang_process(STOCK_SGLANG_MODULE, *args, TORCHDYNAMO_DISABLE="1") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="package")
def engine_harness(tiny_unlimited_checkpoint):
    return EngineHarness(tiny_unlimited_checkpoint, choose_operators("cpu", "float32"))


@pytest.fixture(scope="package")
def reference_model(tiny_unlimited_checkpoint):
    from bench.models import reference_unlimited

    return reference_unlimited.load_model(tiny_unlimited_checkpoint)
