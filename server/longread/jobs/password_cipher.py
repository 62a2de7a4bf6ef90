"""Encrypt PDF passwords for storage, with a secret that is kept outside the database."""

import base64
import hashlib

from cryptography.fernet import Fernet, InvalidToken

from longread.common.errors import PasswordError, UsageError


class PasswordCipher:
    """Fernet encryption with a key derived from `secret`. Without a secret, both of its methods raise."""

    def __init__(self, secret: str | None) -> None:
        # The salt and the scrypt parameters are part of the stored format.
        key = secret and hashlib.scrypt(secret.encode(), salt=b"longread jobs 1", n=2**14, r=8, p=1, dklen=32)
        self._fernet = Fernet(base64.urlsafe_b64encode(key)) if key else None

    def encrypt_password(self, password: str) -> str:
        """Return `password` as a Fernet token, or raise `UsageError` if there is no secret."""
        if self._fernet is None:
            raise UsageError("This server keeps no passwords, since it shares a database and has no LONGREAD_SECRET.")
        return self._fernet.encrypt(password.encode()).decode()

    def decrypt_password(self, encrypted_password: str) -> str:
        """Return the plaintext of `encrypted_password`, or raise `PasswordError` if the secret is absent or wrong."""
        try:
            if self._fernet:
                return self._fernet.decrypt(encrypted_password).decode()
        except InvalidToken:
            pass
        raise PasswordError(
            "The job's password was encrypted under another secret than this server has; send it again."
        )
