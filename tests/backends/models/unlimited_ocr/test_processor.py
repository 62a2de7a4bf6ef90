"""Image preprocessing, prompts and checkpoint loading for Unlimited-OCR."""

import json
import math
import shutil

import numpy as np
import pymupdf
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from bench import CORPUS_DIRECTORY, UNLIMITED_OCR_DIRECTORY, pages, recordings
from bench.models import random_unlimited, reference_unlimited, upstream_pixels
from longread.documents.input_document import InputDocument
from longread.workers.messages import RenderPage
from longread.workers.process import RenderWorker
from longread_backends.model_executor.loading import load_multimodal_model
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.errors import ModelError
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_kernels.cpu import CpuOperators
from tests.support import SAMPLE_PDF_PATH, needs_corpus, needs_recordings, parity
from tests.support.engines import EngineHarness, collect_token_ids

PAGE_SIZES = [(612, 792), (595.276, 841.89), (595, 842), (720, 405), (500, 706)]  # In points.


@pytest.fixture
def base_image_processor(unlimited_processor):
    return unlimited_processor.multi_page_config.image_processor


def assert_images_close(actual_images, expected_images):
    """Allow small pixel differences, because Pillow and torchvision round their filter weights differently."""
    assert [image.shape for image in actual_images] == [image.shape for image in expected_images]
    for actual, expected in zip(actual_images, expected_images, strict=True):
        difference = np.abs(actual.astype(int) - expected)
        assert difference.max() <= 2
        assert difference.mean() < 0.01


def save_sample_page(path, page_size):
    """Write the sample PDF's first page to `path`, scaled to `page_size` in points, and return `path`."""
    document = pymupdf.open()
    page = document.new_page(width=page_size[0], height=page_size[1])
    page.show_pdf_page(page.rect, pymupdf.open(SAMPLE_PDF_PATH), 0)
    document.save(path)
    return path


def render_first_page(path, image_processor):
    return RenderWorker().handle_request(RenderPage(InputDocument(path, None), 1, image_processor)).images


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("size", [(640, 200), (641, 641), (1700, 2200), (1654, 2339), (3000, 90), (791, 1024)])
def test_pixels_and_prompt_match_transformers(
    tiny_unlimited_checkpoint, unlimited_processor, base_image_processor, size, tiled
):
    page = parity.create_noise_image(size)
    expected_inputs = reference_unlimited.prepare_inputs(tiny_unlimited_checkpoint, [page], tiled=tiled)
    image_processor = unlimited_processor.image_processor if tiled else base_image_processor
    images = image_processor.preprocess_image(page)
    assert_images_close(images, parity.extract_images(expected_inputs))
    assert list(unlimited_processor.build_ocr_prompt(images)) == expected_inputs["input_ids"][0].tolist()


@pytest.mark.parametrize("size", [(789, 1024), (791, 1024), (1024, 725), (2550, 3300), (2480, 3509), (300, 200)])
def test_base_image_equals_upstream(base_image_processor, size):
    """If the total padding is 3 modulo 4, transformers offsets the page one pixel further left or up than upstream."""
    (base_image,) = base_image_processor.preprocess_image(parity.create_noise_image(size))
    assert np.array_equal(base_image, upstream_pixels.pad_to_base_image(parity.create_noise_image(size)))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_gundam_images_of_pdf_match_300_dpi_raster(tiny_unlimited_checkpoint, unlimited_processor, tmp_path, page_size):
    path = save_sample_page(tmp_path / "page.pdf", page_size)
    raster = upstream_pixels.rasterize_at_300_dpi(path, 1)
    tiled_image, base_image = render_first_page(path, unlimited_processor.image_processor)
    expected_inputs = reference_unlimited.prepare_inputs(tiny_unlimited_checkpoint, [raster], tiled=True)
    column_count, row_count = expected_inputs["patches_grid"][0]
    assert np.array_equal(tiled_image, raster.resize((640 * column_count, 640 * row_count)))  # Upstream uses Pillow.
    assert np.array_equal(base_image, upstream_pixels.pad_to_base_image(raster))


@pytest.mark.parametrize("page_size", [*PAGE_SIZES, (1182.79, 1921.26)])
def test_base_image_of_pdf_has_upstream_padding_and_at_least_35_db_psnr(base_image_processor, tmp_path, page_size):
    path = save_sample_page(tmp_path / "page.pdf", page_size)
    (base_image,) = render_first_page(path, base_image_processor)
    expected_image = upstream_pixels.render_upstream_base_image(path, 1)
    for axes in ((0, 2), (1, 2)):
        assert np.array_equal((base_image == 127).all(axes), (expected_image == 127).all(axes))
    assert upstream_pixels.compute_psnr(base_image, expected_image) >= 35


@needs_corpus
@pytest.mark.parametrize(("name", "page_number"), pages.list_pages(pages.BORN_DIGITAL_PAGES))
def test_base_image_of_corpus_page_has_at_least_35_db_psnr(base_image_processor, name, page_number):
    (base_image,) = pages.render_corpus_page((name, page_number), base_image_processor).images
    expected_image = upstream_pixels.render_upstream_base_image(CORPUS_DIRECTORY / name, page_number)
    assert upstream_pixels.compute_psnr(base_image, expected_image) >= 35


def test_unlimited_ocr_2_is_rejected_before_weights_are_fetched(tiny_unlimited_checkpoint, tmp_path):
    config = tiny_unlimited_checkpoint.read_json("config.json")
    config["sparse_attention_config"] = {"training_stage": "dash"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="is Unlimited-OCR-2"):
        load_processor(resolve_checkpoint(str(tmp_path)))


@needs_recordings
def test_released_unlimited_ocr_2_config_is_rejected():
    with pytest.raises(ModelError, match="is Unlimited-OCR-2"):
        load_processor(resolve_checkpoint(str(UNLIMITED_OCR_DIRECTORY.with_name("unlimited-ocr-2"))))


@pytest.mark.parametrize("page_size", [(3, 3), (14400, 14400), (14400, 1)])
def test_render_size_is_clamped_for_extreme_page_sizes(unlimited_processor, page_size):
    render_size = unlimited_processor.image_processor.get_render_size(*page_size)
    assert min(render_size) >= 1
    assert 1024 <= max(render_size) <= 5120


@needs_recordings
def test_released_tokenizer_produces_recorded_prompts():
    checkpoint = resolve_checkpoint(str(UNLIMITED_OCR_DIRECTORY / "checkpoint"))
    processor = recordings.load_released_processor()
    page = Image.new("RGB", (2481, 3508))
    two_page_prompt = processor.build_ocr_prompt(processor.multi_page_config.image_processor.preprocess_image(page) * 2)
    gundam_prompt = processor.build_ocr_prompt(processor.image_processor.preprocess_image(page))
    assert two_page_prompt == (0, *[128815] * 546, 37460, 4366, 76466, 16)
    assert gundam_prompt == (0, *[128815] * 2733, 34030, 76466, 16)
    expected_inputs = reference_unlimited.prepare_inputs(checkpoint, [page] * 2, tiled=False)
    assert list(two_page_prompt) == expected_inputs["input_ids"][0].tolist()
    assert (processor.window, processor.max_model_len, processor.stop_token_ids) == (128, 32768, {1})


@needs_recordings
def test_random_checkpoint_has_released_tensor_names_and_total_size():
    tensor_index = json.loads((UNLIMITED_OCR_DIRECTORY / "tensor-index.json").read_text())
    config = json.loads((UNLIMITED_OCR_DIRECTORY / "checkpoint" / "config.json").read_text())
    shapes = dict(random_unlimited.iter_tensor_shapes(config))
    assert shapes.keys() == tensor_index["weight_map"].keys()
    assert 2 * sum(map(math.prod, shapes.values())) == tensor_index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("modify_tensors", "error_pattern"),
    [
        (lambda tensors: tensors.pop("model.layers.2.mlp.experts.7.up_proj.weight"), "lacks the tensor .*experts.7.up"),
        (
            lambda tensors: tensors.update({"model.view_separator": tensors.pop("model.view_seperator")}),
            "lacks the tensor model.view_seperator; its nearest names are model.view_separator",
        ),
        (lambda tensors: tensors.update(a=torch.ones(1), b=torch.ones(1)), "unexpected tensors: a, b"),
        (lambda tensors: tensors.update({"model.image_newline": torch.ones(5)}), r"image_newline has the shape \(5,\)"),
    ],
)
def test_error_names_missing_unexpected_or_misshapen_tensor(
    tiny_unlimited_checkpoint, tmp_path, modify_tensors, error_pattern
):
    model_directory = shutil.copytree(tiny_unlimited_checkpoint.directory, tmp_path / "model")
    tensors = load_file(tiny_unlimited_checkpoint.directory / random_unlimited.SHARD_FILENAME)
    modify_tensors(tensors)
    save_file(tensors, model_directory / random_unlimited.SHARD_FILENAME)
    with pytest.raises(ModelError, match=error_pattern):
        load_multimodal_model(resolve_checkpoint(str(model_directory)), CpuOperators(torch.float32, 2))


def test_sharded_checkpoint_saved_by_transformers_generates_same_tokens(
    tiny_unlimited_checkpoint, unlimited_processor, base_image_processor, tmp_path
):
    reference_unlimited.load_model(tiny_unlimited_checkpoint).save_pretrained(tmp_path, max_shard_size="400KB")
    shutil.copy(tiny_unlimited_checkpoint.fetch_file("tokenizer.json"), tmp_path)
    sharded_checkpoint = resolve_checkpoint(str(tmp_path))
    images = base_image_processor.preprocess_image(parity.create_noise_image((300, 400)))
    request = GenerationRequest(unlimited_processor.build_ocr_prompt(images), SamplingParams(20), images)
    original_chunks, sharded_chunks = (
        EngineHarness(checkpoint, CpuOperators(torch.float32, 2)).run_requests([request])[0]
        for checkpoint in (tiny_unlimited_checkpoint, sharded_checkpoint)
    )
    assert len(sharded_checkpoint.fetch_weight_files()) > 1
    assert load_processor(sharded_checkpoint).window == 16
    assert collect_token_ids(original_chunks) == collect_token_ids(sharded_chunks)
