"""Rejection of invalid pickled checkpoints."""

import os

import pytest
import torch

from longread_backends.models import conversion
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.errors import ModelError


class DirectoryCreatingPayload:
    """An object that creates the directory `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


@pytest.mark.parametrize(
    ("build_content", "error_pattern"),
    [
        (lambda marker_path: {"charset": DirectoryCreatingPayload(marker_path)}, "would execute code"),
        (lambda _: {}, "has no encoder_state_dict"),
    ],
)
def test_invalid_pickle_is_rejected_without_executing_code(tmp_path, monkeypatch, build_content, error_pattern):
    monkeypatch.setattr(conversion, "user_cache_path", lambda name: tmp_path / name)
    marker_path = tmp_path / "marker"
    torch.save(build_content(marker_path), tmp_path / "model.pt")
    with pytest.raises(ModelError, match=error_pattern):
        resolve_checkpoint(str(tmp_path / "model.pt"))
    assert not marker_path.exists()
    assert not any((tmp_path / "longread").iterdir())
