"""Settings come from arguments, then from LONGREAD_* variables, then from these defaults."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Annotated, Any, Literal, Self

from platformdirs import user_data_dir
from pydantic import (
    BaseModel,
    Field,
    HttpUrl,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from longread.common.errors import UsageError
from longread.common.formats import FormatName
from longread_backends.model_executor.engine_args import AttentionBackendName, DtypeName

_MAX_ERRORS_PER_MESSAGE = 10


class Settings(BaseSettings):
    """The settings that select the model and its backend."""

    model_config = SettingsConfigDict(env_prefix="LONGREAD_", env_ignore_empty=True, frozen=True)

    model: str | None = Field(None, min_length=1)  # by default, the one that suits the device
    backend: str = "embedded"  # or sglang, or a URL
    backend_key: SecretStr | None = None
    sglang_args: str = ""
    device: str = "auto"
    dtype: DtypeName = "auto"
    attention: AttentionBackendName = "auto"
    window: PositiveInt | Literal["none", "auto"] = "auto"
    render_seconds: float = Field(60, gt=0)

    @field_validator("device", "dtype", "attention", "window", mode="before")
    @classmethod
    def _normalize_choice(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("backend")
    @classmethod
    def _validate_backend(cls, value: str) -> str:
        """Return "embedded", "sglang", or a base URL with no trailing slash."""
        if (name := value.strip().lower()) in ("embedded", "sglang"):
            return name
        try:
            url = HttpUrl(value.strip())
        except ValidationError:
            raise _create_validation_error(
                "should be embedded, sglang, or a URL that starts with http:// or https://"
            ) from None
        if url.username or url.password or url.query or url.fragment:
            raise _create_validation_error(
                "the URL should have no password or query; a key goes in LONGREAD_BACKEND_KEY"
            )
        path = url.path or ""  # may end in /v1 or /generate, as it does for other clients
        return str(url).removesuffix(path) + path.rstrip("/").removesuffix("/v1").removesuffix("/generate")

    @field_validator("backend_key")
    @classmethod
    def _validate_backend_key(cls, value: SecretStr | None) -> SecretStr | None:
        key = value.get_secret_value().strip() if value else ""
        if not (key.isascii() and key.isprintable()):
            raise _create_validation_error("should be one line of ASCII")
        return SecretStr(key) if key else None

    @field_validator("sglang_args")
    @classmethod
    def _validate_sglang_args(cls, value: str) -> str:
        try:
            shlex.split(value)
        except ValueError as error:
            raise _create_validation_error(str(error)) from None
        return value

    @model_validator(mode="after")
    def _reject_inapplicable_settings(self) -> Self:
        if self.sglang_args and self.backend != "sglang":
            raise UsageError("The setting sglang_args is for the backend sglang only.")
        for name in ("device", "dtype", "attention") if self.is_remote else ():
            if getattr(self, name) != "auto":
                raise UsageError(f"With a URL as the backend, the {name} is chosen where SGLang is started.")
        return self

    @property
    def is_remote(self) -> bool:
        return self.backend not in ("embedded", "sglang")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Return validated settings from `options`, ignoring None values. Raises UsageError for an invalid one."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise create_usage_error(error.errors(), itemgetter(0)) from None


class DocumentOptions(BaseModel):
    """The options for reading one document, from the command line or a form."""

    pages: str | None = None
    password: str | None = None
    pages_per_pass: str = "auto"
    draft: bool = True
    figures: bool = False

    def to_reader_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `AsyncReader.open_pipeline`, without a subclass's fields."""
        return self.model_dump(include={*DocumentOptions.model_fields})


class OcrSettings(Settings, DocumentOptions):
    format: FormatName | None = None
    shard: str | None = None


class ServerSettings(Settings):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    no_auth: bool = False  # on an address other than loopback
    allow_host: Annotated[tuple[str, ...], NoDecode] = ()  # names by which a server with no key may be called
    data_dir: str = Field(default_factory=lambda: user_data_dir("longread"), min_length=1)
    database: SecretStr | None = None  # PostgreSQL's URL
    secret: SecretStr | None = Field(None, min_length=16)
    keep_jobs_hours: float = Field(168, gt=0, le=10**6)
    lease_seconds: int = Field(30, ge=2, le=10**6)
    max_upload_mb: PositiveInt = 1024
    max_json_mb: PositiveInt = 100
    max_pages: PositiveInt = 10_000
    max_queued_pages: PositiveInt = 20_000
    max_stored_mb: PositiveInt = 10_240  # for each key
    keep_alive_seconds: float = Field(10, gt=0)
    stall_seconds: float = Field(120, gt=0)
    drain_seconds: int = Field(300, ge=0)

    @field_validator("api_key", "allow_host", mode="before")
    @classmethod
    def _split_comma_separated(cls, value: str | Iterable[str]) -> list[str]:
        """Return the nonempty items of a comma-separated string, or of several such strings."""
        items = [item.strip() for item in (value if isinstance(value, str) else ",".join(value)).split(",")]
        if value and not (any(items) and all(re.fullmatch("[!-~]*", item) for item in items)):
            raise _create_validation_error("should be one or more words of ASCII, with commas between them")
        return [item for item in items if item]

    @model_validator(mode="after")
    def _reject_conflicting_auth(self) -> Self:
        if self.api_key and self.no_auth:
            raise UsageError("Give either an API key or --no-auth, and not both.")
        return self


def _create_validation_error(message: str) -> PydanticCustomError:
    return PydanticCustomError("value", "{message}", {"message": message})


def create_usage_error(
    validation_errors: Iterable[Mapping[str, Any]], get_field_name: Callable[[Sequence[str | int]], object]
) -> UsageError:
    """Return pydantic's errors as a one-sentence UsageError. It never quotes a value, which might be a password."""
    messages_by_field: dict[object, dict[str, None]] = {}
    for validation_error in islice(validation_errors, _MAX_ERRORS_PER_MESSAGE):
        message = (
            "not a known option"
            if validation_error["type"] == "extra_forbidden"
            else validation_error["msg"].removeprefix("Value error, ")
        )
        messages_by_field.setdefault(get_field_name(validation_error["loc"]), {})[message[0].lower() + message[1:]] = (
            None
        )
    return UsageError(
        "Invalid "
        + "; ".join(f"{name}: {', or '.join(messages)}" for name, messages in messages_by_field.items())
        + "."
    )
