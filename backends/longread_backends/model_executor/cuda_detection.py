"""Detection of a CUDA GPU without importing torch into this process."""

import ctypes
import subprocess
import sys


def will_use_cuda(device: str) -> bool:
    """Return whether `device` resolves to a CUDA GPU. For "auto", this may query torch in a subprocess."""
    if device != "auto":
        return device.startswith("cuda")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # Without a driver, skip the seconds that torch takes to import.
        return False
    probe_script = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-Pc", probe_script], capture_output=True).returncode == 0
