"""Encoding and validation of `RequestPayload`."""

import base64

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationRequest, NoRepeatNgramParams, SamplingParams
from longread_backends.sglang.payload import CompressedImage, RequestPayload

COUNTS = st.integers(1, 1 << 20)
FRACTIONS = st.floats(0, 1)
TEXT_SPANS = st.builds(TextSpan, st.text(), st.sampled_from(["", "_", "^"]), st.booleans())
BOXES = st.builds(BoundingBox, FRACTIONS, FRACTIONS, FRACTIONS, FRACTIONS)
TEXT_LINES = st.builds(TextLine, st.tuples(TEXT_SPANS), BOXES, st.booleans())
DRAFT_TEXT_LAYERS = st.none() | st.tuples(st.lists(TEXT_LINES, max_size=3).map(tuple))
SAMPLING_PARAMS = st.builds(
    SamplingParams,
    COUNTS,
    st.floats(0, 2),
    FRACTIONS,
    st.none() | st.integers(-(1 << 63), (1 << 64) - 1),
    st.frozensets(COUNTS),
    st.tuples(st.text()),
    st.none() | st.builds(NoRepeatNgramParams, COUNTS, COUNTS, st.tuples(st.text())),
)
IMAGE_SIZES = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), max_size=3)


@given(SAMPLING_PARAMS, IMAGE_SIZES, DRAFT_TEXT_LAYERS, st.none() | COUNTS)
def test_request_round_trips_through_encoding(sampling_params, image_sizes, draft_text_layers, window):
    images = tuple(np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)[::-1] for size in image_sizes)
    request = GenerationRequest((1, 2), sampling_params, images, draft_text_layers)
    payload = RequestPayload.decode(RequestPayload.from_request(request, "model", window).encode())
    decoded_request = payload.to_request([1, 2, 3])
    assert decoded_request.prompt_token_ids == (1, 2)
    assert decoded_request.sampling_params == sampling_params
    assert decoded_request.draft_text_layers == draft_text_layers
    assert payload.window == window
    assert [image.tolist() for image in decoded_request.images] == [image.tolist() for image in images]


@given(st.text() | st.binary().map(lambda data: base64.b64encode(data).decode()))
def test_arbitrary_data_is_rejected_as_malformed(text):
    with pytest.raises(BackendError, match="malformed"):
        RequestPayload.decode(f"longread-2:{text}")


def test_sizes_are_validated_before_decompression():
    for payload, message in (
        (RequestPayload("model", None, 1, SamplingParams(1), (CompressedImage(1 << 15, 1 << 15, b""),)), "at most"),
        (RequestPayload("model", None, 1, SamplingParams(1), (CompressedImage(-4, 4, b""),)), "malformed"),
        (RequestPayload("model", 0, 1, SamplingParams(1)), "malformed"),
    ):
        with pytest.raises(BackendError, match=message):
            RequestPayload.decode(payload.encode())


def test_cache_key_depends_on_pixels_shape_and_salt():
    def compute_key(pixel_value, *shape, cache_salt=""):
        images = (np.full((*shape, 3), pixel_value, np.uint8),)
        request = GenerationRequest((1,), SamplingParams(1), images, cache_salt=cache_salt)
        return RequestPayload.from_request(request, "m", None).compute_cache_key()

    assert compute_key(0, 2, 3) == compute_key(0, 2, 3)
    keys = {compute_key(0, 2, 3), compute_key(1, 2, 3), compute_key(0, 3, 2), compute_key(0, 2, 3, cache_salt="a")}
    assert len(keys) == 4
