"""Tests of OpenAI's SDK and docling's pipeline, against a live server with a scripted model."""

import asyncio
import base64
import io
from urllib.parse import quote_plus

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longread.api import attachments
from longread_backends.protocol.errors import BackendError
from tests.support.docling import convert_with_docling
from tests.support.live_server import API_KEY, build_file_part, build_image_part, build_user_messages, start_live_server
from tests.support.pdfs import build_pdf, build_png
from tests.support.scripted_backend import ScriptedBackend, format_doctags_page

MODEL_NAME = "ibm-granite/granite-docling-258M"
INSTRUCTION = "Convert this page to docling."
IMAGE_PART = build_image_part(build_png("a"))


def set_scripted_output(backend, text, finish_reason="stop"):
    """Make `backend` generate `text` in chunks of two tokens, and return the list that records its requests."""
    requests = []

    async def record_request(request):
        requests.append(request)
        return text, finish_reason

    backend.script = record_request
    backend.tokens_per_chunk = 2
    return requests


def create_completion(openai_client, *parts, **options):
    """Send one user message with `parts`, by default an image and the instruction."""
    messages = build_user_messages(*parts or (IMAGE_PART, INSTRUCTION))
    return openai_client.chat.completions.create(model=MODEL_NAME, messages=messages, **options)


def stream_completion(openai_client, *parts, **options):
    """Stream a completion, check its role and usage chunks, and return its text, finish reason and usage."""
    *chunks, usage_chunk = create_completion(
        openai_client, *parts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert usage_chunk.choices == []
    assert {chunk.usage for chunk in chunks} == {None}
    assert chunks[0].choices[0].delta.role == "assistant"
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, usage_chunk.usage


def test_served_model_is_listed_and_other_model_returns_404(openai_client):
    assert [model.id for model in openai_client.models.list()] == ["scripted"]
    assert openai_client.models.retrieve(MODEL_NAME).id == "scripted"
    with pytest.raises(openai.NotFoundError, match="runs scripted") as exc_info:
        openai_client.chat.completions.create(model="Unlimited-OCR", messages=build_user_messages(IMAGE_PART))
    assert exc_info.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("options", "expected_text", "expected_reason"),
    [
        ({}, "<doctag><otsl><fcel>龘𠀀 a<nl></otsl></doctag>", "stop"),
        ({"extra_body": {"skip_special_tokens": True}}, "<doctag><otsl><fcel>龘𠀀 a<nl></otsl></doctag>", "stop"),
        ({"stop": "</doctag>"}, "<doctag><otsl><fcel>龘𠀀 a<nl></otsl>", "stop"),
        ({"stop": ["never", "𠀀 a<n"]}, "<doctag><otsl><fcel>龘", "stop"),
        ({"stop": "<fcel>", "extra_body": {"include_stop_str_in_output": True}}, "<doctag><otsl><fcel>", "stop"),
        ({"max_tokens": 3}, "<doctag><otsl><fcel>", "length"),
        ({"max_tokens": 99, "max_completion_tokens": 4}, "<doctag><otsl><fcel>\ufffd", "length"),
    ],
)
def test_streamed_chunks_concatenate_to_non_streamed_output(
    openai_client, backend, options, expected_text, expected_reason
):
    set_scripted_output(backend, "<doctag><otsl><fcel>龘𠀀 a<nl></otsl></doctag><|end_of_text|>")
    completion = create_completion(openai_client, **options)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (
        expected_text,
        expected_reason,
    )
    assert stream_completion(openai_client, **options) == (expected_text, expected_reason, completion.usage)


def test_repetition_loop_sets_finish_reason_length(openai_client, backend):
    set_scripted_output(backend, "again", "loop")
    (choice,) = create_completion(openai_client).choices
    assert (choice.finish_reason, choice.stop_reason) == ("length", "loop")


def test_logprob_token_bytes_concatenate_to_output(openai_client, backend):
    set_scripted_output(backend, "<text>é 龘𠀀")
    token_logprobs = create_completion(openai_client, logprobs=True).choices[0].logprobs.content
    assert bytes(byte for token in token_logprobs for byte in token.bytes).decode() == "<text>é 龘𠀀"
    assert {token.logprob for token in token_logprobs} == {-0.1}


@pytest.mark.parametrize(
    "parts",
    [
        (IMAGE_PART, INSTRUCTION),
        (INSTRUCTION, IMAGE_PART),
        (f"<image>{INSTRUCTION} \n", IMAGE_PART),
        (IMAGE_PART,),
        (IMAGE_PART, "<image>"),
    ],
)
def test_equivalent_content_parts_give_default_ocr_prompt(openai_client, backend, granite_processor, parts):
    requests = set_scripted_output(backend, "x")
    usage = create_completion(openai_client, *parts, max_tokens=8192).usage
    (request,) = requests
    assert request.prompt_token_ids == granite_processor.build_ocr_prompt(request.images)
    assert request.sampling_params.max_tokens == 8192 - usage.prompt_tokens == 8192 - len(request.prompt_token_ids)


def test_conversation_prompt_matches_transformers_chat_template(openai_client, backend, granite_checkpoint):
    from transformers import AutoTokenizer

    requests = set_scripted_output(backend, "x")
    text_by_role = {"system": "Be brief.", "user": "Hello", "assistant": "<doctag>"}
    messages = [{"role": role, "content": text} for role, text in text_by_role.items()]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    openai_client.chat.completions.create(model=MODEL_NAME, messages=messages, extra_body=options)
    reference_tokenizer = AutoTokenizer.from_pretrained(granite_checkpoint.name)
    assert (
        list(requests[0].prompt_token_ids) == reference_tokenizer.apply_chat_template(messages, **options)["input_ids"]
    )


def test_pdf_pages_get_text_layer_drafts_and_outputs_keep_page_order(openai_client):
    file = build_pdf("one", "two")
    expected = "\n".join(map(format_doctags_page, ["one", "two"]))
    bare_base64_part = {"type": "file", "file": {"file_data": base64.encodebytes(file).decode().rstrip("=\n")}}
    stored_file = openai_client.files.create(file=io.BytesIO(file), purpose="user_data")
    for part in (build_file_part(file), bare_base64_part, {"type": "file", "file": {"file_id": stored_file.id}}):
        assert create_completion(openai_client, part, INSTRUCTION).choices[0].message.content == expected
    assert openai_client.files.delete(stored_file.id).deleted
    text, finish_reason, usage = stream_completion(openai_client, build_file_part(file), IMAGE_PART)
    assert (text, finish_reason, usage.forward_passes) == (f"{expected}\n{format_doctags_page('ink')}", "stop", 9)
    truncated = stream_completion(openai_client, build_file_part(file), max_tokens=usage.completion_tokens // 3)
    assert truncated[:2] == (format_doctags_page("one"), "length")


def test_only_pages_after_last_assistant_message_are_read(openai_client):
    old, first, second = (build_user_messages(build_file_part(build_pdf(text))) for text in ("old", "first", "second"))
    messages = [*old, {"role": "assistant", "content": "done"}, *first, *second]
    (choice,) = openai_client.chat.completions.create(model=MODEL_NAME, messages=messages).choices
    assert choice.message.content == f"{format_doctags_page('first')}\n{format_doctags_page('second')}"


@given(st.binary(max_size=60), st.integers(3, 9), st.sampled_from([str, quote_plus, lambda text: text.rstrip("=\n")]))
def test_base64_variants_decode_with_any_chunk_size(data, chunk_chars, transform_text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attachments, "_BASE64_CHUNK_CHARS", chunk_chars)
        for encode in (base64.encodebytes, base64.urlsafe_b64encode):
            file = attachments.AttachmentResolver(None, "", None).open_url(
                "data:;base64," + transform_text(encode(data).decode())
            )
            assert (file.read(), file.tell()) == (data, len(data))


def test_prediction_reaches_backend_and_is_counted_in_usage(openai_client, backend, granite_processor):
    requests = set_scripted_output(backend, "one two three four")
    usage = create_completion(openai_client, prediction={"type": "content", "content": "one two five six four"}).usage
    details = usage.completion_tokens_details
    assert granite_processor.tokenizer.decode(requests[0].predicted_token_ids) == "one two five six four"
    assert usage.completion_tokens == 4
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (3, 2)


def test_no_op_option_values_are_accepted(openai_client):
    options = {"n": 1, "presence_penalty": 0, "tools": [], "user": "u", "response_format": {"type": "text"}}
    assert create_completion(
        openai_client, **options, logit_bias=None, extra_body={"top_k": -1, "repetition_penalty": 1.0}
    ).choices


@pytest.mark.parametrize(
    "option",
    [
        {"n": 2},
        {"frequency_penalty": 0.5},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function"}]},
        {"top_k": 5},
        {"temperature": -1},
        {"max_tokens": 0},
        {"top_logprobs": 2},
        {"custom_logit_processor": "anything"},
        {"images_config": {"image_mode": "base"}},
        {"vllm_xargs": {"ngram_size": 35}},
        {"continue_final_message": True},
        {"prediction": {"content": "a" * 300_000}},
    ],
    ids=lambda option: next(iter(option)),
)
@pytest.mark.parametrize("stream", [False, True])
def test_unsupported_option_returns_400_with_its_name(openai_client, option, stream):
    with pytest.raises(openai.BadRequestError, match=next(iter(option)).replace("images_config", "image_mode")):
        create_completion(openai_client, stream=stream, extra_body=option)


@pytest.mark.parametrize(
    ("parts", "expected_status", "expected_message"),
    [
        ([build_image_part(b"words")], 422, "not a PDF or an image"),
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,%%%"}}], 400, "not base64"),
        ([build_file_part(build_pdf("a", password="p"))], 422, "needs a password"),
        ([build_file_part(build_pdf(*"a" * 129))], 413, "limit is 128"),
        ([IMAGE_PART] * 129, 413, "at most 128"),
        ([IMAGE_PART, "word " * 9000], 400, "context is 8192"),
        ([IMAGE_PART, "<ima<image>ge>"], 400, "inside another"),
        ([{"type": "input_audio"}], 400, "input_audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_message_gets_error_status_before_stream_starts(
    openai_client, parts, expected_status, expected_message
):
    with pytest.raises(openai.APIStatusError, match=expected_message) as exc_info:
        create_completion(openai_client, *parts, stream=True)
    assert exc_info.value.status_code == expected_status


def test_backend_error_fails_only_its_request_even_in_mid_stream(openai_client, backend):
    async def fail_second_page(request):
        if request.draft_text_layers[0][0].text == "two":
            await asyncio.sleep(0.5)
            raise BackendError("The engine died.")
        return "fine", "stop"

    backend.script = fail_second_page
    with pytest.raises(openai.InternalServerError, match="The engine died"):
        create_completion(openai_client, build_file_part(build_pdf("one", "two")))
    stream = create_completion(openai_client, build_file_part(build_pdf("one", "two")), stream=True)
    with pytest.raises(openai.APIError, match="The engine died"):
        list(stream)
    assert create_completion(openai_client, build_file_part(build_pdf("one"))).choices[0].message.content == "fine"


@pytest.mark.parametrize("preset", ["granite_docling", None])
def test_docling_pipeline_converts_pdf_with_server_url(server, backend, preset):
    set_scripted_output(backend, format_doctags_page("Read by the model") + "<|end_of_text|>")
    markdown = convert_with_docling(build_pdf("a", "b"), server.url, API_KEY, preset)
    assert markdown == "Read by the model\n\nRead by the model"


def test_docling_unlimited_ocr_preset_gives_default_ocr_prompt(unlimited_processor):
    backend = ScriptedBackend(unlimited_processor)
    requests = set_scripted_output(backend, "<|det|>text [99, 200, 500, 250]<|/det|>Read by it")
    with start_live_server(backend.model) as server:
        assert convert_with_docling(build_pdf("a"), server.url, API_KEY, "unlimited_ocr") == "Read by it"
    assert requests[0].prompt_token_ids == unlimited_processor.build_ocr_prompt(requests[0].images)
