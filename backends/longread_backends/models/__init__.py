"""Model families, selected by the `model_type` in a checkpoint's config.json.

Each family is a subpackage that defines `processor.load_processor`, `processor.TOKENIZER_FILENAME`,
`network.load_model` and `network.get_decoder_config`. The two modules are imported separately, because only `network`
imports torch.
"""

from importlib import import_module
from types import ModuleType

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.errors import ModelError

_FAMILIES = {  # Maps `model_type` to the subpackage name.
    "idefics3": "granite_docling",
    "kosmos-2.5": "kosmos",
    "mplug_docowl": "docowl",
    "dan": "dan",
    "unlimited-ocr": "unlimited_ocr",
    "unlimited_ocr": "unlimited_ocr",
}


def import_family_module(checkpoint: Checkpoint, module_name: str) -> ModuleType:
    """Import `module_name` from the family of `checkpoint`. Raise `ModelError` for an unsupported `model_type`."""
    model_type = checkpoint.read_json("config.json").get("model_type")
    if model_type not in _FAMILIES:
        raise ModelError(f"The model {checkpoint.name} is of type {model_type}; Longread runs {', '.join(_FAMILIES)}.")
    return import_module(f"{__name__}.{_FAMILIES[model_type]}.{module_name}")


def load_processor(checkpoint: Checkpoint, *, download_weights: bool = True) -> ModelProcessor:
    """Return the `ModelProcessor` of `checkpoint`. Any failure is raised as `ModelError`.

    With `download_weights`, also fetch the weight files, so that the download progress bar appears in the calling
    process and not in an engine process.
    """
    try:
        processor: ModelProcessor = import_family_module(checkpoint, "processor").load_processor(checkpoint)
        if download_weights:
            checkpoint.fetch_weight_files()
    except ModelError:
        raise
    except Exception as error:  # `tokenizers` raises the base `Exception` class.
        raise ModelError(f"The files of the model {checkpoint.name} cannot be read ({error!r}).") from error
    return processor
