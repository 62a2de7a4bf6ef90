"""Convert a pickled DAN checkpoint to config.json, tokenizer.json and model.safetensors.

Usage: `python -m longread_backends.models.dan.convert PICKLE_PATH OUTPUT_DIRECTORY`. Only data is unpickled, never
code. On failure, the last line of stderr is a clause that `conversion` includes in its error message.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

_SPECIAL_TOKENS = "<end>", "<start>", "<pad>"
_REQUIRED_KEYS = "encoder_state_dict", "decoder_state_dict", "charset"
# The checkpoints do not store these values, which are the same in all published models.
_FIXED_CONFIG = {"heads": 4, "window": 100, "longest_answer": 3000}


def convert_checkpoint(pickle_path: Path, output_directory: Path) -> None:
    """Write the converted files to the existing `output_directory`. Exit if `pickle_path` is not a DAN checkpoint."""
    checkpoint = _load_pickle(pickle_path)
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in checkpoint]:
        sys.exit(f"it has no {missing_keys[0]}")
    tensors = {
        f"{module}.{name.removeprefix('module.')}": tensor.contiguous().clone()
        for module in ("encoder", "decoder")
        for name, tensor in checkpoint[f"{module}_state_dict"].items()
    }
    symbols = [*map(str, checkpoint["charset"]), *_SPECIAL_TOKENS]
    if len(set(symbols)) < len(symbols):
        sys.exit("its charset has a duplicate symbol")
    tokenizer = Tokenizer(models.BPE({symbol: token_id for token_id, symbol in enumerate(symbols)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(output_directory / "tokenizer.json"))
    intermediate_size, hidden_size = tensors["decoder.att_decoder.decoder_layers.0.linear1.weight"].shape
    config = {
        "model_type": "dan",
        "symbols": len(checkpoint["charset"]),
        "layers": sum(name.endswith(".linear1.weight") for name in tensors),
        "hidden": hidden_size,
        "inner": intermediate_size,
        **_FIXED_CONFIG,
    }
    (output_directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, output_directory / "model.safetensors")


def _load_pickle(pickle_path: Path) -> Any:
    """Load `pickle_path` with `weights_only`, also allowing the NumPy scalars of its stored training metrics."""
    scalar_constructor = np.float64(0).__reduce__()[0]
    scalar_globals: list[Any] = [(scalar_constructor, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    dtype_classes = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "str")]
    try:
        with torch.serialization.safe_globals([*scalar_globals, np.dtype, *dtype_classes]):
            return torch.load(pickle_path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        sys.exit("it is corrupt, or unpickling it would execute code")


if __name__ == "__main__":
    convert_checkpoint(*map(Path, sys.argv[1:]))
