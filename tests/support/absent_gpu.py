"""Run Triton's compiler for a GPU target on a machine that has no GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.support import REPOSITORY_ROOT

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not built for this system")


def install_stub_driver(compute_capability):
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", compute_capability, 32)
    methods = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**methods))


def run_without_interpreter(module, *arguments):
    """Return the module's output. Triton compiles or interprets for a whole process, so it gets one of its own."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    command = [sys.executable, "-W", "error::UserWarning", "-m", module, *map(str, arguments)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
