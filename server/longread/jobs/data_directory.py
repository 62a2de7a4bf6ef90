"""The private `jobs` subdirectory of `data_dir`: the SQLite database, the secret, and each front end's file cache."""

import io
import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path

from longread.common.atomic_write import write_file_atomically
from longread.common.errors import LongreadError
from longread.common.locks import acquire_file_lock
from longread.common.temp_directories import create_temp_directory, remove_stale_temp_directories
from longread.jobs.database import StorageFullError

_INSTANCE_DIRECTORY_PREFIX = "front-"
_RESERVED_FREE_BYTES = 2**28  # Kept free for the pages of jobs that are already accepted.


class JobDataDirectory:
    """Creates `data_dir/jobs`, and in it an `instance_directory` that stays locked until `close` or process exit.

    The name of `instance_directory` is this front end's holder id. `dead_holder_ids` names the front ends that were
    killed: their directories were found unlocked at startup, and removed.
    """

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "jobs"
        self._exit_stack = ExitStack()
        self.database_path = self._path / "jobs.sqlite"
        try:
            data_dir.mkdir(0o700, parents=True, exist_ok=True)
            self._path.mkdir(0o700, exist_ok=True)
            self._path.chmod(0o700)
            with acquire_file_lock(self._path / "lock"):
                self.secret = self._load_or_create_secret()
            self.dead_holder_ids = remove_stale_temp_directories(self._path, _INSTANCE_DIRECTORY_PREFIX)
            self.instance_directory = self._exit_stack.enter_context(
                create_temp_directory(self._path, _INSTANCE_DIRECTORY_PREFIX + secrets.token_hex(8))
            )
        except OSError as error:
            raise LongreadError(f"The data directory {data_dir} cannot be used: {error.strerror}.") from error

    def check_free_space(self, file_size_bytes: int) -> None:
        """Raise `StorageFullError` unless two copies of a file fit on the disk with `_RESERVED_FREE_BYTES` left.

        One copy of `file_size_bytes` goes into the database, and one into the file cache.
        """
        if shutil.disk_usage(self._path).free < 2 * file_size_bytes + _RESERVED_FREE_BYTES:
            raise StorageFullError

    def close(self) -> None:
        """Unlock and remove `instance_directory`."""
        self._exit_stack.close()

    def _load_or_create_secret(self) -> str:
        """Return the content of the `secret` file, writing a random one if it is absent. The caller holds the lock."""
        secret_path = self._path / "secret"
        if not secret_path.exists():
            write_file_atomically(secret_path, io.BytesIO(secrets.token_hex().encode()), "secret")
        secret_path.chmod(0o600)
        return secret_path.read_text()
