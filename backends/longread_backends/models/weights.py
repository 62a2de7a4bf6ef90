"""Strict weight loading: each tensor is loaded exactly once, by name and with its shape checked."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.protocol.errors import ModelError

_MAX_TENSOR_NAMES_IN_ERROR = 8
_MAX_SUGGESTED_TENSOR_NAMES = 3


class NormParams(NamedTuple):
    """The parameters of `Operators.apply_norm`. A `bias` of None selects RMSNorm instead of LayerNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class CheckpointWeights:
    """A loader for the safetensors files of `checkpoint` that tracks which tensors have not been loaded yet."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._model_name = checkpoint.name
        self._device = device
        self._unloaded_tensor_paths: dict[str, Path] = {}
        for path in checkpoint.fetch_weight_files():
            with safe_open(path, "pt") as file:
                self._unloaded_tensor_paths |= dict.fromkeys(file.keys(), path)

    def load_tensors(self, names: Sequence[str], *shape: int) -> list[Tensor]:
        """Return the tensors called `names` on the CPU, in the checkpoint's dtype.

        Raise `ModelError` if one is missing, was already loaded, or does not have `shape`.
        """
        tensors: list[Tensor] = []
        for path, names_in_file in groupby(names, self._pop_tensor_path):
            # The memory map is released with its tensors, so the whole file is never resident with the packed weights.
            with safe_open(path, "pt") as file:
                tensors += map(file.get_tensor, names_in_file)
        for name, tensor in zip(names, tensors, strict=True):
            actual_shape = tuple(tensor.shape)
            if actual_shape != shape:
                raise ModelError(f"In the model {self._model_name}, {name} has the shape {actual_shape}, not {shape}.")
        return tensors

    def load_tensor(self, name: str, *shape: int) -> Tensor:
        """Return the tensor `name`, which must have `shape`, on the CPU in the checkpoint's dtype."""
        return self.load_tensors([name], *shape)[0]

    def load_float32_tensor(self, name: str, *shape: int) -> Tensor:
        """Return a float32 copy of the tensor `name`, which must have `shape`, on the model's device."""
        return self.load_tensor(name, *shape).to(self._device, torch.float32, copy=True)

    def load_linear(self, prefix: str, out_features: int, in_features: int) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the linear layer `prefix`, on the CPU."""
        weight = self.load_tensor(f"{prefix}.weight", out_features, in_features)
        bias = self.load_tensor(f"{prefix}.bias", out_features)
        return weight, bias

    def load_fused_linear(self, prefixes: Iterable[str], out_features: int, in_features: int) -> tuple[Tensor, Tensor]:
        """Return the concatenated weights and biases of the linear layers `prefixes`, each with `out_features` rows."""
        layers = (self.load_linear(prefix, out_features, in_features) for prefix in prefixes)
        weights, biases = zip(*layers, strict=True)
        return torch.cat(weights), torch.cat(biases)

    def load_layer_norm(self, prefix: str, hidden_size: int, eps: float) -> NormParams:
        return NormParams(
            self.load_float32_tensor(f"{prefix}.weight", hidden_size),
            self.load_float32_tensor(f"{prefix}.bias", hidden_size),
            eps,
        )

    def load_rms_norm(self, prefix: str, hidden_size: int, eps: float) -> NormParams:
        return NormParams(self.load_float32_tensor(f"{prefix}.weight", hidden_size), None, eps)

    def discard_tensor(self, name: str) -> None:
        """Exempt the unused tensor `name` from `check_all_loaded`. The checkpoint does not have to contain it."""
        self._unloaded_tensor_paths.pop(name, None)

    def check_all_loaded(self) -> None:
        """Raise `ModelError` if the checkpoint has tensors that were neither loaded nor discarded."""
        if names := sorted(self._unloaded_tensor_paths):
            listed_names = ", ".join(names[:_MAX_TENSOR_NAMES_IN_ERROR])
            omitted_count = len(names) - _MAX_TENSOR_NAMES_IN_ERROR
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            raise ModelError(f"The model {self._model_name} has unexpected tensors: {listed_names}{suffix}.")

    def _pop_tensor_path(self, name: str) -> Path:
        """Mark the tensor `name` as loaded and return its file's path. Raise `ModelError` if it is not available."""
        if name not in self._unloaded_tensor_paths:
            similar_names = get_close_matches(name, self._unloaded_tensor_paths, n=_MAX_SUGGESTED_TENSOR_NAMES)
            hint = f"; its nearest names are {', '.join(similar_names)}" if similar_names else ""
            raise ModelError(f"The model {self._model_name} lacks the tensor {name}{hint}.")
        return self._unloaded_tensor_paths.pop(name)
