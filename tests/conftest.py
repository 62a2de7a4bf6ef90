"""Shared fixtures. None imports the front end, so the GPU tests run where its dependencies are missing."""

import os

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import HealthCheck, settings

from bench.models import random_granite, random_kosmos, random_unlimited
from bench.models.reference_dan import ReferenceDan
from longread_backends.models import conversion, load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from tests.support import GRANITE_MODEL_ID, REPOSITORY_ROOT, docowl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

os.environ["USE_HUB_KERNELS"] = "0"  # the oracle is transformers' own code, with nothing fetched
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share expensive fixtures in one xdist worker: those of a file, or all on the SGLang fleet."""
    for item in items:
        scope = item.path.parent if item.path.parent.name == "fleet" else item.path
        item.add_marker(pytest.mark.xdist_group(str(scope.relative_to(REPOSITORY_ROOT))))


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LONGREAD_")]:
            patch.delenv(name)
        patch.setenv("LONGREAD_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("HF_HOME", HF_HOME)  # downloaded models stay where they are
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_granite_checkpoint(tmp_path_factory):
    """Random weights, in granite-docling's layout."""
    return resolve_checkpoint(str(random_granite.save_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture(scope="session")
def tiny_unlimited_checkpoint(tmp_path_factory):
    """Random weights, in Unlimited-OCR's released layout."""
    return random_unlimited.save_tiny_checkpoint(tmp_path_factory.mktemp("unlimited"))


@pytest.fixture(scope="session")
def unlimited_processor(tiny_unlimited_checkpoint):
    return load_processor(tiny_unlimited_checkpoint)


@pytest.fixture(scope="session")
def granite_checkpoint():
    return resolve_checkpoint(GRANITE_MODEL_ID)


@pytest.fixture(scope="session")
def granite_processor(granite_checkpoint):
    return load_processor(granite_checkpoint)


@pytest.fixture(scope="session")
def tiny_kosmos_checkpoint(tmp_path_factory):
    return resolve_checkpoint(str(random_kosmos.save_tiny_checkpoint(tmp_path_factory.mktemp("kosmos-chat"))))


@pytest.fixture(scope="session")
def tiny_docowl_checkpoint(tmp_path_factory):
    return resolve_checkpoint(str(docowl.save_tiny_checkpoint(tmp_path_factory.mktemp("docowl"))))


@pytest.fixture(scope="session")
def reference_dan():
    return ReferenceDan(layer_count=2)


@pytest.fixture(scope="session")
def tiny_dan_checkpoint(reference_dan, tmp_path_factory):
    """A random DAN checkpoint, named after its pickle file and converted outside the user's cache directory."""
    directory = tmp_path_factory.mktemp("dan")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "user_cache_path", lambda name: directory / name)
        return resolve_checkpoint(str(reference_dan.save_checkpoint(directory / "dan_rimes_page.pt")))
