"""Temporary storage for the uploads of /v1/files."""

import asyncio
import hashlib
import os
import secrets
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from itsdangerous import BadSignature, Signer

from longread.common.errors import NotFoundError, TooLargeError
from longread.common.spooling import spool_to_disk
from longread.common.temp_directories import create_temp_directory

_MAX_FILES_PER_OWNER = 10_000


@dataclass(frozen=True)
class StoredFile:
    """An upload's metadata and the path of its content. `created_at` and `expires_at` are in Unix seconds."""

    id: str
    owner: str
    filename: str
    purpose: str
    size_bytes: int
    created_at: int
    expires_at: int
    path: Path


class FileStore:
    """Keeps each upload, visible only to its owner, until it is deleted or expires or the store is closed."""

    def __init__(self, max_stored_mb: int) -> None:
        self._max_stored_mb = max_stored_mb
        self._signing_key = secrets.token_bytes()
        self._files: dict[str, StoredFile] = {}
        self._expiry_timers: dict[str, asyncio.TimerHandle] = {}
        # By owner and file ID. An entry is made before the copy starts, so that concurrent uploads count too.
        self._reserved_bytes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        # It exists only while there are files, because operating systems remove old, empty temporary directories.
        self._storage_directory: Path | None = None
        self._directory_stack = ExitStack()

    async def add_file(
        self, owner: str, upload: IO[bytes], filename: str, purpose: str, ttl_seconds: float
    ) -> StoredFile:
        """Store a copy of the seekable `upload` for `ttl_seconds`. Raise `TooLargeError` if `owner` is over quota."""
        # IDs sort by creation time, so that pagination can continue after the ID of a deleted file.
        file_id = f"{time.time_ns():016x}{secrets.token_hex(16)}"
        size_bytes = upload.seek(0, os.SEEK_END)
        owner_bytes = self._reserved_bytes[owner]
        total_bytes = sum(owner_bytes.values()) + size_bytes
        if len(owner_bytes) >= _MAX_FILES_PER_OWNER or total_bytes > self._max_stored_mb * 2**20:
            raise TooLargeError(
                f"A key may store {_MAX_FILES_PER_OWNER} files and {self._max_stored_mb} MB; delete some."
            )
        upload.seek(0)
        owner_bytes[file_id] = size_bytes
        try:
            async with AsyncExitStack() as exit_stack:
                spooled_path = await spool_to_disk(upload, exit_stack)
                if self._storage_directory is None:
                    self._storage_directory = self._directory_stack.enter_context(create_temp_directory())
                path = self._storage_directory / file_id
                path.hardlink_to(spooled_path)
        except BaseException:
            self._release_reservation(owner, file_id)
            raise
        now = time.time()
        stored_file = StoredFile(file_id, owner, filename, purpose, size_bytes, int(now), int(now + ttl_seconds), path)
        self._files[file_id] = stored_file
        self._expiry_timers[file_id] = asyncio.get_running_loop().call_later(ttl_seconds, self.delete_file, stored_file)
        return stored_file

    def get_file(self, owner: str, file_id: str) -> StoredFile:
        """Return the file `file_id`. Raise the same `NotFoundError` whether it is missing or has another owner."""
        if file_id not in self._files or self._files[file_id].owner != owner:
            raise _create_not_found_error()
        return self._files[file_id]

    def list_files(self, owner: str) -> list[StoredFile]:
        """Return the files of `owner`, oldest first, without those that are still being copied."""
        return [self._files[file_id] for file_id in self._reserved_bytes.get(owner, ()) if file_id in self._files]

    def delete_file(self, stored_file: StoredFile) -> None:
        del self._files[stored_file.id]
        self._expiry_timers.pop(stored_file.id).cancel()
        stored_file.path.unlink(missing_ok=True)
        self._release_reservation(stored_file.owner, stored_file.id)

    def close(self) -> None:
        """Delete all files."""
        for stored_file in [*self._files.values()]:
            self.delete_file(stored_file)

    def create_download_token(self, stored_file: StoredFile, ttl_seconds: float) -> str:
        """Return a signed token that replaces the owner's API key for downloading `stored_file`, for `ttl_seconds`."""
        # The expiry is in the payload: `TimestampSigner` takes one `max_age` on verification, not a TTL per token.
        expires_at = int(time.time() + ttl_seconds)
        return self._create_signer(stored_file.id).sign(str(expires_at)).decode()

    def get_file_by_token(self, file_id: str, token: str) -> StoredFile:
        """Return the file `file_id`. Raise `NotFoundError` if it is missing, or `token` is invalid or has expired."""
        try:
            expires_at = int(self._create_signer(file_id).unsign(token))
        except BadSignature:
            raise _create_not_found_error() from None
        if expires_at < time.time() or file_id not in self._files:
            raise _create_not_found_error()
        return self._files[file_id]

    def _release_reservation(self, owner: str, file_id: str) -> None:
        """Return the bytes of `file_id` to the quota of `owner`, and remove the directory after the last file."""
        del self._reserved_bytes[owner][file_id]
        if not any(self._reserved_bytes.values()):
            self._directory_stack.close()
            self._storage_directory = None

    def _create_signer(self, file_id: str) -> Signer:
        """Return a signer salted with `file_id`, so that its tokens are invalid for every other file."""
        return Signer(self._signing_key, salt=file_id, key_derivation="hmac", digest_method=hashlib.sha256)


def _create_not_found_error() -> NotFoundError:
    return NotFoundError("There is no such file; it or its URL may have expired.")
