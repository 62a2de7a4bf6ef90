"""Installed outside the checkout, with only the run-time dependencies."""

import os
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support import REPOSITORY_ROOT, SAMPLE_PDF_PATH


def create_environment(python, directory):
    subprocess.run([python, "-m", "venv", directory], cwd=directory, check=True)
    return directory / "bin"


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    yield create_environment(sys.executable, directory)
    shutil.rmtree(directory)  # 6 GB


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_reads_a_file_and_its_sample(bin_directory, tmp_path, source):
    def run_program(name, *arguments):
        command = [bin_directory / name, *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    package = f"git+{REPOSITORY_ROOT.as_uri()}"
    if source == "wheel":
        run_program("pip", "wheel", "--quiet", "--no-deps", REPOSITORY_ROOT)
        (package,) = tmp_path.glob("*.whl")
    run_program("pip", "install", "--quiet", "--no-compile", package)
    assert b"Measuring Gravity with a Pendulum" in run_program("longread", "ocr", SAMPLE_PDF_PATH, "--pages=1")
    assert b"reads the sample correctly" in run_program("longread", "check")
    run_program("pip", "uninstall", "--quiet", "--yes", "longread")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_make_install_installs_the_command(tmp_path):
    environment = os.environ | {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path)}
    subprocess.run(["make", "install"], cwd=REPOSITORY_ROOT, env=environment, check=True)
    markdown = subprocess.check_output([tmp_path / "longread", "ocr", SAMPLE_PDF_PATH, "--pages=1"], cwd=tmp_path)
    assert b"Measuring Gravity with a Pendulum" in markdown


@pytest.mark.slow
def test_pip_on_python_3_15_refuses_and_names_the_version(tmp_path):
    search = subprocess.run(
        [REPOSITORY_ROOT / "scripts/find-python", "3.15", find_uv_bin()], capture_output=True, text=True
    )
    if search.returncode:
        pytest.skip("needs Python 3.15")
    pip = create_environment(search.stdout.strip(), tmp_path) / "pip"
    result = subprocess.run([pip, "install", REPOSITORY_ROOT], capture_output=True, text=True)
    assert (result.returncode, "Collecting" in result.stdout) == (1, False)
    assert "requires a different Python: 3.15" in result.stderr
