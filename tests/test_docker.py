"""Checks of `docker/` that need no container engine."""

import re
import shutil
import subprocess
import tomllib

import pytest
import yaml
from uv import find_uv_bin

from longread.common.settings import ServerSettings
from longread_backends.sglang import SUPPORTED_SGLANG_VERSION
from tests.support import REPOSITORY_ROOT

SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker" / "compose.yaml").read_text())["services"]


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_image_has_a_user_a_health_check_a_volume_and_settings_that_exist(name):
    text = (REPOSITORY_ROOT / "docker" / f"Dockerfile.{name}").read_text()
    assert re.findall(r"^(USER 10001|VOLUME /models|HEALTHCHECK)", text, re.M) == [
        "USER 10001",
        "VOLUME /models",
        "HEALTHCHECK",
    ]
    settings = {key.lower(): value for key, value in re.findall(r"LONGREAD_(\w+)=(\S+)", text)}
    assert ServerSettings.from_options(settings).host == "0.0.0.0"


def test_compose_publishes_only_the_front_end_and_grafana_and_routes_to_every_worker():
    published = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert published == ["127.0.0.1:8000:8000", "127.0.0.1:3000:3000"]
    routed = {re.search(r"//(.*):", word)[1] for word in SERVICES["router"]["command"] if "//" in word}
    assert routed == set(SERVICES["router"]["depends_on"]) == {name for name in SERVICES if "worker" in name}


def test_extra_pins_the_tested_release():
    extras = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"sglang=={SUPPORTED_SGLANG_VERSION}" in extras["sglang"]


@pytest.mark.slow
def test_build_context_holds_all_that_the_package_needs(tmp_path):
    for included_path in re.findall(r"^!(.*)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.M):
        (tmp_path / included_path).parent.mkdir(exist_ok=True)
        copy = shutil.copytree if (REPOSITORY_ROOT / included_path).is_dir() else shutil.copy
        copy(REPOSITORY_ROOT / included_path, tmp_path / included_path)
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir=."], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert b"longread/sample/sample.pdf" in wheel.read_bytes()


def test_cpu_image_has_the_projects_python_version():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{version}-" in (REPOSITORY_ROOT / "docker" / "Dockerfile.cpu").read_text()
