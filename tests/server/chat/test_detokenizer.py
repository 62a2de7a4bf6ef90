"""Stop string handling in incrementally detokenized chat output."""

from hypothesis import given
from hypothesis import strategies as st

from longread.chat.detokenizer import ChatDetokenizer
from longread.chat.request import ChatInput
from longread_backends.protocol.generation import SamplingParams


@given(st.text("ab龘𠀀", max_size=20), st.lists(st.text("ab龘", min_size=1, max_size=3), max_size=3))
def test_output_ends_before_the_first_completed_stop_string(granite_processor, text, stop_strings):
    chat_input = ChatInput([], SamplingParams(9, stop_strings=tuple(stop_strings)))
    detokenizer = ChatDetokenizer(granite_processor.tokenizer, chat_input, set())
    streamed_text = "".join(
        detokenizer.decode_token(token_id)
        for token_id in granite_processor.tokenizer.encode(text).ids
        if not detokenizer.matched_stop_text
    )
    output = streamed_text + detokenizer.flush_pending_tokens() + detokenizer.get_buffered_text()
    longest_first = sorted(stop_strings, key=len)[::-1]
    stop_offsets = (
        end - len(stop) for end in range(len(text) + 1) for stop in longest_first if text[:end].endswith(stop)
    )
    assert output == text[: next(stop_offsets, None)]
