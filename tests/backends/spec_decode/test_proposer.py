"""Draft proposal from text layers and from the output history."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import recordings
from bench.drafts import count_forward_passes
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_backends.spec_decode.proposer import DraftProposer
from tests.support import needs_recordings


def build_line(text, left, top, right):
    """Return a text line that is 6 units high. Coordinates are on the DocTags grid of 500."""
    return TextLine((TextSpan(text),), BoundingBox(left / 500, top / 500, right / 500, (top + 6) / 500))


def format_block(label, box, body):
    return f"<{label}>{''.join(f'<loc_{edge}>' for edge in box)}{body}</{label}>\n"


def build_request(*text_layers):
    return GenerationRequest((1,), SamplingParams(9000), draft_text_layers=text_layers)


def collect_drafts(processor, token_ids, cost_per_token, *text_layers):
    """Return the draft that is proposed after each of `token_ids`, if a draft token costs `cost_per_token` passes."""
    proposer = DraftProposer(processor.tokenizer, processor.markup, text_layers)
    draft_costs = [1 + cost_per_token * draft_length for draft_length in range(32)]
    drafts = []
    for token_id in token_ids:
        proposer.append_tokens([token_id])
        drafts.append(proposer.propose_draft(draft_costs))
    return drafts


@pytest.fixture(scope="module")
def encode_text(granite_processor):
    return lambda text: granite_processor.tokenizer.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def count_extra_passes(granite_processor, encode_text):
    """A function that returns how many more forward passes an output takes than it would with perfect drafts."""

    def count_for_output(lines, *blocks):
        token_ids = encode_text(f"<doctag>{''.join(blocks)}</doctag><|end_of_text|>")
        min_pass_count = 1 + math.ceil((len(token_ids) - 1) / 32)
        return count_forward_passes(granite_processor, build_request(tuple(lines)), token_ids) - min_pass_count

    return count_for_output


PROSE_LINES = [
    build_line("The “ﬁrst” para-", 50, 100, 450),
    build_line("graph ends here.", 50, 108, 200),
    build_line("第二段龘。", 50, 130, 90),
]
FIRST_BLOCK = format_block("text", (50, 100, 450, 114), 'The "first" paragraph ends here.')
SECOND_BLOCK = format_block("text", (50, 130, 90, 136), "第二段龘。")


def test_text_markup_and_boxes_are_drafted_in_model_format(count_extra_passes):
    assert count_extra_passes(PROSE_LINES, FIRST_BLOCK, SECOND_BLOCK) <= 1


def test_reading_order_is_recovered_from_coordinates(count_extra_passes):
    assert count_extra_passes(PROSE_LINES, SECOND_BLOCK, FIRST_BLOCK) <= 2


def test_alignment_recovers_after_output_diverges_from_text_layer(count_extra_passes):
    assert count_extra_passes(PROSE_LINES, FIRST_BLOCK.replace("paragraph", "column"), SECOND_BLOCK) <= 3


def test_column_major_table_is_drafted_in_row_major_order(count_extra_passes):
    def get_cell_text(row, column):
        return "" if (row, column) == (2, 1) else str((row + 3) ** (column + 2))

    filled_positions = [(row, column) for column in range(3) for row in range(8) if get_cell_text(row, column)]
    lines = [
        build_line(get_cell_text(row, column), 50 + 100 * column, 100 + 10 * row, 90 + 100 * column)
        for row, column in filled_positions
    ]
    rows = []
    for row in range(8):
        cell_tag = "<fcel>" if row else "<ched>"
        rows.append("".join(cell_tag + get_cell_text(row, column) for column in range(3)) + "<nl>")
    body = "".join(rows).replace("<fcel><", "<ecel><")
    assert count_extra_passes(lines, format_block("otsl", (45, 98, 300, 180), body)) <= 6


def test_table_rows_follow_conventions_of_generated_rows(count_extra_passes):
    """The conventions: no column headers, a row header, the currency symbol with its amount, two spaces per wrap."""
    lines = []
    rows = []
    for row in range(12):
        top = 100 + 20 * row
        name = "abcdefghijkl"[row] * 3
        lines += [build_line(name, 50, top, 90), build_line("item", 50, top + 7, 90), build_line("$", 150, top, 155)]
        lines += [build_line(str(7**row), 170, top, 200), build_line(str(row), 250, top, 270)]
        rows.append(f"<rhed>{name}  item<fcel>${7**row}<fcel>{row}<nl>")
    assert count_extra_passes(lines, format_block("otsl", (45, 98, 300, 340), "".join(rows))) < len(rows)


def test_formula_is_drafted_with_accents_and_words(count_extra_passes):
    lines = [
        TextLine(
            (TextSpan("¯p → {x}"), TextSpan("max", "_"), TextSpan("= 0 otherwise")), BoundingBox(0.1, 0.2, 0.4, 0.212)
        )
    ]
    body = r"\bar { p } \rightarrow \{ x \} _ { \max } = 0 \text {otherwise}"
    assert count_extra_passes(lines, format_block("formula", (50, 100, 200, 106), body)) <= 1


def test_page_without_text_layer_is_drafted_from_output_history(count_extra_passes, encode_text):
    row = "<fcel>Standard widget, blue<fcel>in stock<nl>"
    assert count_extra_passes([], format_block("otsl", (1, 2, 3, 4), row * 30)) <= 8 + len(encode_text(row))


def test_draft_length_decreases_with_cost_and_rejections(granite_processor, encode_text):
    words = random.Random(0).choices(["pear", "plum", "fig", "lime", "date", "kiwi", "yam", "leek"], k=300)
    output_prefix = "<doctag><text><loc_50><loc_100><loc_450><loc_106>"
    token_ids = encode_text(output_prefix + " ".join(words[:100]))

    def get_last_draft_length(layer_words, cost_per_token):
        text_layer = [build_line(" ".join(layer_words), 50, 100, 450)]
        return len(collect_drafts(granite_processor, token_ids, cost_per_token, text_layer)[-1])

    assert get_last_draft_length(words, 0.01) == 31
    assert get_last_draft_length(words, 0.01) > get_last_draft_length(words, 0.9) > get_last_draft_length(words, 1) == 0
    assert get_last_draft_length([word[::-1] for word in words], 0.3) <= 1


def test_proposer_backs_off_after_misses_and_resumes_at_markup(granite_processor, encode_text):
    vocabulary = granite_processor.tokenizer.get_vocab()
    word_token_ids = sorted(token_id for word, token_id in vocabulary.items() if word.isalpha())
    token_ids = [
        *encode_text("<doctag><text><loc_50><loc_100><loc_450><loc_114>"),
        *random.Random(0).sample(word_token_ids, 300),
        *encode_text("</text>"),
    ]
    drafts = collect_drafts(granite_processor, token_ids, 0, [*PROSE_LINES, build_line("x " * 400, 50, 104, 450)])
    assert sum(map(bool, drafts[-200:-1])) < 20
    assert drafts[-1][:3] == encode_text("\n<text><")


EDGES = st.floats(-0.5, 1.5, width=32)
SPANS = st.builds(TextSpan, st.text("a1 =-•é𝑥\n<>龘", max_size=8), st.sampled_from(["", "_", "^"]), st.booleans())
LINES = st.builds(TextLine, st.lists(SPANS, max_size=3).map(tuple), st.builds(BoundingBox, EDGES, EDGES, EDGES, EDGES))
LABELS = ["text", "otsl", "formula", "picture", "caption", "code", "list_item", "page_header"]
DOCTAGS_FRAGMENTS = [
    *(f"<{slash}{label}>" for label in LABELS for slash in ("", "/")),
    *["<loc_0><loc_0><loc_500><loc_500>"] * 6,
    *["<loc_250>", "<loc_999>", "<loc_", "7", "\n", "a", "龘", "<fcel>", "<unordered_list>"],
]


@settings(max_examples=300)
@given(st.lists(LINES, max_size=8), st.lists(st.sampled_from(DOCTAGS_FRAGMENTS), max_size=15))
def test_draft_length_is_bounded_for_arbitrary_text_layer_and_output(granite_processor, encode_text, lines, fragments):
    drafts = collect_drafts(granite_processor, encode_text("".join(fragments)), 0, lines)
    assert all(len(draft) <= 31 for draft in drafts)


UNLIMITED_OCR_FRAGMENTS = [
    *(f"\n<|det|>{label} [" for label in ("text", "table", "equation", "list", "image", "odd")),
    *["<PAGE>"] * 3,
    *["0, 0, 999, 999]<|/det|>"] * 6,
    *["500, ", "7", "\n", "a" * 160, "龘", "<td>", "</table>", "<|det|>", "<P"],
]


@settings(max_examples=200)
@given(
    st.lists(st.lists(LINES, max_size=5), max_size=3), st.lists(st.sampled_from(UNLIMITED_OCR_FRAGMENTS), max_size=10)
)
def test_draft_length_is_bounded_for_arbitrary_pages_and_page_breaks(unlimited_processor, text_layers, fragments):
    token_ids = unlimited_processor.tokenizer.encode("".join(fragments)).ids
    assert all(len(draft) <= 31 for draft in collect_drafts(unlimited_processor, token_ids, 0, *text_layers))


@pytest.mark.parametrize(("page_order", "max_extra_passes"), [("0123", 6), ("01123", 45), ("023", 45)])
def test_page_tracking_recovers_from_repeated_or_skipped_page(unlimited_processor, page_order, max_extra_passes):
    texts = [
        " ".join(random.Random(page).choices([f"{a}{page}{b}" for a in "uvw" for b in "xyz"], k=120))
        for page in range(4)
    ]
    text_layers = tuple(
        (TextLine((TextSpan(text),), BoundingBox(100 / 999, 100 / 999, 900 / 999, 120 / 999)),) for text in texts
    )
    output = "\n".join(f"<PAGE><|det|>text [100, 100, 900, 120]<|/det|>{texts[int(page)]}" for page in page_order)
    token_ids = [*unlimited_processor.tokenizer.encode(output).ids, *unlimited_processor.stop_token_ids]
    pass_count = count_forward_passes(unlimited_processor, build_request(*text_layers), token_ids)
    assert pass_count <= len(token_ids) / 32 + max_extra_passes


@needs_recordings
def test_recordings_average_seven_tokens_per_forward_pass():
    processor = recordings.load_released_processor()
    loaded_recordings = [recordings.load_recording(processor, name) for name in recordings.RECORDING_SOURCES]
    token_count = sum(len(recording.token_ids) for recording in loaded_recordings)
    pass_count = sum(
        count_forward_passes(processor, recording.request, recording.token_ids) for recording in loaded_recordings
    )
    assert token_count >= 7 * pass_count
