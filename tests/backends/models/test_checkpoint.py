"""Checkpoint resolution, downloads and strict weight loading."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from longread_backends.model_executor.loading import load_multimodal_model
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.errors import ModelError
from longread_kernels.reference import ReferenceOperators

NORM_WEIGHT_NAME = "model.text_model.norm.weight"


@pytest.fixture
def model_directory(tiny_granite_checkpoint, tmp_path):
    return shutil.copytree(tiny_granite_checkpoint.directory, tmp_path / "model")


@pytest.mark.parametrize(
    ("tensor_overrides", "error_pattern"),
    [
        ({NORM_WEIGHT_NAME: None}, f"lacks the tensor {NORM_WEIGHT_NAME}"),
        ({NORM_WEIGHT_NAME: torch.zeros(3)}, r"has the shape \(3,\), not \(48,\)"),
        ({"extra": torch.zeros(3)}, "unexpected tensors: extra"),
    ],
)
def test_missing_misshapen_or_unexpected_tensor_raises_model_error(model_directory, tensor_overrides, error_pattern):
    weights_path = model_directory / "model.safetensors"
    tensors = load_file(weights_path) | tensor_overrides
    modified_path = model_directory / "modified"
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, modified_path)
    modified_path.replace(weights_path)
    ops = ReferenceOperators(torch.device("cpu"), torch.float32)
    with pytest.raises(ModelError, match=error_pattern):
        load_multimodal_model(resolve_checkpoint(str(model_directory)), ops)


@pytest.mark.parametrize(
    ("filename", "content", "error_pattern"),
    [
        ("config.json", json.dumps({"model_type": "bert"}), "of type bert"),
        ("config.json", "{", "not valid JSON"),
        ("tokenizer.json", "{}", "cannot be read"),
        ("model.safetensors", None, "has no model.safetensors"),
    ],
)
def test_invalid_or_missing_file_raises_model_error_with_cause(model_directory, filename, content, error_pattern):
    (model_directory / filename).unlink()
    if content:
        (model_directory / filename).write_text(content)
    with pytest.raises(ModelError, match=error_pattern):
        load_processor(resolve_checkpoint(str(model_directory)))


@pytest.mark.parametrize("fixture_name", ["tiny_granite_checkpoint", "tiny_unlimited_checkpoint"])
def test_weights_download_from_mirror_that_reports_missing_files_as_generic_errors(
    request, tmp_path, monkeypatch, fixture_name
):
    mirror_directory = request.getfixturevalue(fixture_name).directory

    def download_from_mirror(repo_id, filename, revision):
        if not (mirror_directory / filename).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("404")
        return shutil.copy(mirror_directory / filename, tmp_path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_from_mirror)
    load_processor(resolve_checkpoint("someone/model"))
    expected_filenames = [path.name for path in mirror_directory.glob("*.safetensors")]
    assert [path.name for path in tmp_path.glob("*.safetensors")] == expected_filenames


def test_unreadable_file_is_not_reported_as_missing(tmp_path):
    (tmp_path / "config.json").symlink_to("config.json")
    with pytest.raises(ModelError, match=r"config\.json of the model .* cannot be opened: Too many levels"):
        resolve_checkpoint(str(tmp_path)).read_json("config.json")
