"""The synchronous Python API. Its event loop has its own thread, so it also works under a notebook's loop."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypedDict, Unpack

from longread.common.errors import UsageError
from longread.common.formats import OUTPUT_FORMATS, FormatName
from longread.common.result import Document, Page
from longread.common.settings import Settings
from longread.common.spooling import FileInput
from longread.documents.input_document import InputDocument
from longread.documents.page_range import PageSelection
from longread.reader.async_reader import AsyncReader


class ReadOptions(TypedDict, total=False):
    pages: PageSelection
    password: str | None
    pages_per_pass: int | str
    draft: bool
    figures: bool


class Reader:
    """Keeps the model loaded from its first use until it is closed. Threads may share it, and their pages batch.

    Takes the fields of `Settings`, such as `model`, `backend` and `device`.
    """

    def __init__(self, **settings: Any) -> None:
        self._reader = AsyncReader(Settings.from_options(settings))
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_event_loop, args=(self._loop, self._reader), name="longread", daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, _stop_event_loop, self._loop, thread)

    def read(self, file: FileInput, **options: Unpack[ReadOptions]) -> Document:
        """Read `file`, a path, bytes or a binary stream, and return the whole document.

        Raises InputError if the file cannot be opened. A page that cannot be read has the status "failed".
        """

        async def read_document() -> Document:
            async with self._reader.open_pipeline(file, **options) as pipeline:
                return await pipeline.collect_document()

        self._check_open()
        return self._run_on_loop(read_document())

    def stream(self, file: FileInput, **options: Unpack[ReadOptions]) -> Generator[Page, None, None]:
        """Yield each page, in order, as soon as it is read. Closing the generator cancels the rest."""

        async def iter_pages() -> AsyncGenerator[Page, None]:
            async with self._reader.open_pipeline(file, **options) as pipeline:
                async for page in pipeline:
                    yield page

        page_stream = iter_pages()  # the event loop closes it once it is garbage-collected
        self._check_open()
        while page := self._run_on_loop(anext(page_stream, None)):
            yield page
            self._check_open()

    def export(
        self, document: Document, format: FormatName, file: FileInput | None = None, *, password: str | None = None
    ) -> bytes:
        """Return `document` in `format`. "pdf", and "html" with figures, need the `file` that it was read from."""

        def open_input_document() -> AbstractAsyncContextManager[InputDocument]:
            if file is None:
                raise UsageError(f"The format {format} needs the file that the document was read from.")
            return self._reader.open_input_document(file, password)

        if format not in OUTPUT_FORMATS:
            raise UsageError(f"The format must be one of {', '.join(OUTPUT_FORMATS)}.")
        self._check_open()
        with self._run_on_loop(self._reader.exporter.export(document, format, open_input_document)) as exported_file:
            return exported_file.read()

    def close(self) -> None:
        """Unload the model and stop the worker processes."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("The reader is closed.")

    def _run_on_loop[T](self, awaitable: Awaitable[T]) -> T:
        """Block until `awaitable` completes on the reader's event loop, and return its result."""

        async def await_result() -> T:
            return await awaitable

        future = asyncio.run_coroutine_threadsafe(await_result(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C


def read(
    file: FileInput,
    *,
    pages: PageSelection = None,
    password: str | None = None,
    pages_per_pass: int | str = "auto",
    draft: bool = True,
    figures: bool = False,
    **settings: Any,
) -> Document:
    """Load the model, read one file, and unload the model. For several files, use a `Reader`."""
    with Reader(**settings) as reader:
        return reader.read(
            file, pages=pages, password=password, pages_per_pass=pages_per_pass, draft=draft, figures=figures
        )


def export(
    document: Document, format: FormatName, file: FileInput | None = None, *, password: str | None = None
) -> bytes:
    """Return `document` in `format`, as `Reader.export` does. No model is loaded."""
    with Reader() as reader:
        return reader.export(document, format, file, password=password)


def _run_event_loop(loop: asyncio.AbstractEventLoop, reader: AsyncReader) -> None:
    """Run `loop` on this thread until it is stopped, and then close `reader`."""
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.run_until_complete(reader.aclose())


def _stop_event_loop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():  # the garbage collector can run on any thread
        thread.join(timeout=10)  # it cannot be stopped in the middle of a download
