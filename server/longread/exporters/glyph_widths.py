"""Estimate character widths, in any script, when the font is unknown."""

import unicodedata
from functools import cache

_WIDTHS_EM = {" ": 0.3, "ijl.,:;'’|!": 0.27, "ftrI()[]-/": 0.34, "mwMW%—": 0.82, "acesz": 0.46}


@cache
def estimate_glyph_width(character: str) -> float:
    """Return the likely advance width of `character`, in ems."""
    if unicodedata.east_asian_width(character) in "WF":
        return 1
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0.02  # not 0, since viewers drop a glyph that is drawn over an identical one
    base = unicodedata.normalize("NFD", character)[0]
    return next(
        (width for characters, width in _WIDTHS_EM.items() if base in characters), 0.68 if base.isupper() else 0.51
    )
