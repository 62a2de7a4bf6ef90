"""The entry points that SGLang calls in each of its processes. Only `--attention-backend rswa` changes its behavior."""

import os
import sys

from longread_backends.sglang import check_sglang_version

RSWA_BACKEND_NAME = "rswa"


def prepare_platform() -> None:
    """Prepare SGLang's kernel imports. This is a platform entry point that returns no platform.

    SGLang calls it during its own import, before it imports its kernels.
    """
    if any(argument.rpartition("=")[2] == RSWA_BACKEND_NAME for argument in sys.argv):
        os.environ.setdefault("SGLANG_ENABLE_JIT_DEEPGEMM", "0")  # It is unused, and its import needs the CUDA toolkit.
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        from longread_backends.sglang.plugin.cpu import install_sgl_kernel_stub

        install_sgl_kernel_stub()


def register_plugin() -> None:
    """Check SGLang's version, and register the rswa backend's classes and hooks."""
    check_sglang_version()
    from longread_backends.sglang.plugin import registry

    registry.register_extensions()
