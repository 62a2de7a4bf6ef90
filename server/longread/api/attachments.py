"""Open the files that a JSON request embeds or refers to. No URL is ever fetched, and no local path is read."""

import binascii
import io
import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, Literal, override
from urllib.parse import unquote_to_bytes

from pydantic import model_validator

from longread.api.body_parsing import StrictRequestModel
from longread.api.file_store import FileStore
from longread.common.errors import UsageError

_SIGNED_DOWNLOAD_URL = re.compile(r"https?://[^?]{1,2000}/v1/files/([\w-]{48})/download\?token=([\w.-]{1,100})")
_DATA_URL_PREFIX = re.compile(r"\s*data:[^,]{0,200}?;base64,", re.IGNORECASE)
_URL_OR_PATH_PREFIX = re.compile(r"\s*(?:[a-zA-Z][\w+.-]{0,20}:|[~.]|/[\w/ -]{0,200}\.)")
_BASE64_CHUNK_CHARS = 2**18
_URL_SAFE_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


class ImageUrl(StrictRequestModel):
    """An image as a data URL, bare base64, or the signed URL of an uploaded file. A bare string is also accepted."""

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"  # Ignored: each model fixes its own input resolution.

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


@dataclass(frozen=True)
class AttachmentResolver:
    """Opens the attachments of one request, with access to the stored files of `owner` only."""

    file_store: FileStore
    owner: str
    exit_stack: ExitStack  # Closes the stored files. An open file stays readable if it is deleted during the request.

    def open_stored_file(self, file_id: str) -> IO[bytes]:
        """Open the upload `file_id` until `exit_stack` closes, or raise `NotFoundError` if `owner` has no such file."""
        return self.exit_stack.enter_context(self.file_store.get_file(self.owner, file_id).path.open("rb"))

    def open_url(self, url: str) -> IO[bytes]:
        """Open `url`, which is the signed URL of one of the owner's uploads, a base64 data URL, or bare base64.

        Raise `UsageError` for any other URL or a path. Base64 is decoded lazily, so invalid data raises on reading.
        """
        if signed_url := _SIGNED_DOWNLOAD_URL.fullmatch(url):
            return self.open_stored_file(self.file_store.get_file_by_token(*signed_url.groups()).id)
        data_url_prefix = _DATA_URL_PREFIX.match(url)
        if not data_url_prefix and _URL_OR_PATH_PREFIX.match(url):
            raise UsageError(
                "This server fetches no URL and reads no path; send a base64 data URL, or upload the file."
            )
        start_index = data_url_prefix.end() if data_url_prefix else 0
        return io.BufferedReader(_Base64Stream(url, start_index), 2 * _BASE64_CHUNK_CHARS)


class _Base64Stream(io.RawIOBase):
    """A binary stream that decodes `text[start_index:]` one chunk at a time.

    The base64 may be line-wrapped, unpadded, percent-encoded, or in the URL-safe alphabet.
    """

    def __init__(self, text: str, start_index: int) -> None:
        self._text = text
        self._text_index = start_index
        self._partial_quad = b""  # Up to 3 base64 characters that the next chunk completes.
        self._decoded = b""
        self._read_byte_count = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def tell(self) -> int:
        return self._read_byte_count

    @override
    def readinto(self, buffer: Any) -> int:
        while not self._decoded and self._text_index < len(self._text):
            self._decode_next_chunk()
        chunk, self._decoded = self._decoded[: len(buffer)], self._decoded[len(buffer) :]
        buffer[: len(chunk)] = chunk
        self._read_byte_count += len(chunk)
        return len(chunk)

    def _decode_next_chunk(self) -> None:
        """Decode up to `_BASE64_CHUNK_CHARS` characters into `_decoded`, without splitting a `%XX` escape."""
        start_index = self._text_index
        end_index = start_index + _BASE64_CHUNK_CHARS
        escape_index = self._text.find("%", end_index - 2, end_index)
        self._text_index = end_index if escape_index < 0 else escape_index
        unescaped = unquote_to_bytes(self._text[start_index : self._text_index])
        encoded = self._partial_quad + unescaped.translate(_URL_SAFE_TO_STANDARD_ALPHABET, b" \t\r\n=")
        is_last_chunk = self._text_index >= len(self._text)
        decodable_length = len(encoded) if is_last_chunk else len(encoded) - len(encoded) % 4
        padding = b"=" * (-decodable_length % 4)
        try:
            self._decoded = binascii.a2b_base64(encoded[:decodable_length] + padding, strict_mode=True)
        except binascii.Error:
            raise UsageError("A file's data is not base64.") from None
        self._partial_quad = encoded[decodable_length:]
