"""Serialize results as JSON, and parse pages from it."""

import json
from typing import Any

import msgspec

from longread.common.result import Page
from longread_backends.layout.blocks import Block

type JsonObject = dict[str, Any]

_LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some clients split lines at these


def to_json(result: Any) -> str:
    """Return `result` as one line of JSON. A block omits its fields that are None, except `box`."""
    return json.dumps(result, ensure_ascii=False, default=_get_json_fields).translate(_LINE_BREAK_ESCAPES)


def parse_page_json(data: bytes) -> Page:
    return msgspec.json.decode(data, type=Page)


def _get_json_fields(result: object) -> JsonObject:
    if isinstance(result, Block):
        return {name: value for name, value in vars(result).items() if value is not None or name == "box"}
    return vars(result)
