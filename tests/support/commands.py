"""Run the CLI as a subprocess."""

import subprocess
import sys


def run_cli(*arguments):
    """Return the exit code, stdout and stderr."""
    command = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "longread", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True)
    return result.returncode, result.stdout.decode(), result.stderr.decode()
