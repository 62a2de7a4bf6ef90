"""How the Makefile finds its interpreters, and what it pins."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def environment(tmp_path):
    """A PATH that starts with a shim of Python 3.99 that refuses to run, and a uv that cannot download."""
    write_script(tmp_path / "shims/python3.99", "echo 'pyenv: python3.99: command not found' >&2; exit 127")
    write_script(tmp_path / "shims/uv", '[ "$1" = --version ]')
    return {"PATH": f"{tmp_path / 'shims'}:{tmp_path / 'bin'}:{os.defpath}", "PYENV_ROOT": str(tmp_path / "pyenv")}


def find_python(environment):
    return subprocess.run(
        [REPOSITORY_ROOT / "scripts/find-python", "3.99", "uv"], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("location", ["bin/python3.99", "pyenv/versions/3.99.1/bin/python"])
def test_installed_python_is_found_behind_a_shim_that_refuses_to_run(environment, tmp_path, location):
    write_script(tmp_path / location, f'exec "{sys.executable}" "$@"')
    assert find_python(environment).stdout == f"{sys.executable}\n"


def test_python_that_is_not_installed_is_downloaded(environment, tmp_path):
    write_script(tmp_path / "shims/uv", '[ "$2" = install ] || echo /downloaded/python')
    assert find_python(environment).stdout == "/downloaded/python\n"


@pytest.mark.parametrize(("variables", "expected_status"), [({}, 0), ({"CI": "1"}, 2)])
def test_missing_python_for_sglang_is_an_error_only_in_ci(environment, tmp_path, variables, expected_status):
    for name in ("Makefile", ".python-version", "pyproject.toml", "requirements", "scripts"):
        (tmp_path / name).symlink_to(REPOSITORY_ROOT / name)
    (tmp_path / ".venv-sglang/bin").mkdir(parents=True)  # of an older Python
    command = [shutil.which("make"), ".venv-sglang/ready", "SGLANG_PYTHON_VERSION=3.99"]
    result = subprocess.run(command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / ".venv-sglang").exists()) == (expected_status, False)
    assert "Python 3.99 is not installed" in result.stderr


@pytest.mark.parametrize("extra", ["dev", "sglang"])
def test_pins_satisfy_pyproject_and_name_no_index(extra):
    text = (REPOSITORY_ROOT / "requirements" / f"{extra}.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))
    assert not re.search(r"://|^-", text, re.MULTILINE)
    for requirement in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]):
        assert requirement.name == "longread" or pins[requirement.name] in requirement.specifier
