"""Parse JSON and multipart bodies with bounded resources, and validate JSON that clients wrote for other servers."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, ClassVar, override

from fastapi import Request, Response, UploadFile
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import from_json

from longread.api.errors import ModelNotFoundError
from longread.common.errors import TooLargeError, UsageError
from longread.runtime.services import LoadedModel

# Each comma or opening bracket may become a Python object, which costs far more memory and time than its bytes.
_MAX_JSON_DELIMITERS = 100_000
_MAX_FORM_FIELDS = 32
_MAX_FORM_FIELD_BYTES = 2**16
_MAX_REPORTED_UNKNOWN_FIELDS = 5  # In one error message.
_MAX_FILENAME_CHARS = 255


class StrictRequestModel(BaseModel):
    """A JSON object that rejects an unknown field by name, unless the field is null, ignored or has a no-op value."""

    model_config = ConfigDict(extra="forbid")
    ignored_fields: ClassVar[frozenset[str]] = frozenset()  # No value of these affects the response.
    no_op_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # By field, the values that request the default.

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, data: object) -> object:
        """Return `data` without its null, ignored and no-op fields, and with only its first few unknown ones."""
        if not isinstance(data, dict):
            return data
        fields = {name: value for name, value in data.items() if value is not None and name not in cls.ignored_fields}
        fields = {name: value for name, value in fields.items() if value not in cls.no_op_values.get(name, ())}
        known_names = fields.keys() & cls.model_fields.keys()
        unknown_names = [name for name in fields if name not in cls.model_fields]
        return {name: fields[name] for name in (*known_names, *unknown_names[:_MAX_REPORTED_UNKNOWN_FIELDS])}


class _BoundedBodyRequest(Request):
    """A request that limits how many objects its JSON body or its form is parsed into."""

    @override
    async def body(self) -> bytes:
        """Parse the body into the cache of `Request.json`, and return only its first byte, so that no copy is kept.

        Unlike the standard library's parser, pydantic's rejects lone surrogates and NaN.
        """
        if "json" not in self.headers.get("content-type", "").lower():
            raise UsageError("The body must be JSON, with the header Content-Type: application/json.")
        body = bytearray()
        delimiter_count = 0
        async for chunk in self.stream():
            body += chunk
            delimiter_count += sum(map(chunk.count, b",[{"))
            if delimiter_count > _MAX_JSON_DELIMITERS:
                raise TooLargeError(f"The body has more than {_MAX_JSON_DELIMITERS} commas and brackets.")
        try:
            self._json = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise UsageError(f"The body is not JSON ({error}).") from None
        return bytes(body[:1])

    @override
    def form(self, **_: Any) -> Any:
        return super().form(max_files=1, max_fields=_MAX_FORM_FIELDS, max_part_size=_MAX_FORM_FIELD_BYTES)


class BoundedBodyRoute(APIRoute):
    """A route that parses its body with the limits of `_BoundedBodyRequest`."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_bounded_request(request: Request) -> Response:
            return await handle_request(_BoundedBodyRequest(request.scope, request.receive))

        return handle_bounded_request


def get_upload_filename(upload: UploadFile) -> str:
    """Return the filename that the client sent, truncated to `_MAX_FILENAME_CHARS`, or "" if it sent none."""
    return (upload.filename or "")[:_MAX_FILENAME_CHARS]


def check_model_name(requested_name: str | None, model: LoadedModel) -> None:
    """Raise `ModelNotFoundError` unless `requested_name` is empty, "default" or a name of `model`.

    The comparison ignores case, and any organization or directory prefix.
    """

    def normalize_name(name: str) -> str:
        return name.strip().rstrip("/").rpartition("/")[2].lower()

    accepted_names = (normalize_name(model.name), normalize_name(model.processor.name), "default")
    if requested_name and normalize_name(requested_name) not in accepted_names:
        raise ModelNotFoundError(f"This server runs {model.name}, and no other model.")
