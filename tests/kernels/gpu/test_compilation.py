"""Compilation of the Triton kernels for sm_80 and sm_90, which needs no GPU."""

import re

import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.absent_gpu import needs_triton, run_without_interpreter

GPU_KERNEL_DIRECTORY = REPOSITORY_ROOT / "kernels" / "longread_kernels" / "gpu"
KERNEL_LAUNCH_PATTERN = re.compile(r"\b(_\w+)\[")  # `_name[grid](...)`


@needs_triton
@pytest.mark.parametrize("compute_capability", [80, 90])
def test_every_triton_kernel_compiles(compute_capability):
    output = run_without_interpreter("tests.kernels.gpu.compile_kernels", compute_capability)
    compiled_names = {line.split()[0] for line in output.splitlines()}
    sources = "".join(path.read_text() for path in GPU_KERNEL_DIRECTORY.glob("*.py"))
    assert compiled_names == set(KERNEL_LAUNCH_PATTERN.findall(sources))
