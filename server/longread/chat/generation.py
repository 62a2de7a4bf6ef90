"""Run one chat completion: render its attachments, send one request for each page group, and stream the output."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

from longread.chat.detokenizer import ChatDetokenizer
from longread.chat.request import ChatInput
from longread.common.errors import InputError, TooLargeError, UsageError
from longread.common.result import Usage
from longread.documents.input_document import InputDocument
from longread.documents.page_data import RawRenderedPage
from longread.runtime.document_tasks import DocumentTaskGroup
from longread.runtime.services import Services
from longread.scheduling.page_quota import PageReservation
from longread.scheduling.request_limiter import RequestPermit
from longread.workers.messages import RenderRawPage
from longread_backends.protocol.generation import FinishReason, GenerationChunk, GenerationRequest, TopLogprobs
from longread_kernels.window import Window

MAX_PAGES_PER_CHAT = 128

type AttachedDocument = tuple[InputDocument, Sequence[int]]  # A document, and the page numbers to put in the prompt.
# The output of one request: (prompt token count, chunk) pairs, or the exception of any failed task.
type _ChunkQueue = asyncio.Queue[tuple[int, GenerationChunk] | BaseException]


class ChatTokenLogprob(NamedTuple):
    """An output token with its log probability, and the top alternatives if they were requested."""

    token_id: int
    logprob: float
    top_logprobs: TopLogprobs


class ChatDelta(NamedTuple):
    """An increment of the output. `text` may lag behind the tokens, because the detokenizer buffers."""

    text: str
    token_logprobs: Sequence[ChatTokenLogprob] = ()


class _AttachedPage(NamedTuple):
    """One page of a document that is attached to the message at `message_index`."""

    message_index: int
    input_document: InputDocument
    page_number: int


class ChatGeneration:
    """One chat completion, which starts on construction. Iterate once for the output, then call `cancel_tasks`.

    A single-page model gets one request for each page, and the outputs are joined with newlines. `usage` and
    `finish_reason` are final when iteration ends.
    """

    def __init__(
        self,
        services: Services,
        chat_input: ChatInput,
        attachments_by_message: Sequence[Sequence[AttachedDocument]],
        reservation: PageReservation,
    ) -> None:
        processor = services.model.processor
        self._services = services
        self._processor = processor
        self._chat_input = chat_input
        self._reservation = reservation
        chat_input.validate_text_length(processor)
        self._page_groups = self._plan_page_groups(attachments_by_message)
        self._image_processor = chat_input.select_image_processor(processor, len(self._page_groups[0]))
        reservation.reserve_pages(max(1, sum(map(len, self._page_groups))))
        skipped_token_ids = processor.skippable_token_ids if chat_input.skip_special_tokens else set()
        self._detokenizer = ChatDetokenizer(processor.tokenizer, chat_input, skipped_token_ids)
        self._chunk_queues: list[_ChunkQueue] = [asyncio.Queue() for _ in self._page_groups]
        self.usage = Usage()
        self.output_token_ids: list[int] = []
        self.prediction_token_ids: list[int] = []
        self.finish_reason: FinishReason = "stop"
        self.accepted_prediction_token_count = 0  # The longest common subsequence of prediction and output.
        self._tasks = DocumentTaskGroup(services, self._broadcast_error)
        self._tasks.spawn_task(self._launch_requests())

    @property
    def page_group_count(self) -> int:
        return len(self._page_groups)

    @property
    def matched_stop_text(self) -> str | None:
        """The stop string that ended the output, if any."""
        return self._detokenizer.matched_stop_text

    async def __aiter__(self) -> AsyncIterator[ChatDelta]:
        for group_index, chunk_queue in enumerate(self._chunk_queues):
            if group_index and not self._should_stop():
                yield ChatDelta(self._detokenizer.append_text("\n"))
            if self._should_stop():
                if not self.matched_stop_text:
                    self.finish_reason = "length"
                break
            async for delta in self._stream_group_output(chunk_queue):
                yield delta
        if self.prediction_token_ids:
            self.accepted_prediction_token_count = await self._services.offload(
                LCSseq.similarity, self.prediction_token_ids, self.output_token_ids
            )
        yield ChatDelta(self._detokenizer.get_buffered_text())

    async def cancel_tasks(self) -> None:
        """Cancel all unfinished requests and wait for them to end."""
        await self._tasks.cancel_tasks()

    def _plan_page_groups(
        self, attachments_by_message: Sequence[Sequence[AttachedDocument]]
    ) -> list[list[_AttachedPage]]:
        """Return the pages of each request: all in one, or each in its own for a single-page model.

        A single-page model skips the pages up to the last assistant message that precedes the last attachment.
        """
        self._validate_page_count(
            sum(len(page_numbers) for attachments in attachments_by_message for _, page_numbers in attachments)
        )
        pages = [
            _AttachedPage(message_index, input_document, page_number)
            for message_index, attachments in enumerate(attachments_by_message)
            for input_document, page_numbers in attachments
            for page_number in page_numbers
        ]
        if self._processor.prompt_tokens_per_page or not pages:
            return [pages]
        earlier_messages = self._chat_input.messages[: pages[-1].message_index]
        assistant_indices = (index for index, message in enumerate(earlier_messages) if message.role == "assistant")
        last_assistant_index = max(assistant_indices, default=-1)
        return [[page] for page in pages if page.message_index > last_assistant_index]

    def _validate_page_count(self, page_count: int) -> None:
        """Raise `TooLargeError` above `MAX_PAGES_PER_CHAT`, and `UsageError` if the pages would fill the context."""
        if page_count > MAX_PAGES_PER_CHAT:
            raise TooLargeError(
                f"The request has {page_count} pages and images, and a chat's limit is {MAX_PAGES_PER_CHAT}."
            )
        tokens_per_page = self._processor.prompt_tokens_per_page
        max_model_len = self._processor.max_model_len
        if tokens_per_page and page_count * tokens_per_page >= max_model_len:
            max_page_count = (max_model_len - 1) // tokens_per_page
            raise UsageError(
                f"{page_count} pages do not fit the model's context of {max_model_len} tokens, "
                f"which holds {max_page_count}."
            )

    async def _launch_requests(self) -> None:
        """Tokenize the prediction, then start a task for each page group as permits become available."""
        # Unlike `encode`, `encode_batch` releases the GIL.
        encode_batch = partial(self._processor.tokenizer.encode_batch, add_special_tokens=False)
        encodings = await self._services.offload(encode_batch, [self._chat_input.prediction_text])
        self.prediction_token_ids = encodings[0].ids
        for group_index in range(len(self._page_groups)):
            await self._tasks.spawn_task_with_permit(partial(self._run_request, group_index))

    async def _run_request(self, group_index: int, permit: RequestPermit) -> None:
        """Generate the output of one page group into its chunk queue, and release its pages' quota at the end."""
        request = await self._build_request(self._page_groups[group_index])
        prompt_token_count = len(request.prompt_token_ids)
        chunks = self._services.generate(request)
        del request  # The images are then freed as soon as the backend has sent them.
        async with aclosing(chunks):
            async for chunk in chunks:
                permit.release_staging_slot()
                self._chunk_queues[group_index].put_nowait((prompt_token_count, chunk))
                if chunk.finish_info:
                    for _ in self._page_groups[group_index]:
                        self._reservation.release_page()
                        self._services.metrics.finished_pages.labels("unchecked").inc()

    async def _build_request(self, pages: Sequence[_AttachedPage]) -> GenerationRequest:
        """Render `pages` and return the generation request. Raise `InputError` if a page cannot be rendered."""
        with self._services.metrics.time_stage("render"):
            responses = await self._services.worker_pool.execute_requests(
                RenderRawPage(page.input_document, page.page_number, self._image_processor) for page in pages
            )
        pages_by_message: list[list[RawRenderedPage]] = [[] for _ in self._chat_input.messages]
        for page, response in zip(pages, responses, strict=True):
            if isinstance(response, InputError):
                raise response
            pages_by_message[page.message_index].append(response)
        return await self._services.offload(
            self._chat_input.build_generation_request, self._processor, pages_by_message, self.prediction_token_ids
        )

    def _broadcast_error(self, error: BaseException) -> None:
        for chunk_queue in self._chunk_queues:
            chunk_queue.put_nowait(error)

    def _should_stop(self) -> bool:
        """Return whether a stop string has matched, or the output of all groups together has reached `max_tokens`."""
        return (
            self.matched_stop_text is not None
            or len(self.output_token_ids) >= self._chat_input.sampling_params.max_tokens
        )

    async def _stream_group_output(self, chunk_queue: _ChunkQueue) -> AsyncIterator[ChatDelta]:
        """Yield the deltas of one request until it finishes or `_should_stop`; update `usage` and `finish_reason`."""
        start_token_count = len(self.output_token_ids)
        chunk_count = 0
        while True:
            item = await chunk_queue.get()
            if isinstance(item, BaseException):
                raise item
            await asyncio.sleep(0)  # A later group's whole output may be queued, and `get` would then never suspend.
            prompt_token_count, chunk = item
            chunk_count += 1
            untruncated_token_count = len(chunk.token_ids) + len(self.output_token_ids)
            yield self._decode_chunk(chunk)
            if chunk.finish_info or self._should_stop():
                break
        if chunk.finish_info and untruncated_token_count == len(self.output_token_ids):
            finish_reason = chunk.finish_info.reason
            forward_pass_count = chunk.finish_info.forward_passes
        else:
            finish_reason = "stop" if self.matched_stop_text else "length"
            forward_pass_count = chunk_count
        if finish_reason != "stop":
            self.finish_reason = finish_reason
        output_token_count = len(self.output_token_ids) - start_token_count
        window = Window(prompt_token_count, self._services.model.window)
        peak_kv_tokens = window.count_kv_tokens(prompt_token_count + output_token_count)
        self.usage += Usage(prompt_token_count, output_token_count, forward_pass_count, peak_kv_tokens)
        yield ChatDelta(self._detokenizer.flush_pending_tokens())

    def _decode_chunk(self, chunk: GenerationChunk) -> ChatDelta:
        """Append the tokens of `chunk` to the output until `_should_stop`. Return their delta, without stop tokens."""
        text = ""
        token_logprobs = []
        for index, (token_id, logprob) in enumerate(zip(chunk.token_ids, chunk.logprobs, strict=True)):
            if self._should_stop():
                break
            self.output_token_ids.append(token_id)
            if token_id not in self._processor.stop_token_ids:
                text += self._detokenizer.decode_token(token_id)
                top_logprobs = chunk.top_logprobs[index] if chunk.top_logprobs else ()
                token_logprobs.append(ChatTokenLogprob(token_id, logprob, top_logprobs))
        return ChatDelta(text, token_logprobs)
