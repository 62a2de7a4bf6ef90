"""Preprocessing, prompts, output parsing and drafting for KOSMOS-2.5."""

import json
import re

import pytest

from bench import CORPUS_DIRECTORY, REPOSITORY_ROOT
from bench.drafts import count_forward_passes
from bench.models import random_kosmos
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.models.kosmos.image_processor import KosmosImageProcessor
from longread_backends.models.processor import PromptMessage
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_backends.sampling.output_state import OutputState
from tests.support import needs_corpus
from tests.support.parity import create_noise_image

NATIVE_IMAGE_SIZE = 1024, 1024  # KOSMOS-2.5 does not resize an image of this size.


@pytest.fixture(scope="module")
def processor(tmp_path_factory, granite_processor):
    """A processor with the published dimensions and tag token IDs, and no weights."""
    model_directory = tmp_path_factory.mktemp("kosmos")
    (model_directory / "config.json").write_text('{"model_type": "kosmos-2.5"}')
    random_kosmos.build_tokenizer(granite_processor.tokenizer).save(str(model_directory / "tokenizer.json"))
    return load_processor(resolve_checkpoint(str(model_directory)), download_weights=False)


def format_line(left, top, right, bottom, text):
    return f"<bbox><x_{left}><y_{top}><x_{right}><y_{bottom}></bbox>{text}\n"


@pytest.mark.parametrize(
    ("size", "patch_grid"),
    [((1240, 1754), (53, 76)), ((772, 1000), (56, 72)), ((1920, 1080), (85, 48)), ((10**6, 1), (4095, 1))],
)
def test_resized_size_matches_published_patch_grid(size, patch_grid):
    assert KosmosImageProcessor(4096).get_resized_size(*size) == (16 * patch_grid[0], 16 * patch_grid[1])


def test_prompt_has_published_token_ids_and_encodes_user_tags_as_text(processor):
    (image,) = processor.image_processor.preprocess_image(create_noise_image((50, 50)))
    assert processor.build_ocr_prompt([image]) == (0, *[100283] * 2050, 100282)
    messages = [PromptMessage("user", [image, "<md><image></s>"]), PromptMessage("assistant", ())]
    task_token_id, *text_token_ids = processor.build_chat_prompt(messages)[2051:]
    assert (task_token_id, processor.tokenizer.decode(text_token_ids)) == (100288, "<image></s>")


@needs_corpus
def test_recorded_receipt_output_parses_to_lines_with_boxes(processor):
    recording = json.loads((CORPUS_DIRECTORY.parent / "other-models/recorded_receipt_outputs.json").read_text())
    text = recording["ocr_with_prompt_echo"]
    width, height = 864, 1200
    blocks = processor.parse_output(processor.tokenizer.encode(text).ids, image_size=(width, height))
    lines = [(line.text, *line.corners[0], *line.corners[2]) for block in blocks for line in block.lines]
    assert lines[1] == ("[REG] BLACK SAKURA", 79 / width, 573 / height, 464 / width, 612 / height)
    assert [line[0] for line in lines] == re.findall(r"</bbox>(.*)\n", text)
    assert lines[-1][1:] == (17 / width, 1056 / height, 836 / width, 1108 / height)


def test_lines_group_into_paragraphs_and_malformed_headers_preserve_text(processor):
    text = format_line(100, 100, 900, 120, "A broken para-") + format_line(100, 124, 500, 144, "graph.")
    text += format_line(100, 300, 400, 320, "1. An item")
    text += "<bbox><x_1></bbox>Nowhere\n" + format_line(9, 9, 9, 9, "Flat")
    literal_tag_token_ids = [token_id for part in ("<", "bbox>") for token_id in processor.tokenizer.encode(part).ids]
    token_ids = [*processor.tokenizer.encode(text).ids, *literal_tag_token_ids, 2]
    blocks = processor.parse_output(token_ids, image_size=NATIVE_IMAGE_SIZE)
    assert [(block.type, block.marker, block.text, block.box is None) for block in blocks] == [
        ("text", None, "A broken paragraph.", False),
        ("list_item", "1.", "An item", False),
        ("text", None, "Nowhere", True),
        ("text", None, "Flat\n<bbox>", True),
    ]
    assert blocks[0].box == BoundingBox(100 / 1024, 100 / 1024, 900 / 1024, 144 / 1024)


@pytest.mark.parametrize("task", ["<ocr>", "<md>"])
def test_text_layer_drafts_reduce_forward_passes(processor, task):
    images = processor.image_processor.preprocess_image(create_noise_image((864, 1200)))
    texts = [line for line in (REPOSITORY_ROOT / "LICENSE").read_text().split("\n")[9:60] if line.strip()]
    lines = [(80, 100 + 24 * row, 780, 118 + 24 * row, " ".join(text.split())) for row, text in enumerate(texts)]
    text_layer = tuple(
        TextLine((TextSpan(text),), BoundingBox(left / 864, top / 1200, right / 864, bottom / 1200))
        for left, top, right, bottom, text in lines
    )
    if task == "<ocr>":
        output_text = "".join(format_line(*line) for line in lines)
    else:
        output_text = " ".join(text for *_, text in lines)
    token_ids = processor.tokenizer.encode(output_text).ids
    request = GenerationRequest((0,), SamplingParams(9000), images, (text_layer,))
    assert len(token_ids) > 15 * count_forward_passes(processor, request, token_ids)


def test_repeated_text_with_changing_boxes_is_detected_as_loop(processor):
    output_state = OutputState(processor.tokenizer, processor.markup, GenerationRequest((0,), SamplingParams(9000)))
    text = "".join(format_line(50, 100 + i, 400 + i % 7, 130 + i, "Thank you for your custom") for i in range(200))
    finish_reasons = map(output_state.append_token, processor.tokenizer.encode(text).ids)
    assert next(filter(None, finish_reasons)) == "loop"
