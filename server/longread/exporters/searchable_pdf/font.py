"""A PDF font that encodes any characters and draws no glyph."""

import io
import zlib
from collections.abc import Iterable

import pymupdf
from fontTools.fontBuilder import FontBuilder
from fontTools.ttLib.tables._g_l_y_f import Glyph

from longread.exporters.glyph_widths import estimate_glyph_width

FONT_ASCENT = 0.8  # ems
FONT_DESCENT = 0.2  # ems
_FONT_NAME = "LongreadInvisible"
_UNITS_PER_EM = 1000
_MAX_CMAP_SECTION_ENTRIES = 100  # the CMap format's limit


class GlyphlessFont:
    """A font in `pdf_document` for exactly `characters`, whose codes count from 1 in sorted order."""

    def __init__(self, pdf_document: pymupdf.Document, characters: Iterable[str]) -> None:
        self._pdf_document = pdf_document
        self._codes = {character: code for code, character in enumerate(sorted(set(characters)), 1)}
        self.xref = self._add_font_objects()
        self.resource_name = f"Longread{self.xref}"  # among a page's resources

    def encode_text(self, text: str) -> str:
        """Return `text` as a PDF hexadecimal string of this font's codes."""
        return f"<{''.join(f'{self._codes[character]:04X}' for character in text)}>"

    def _add_font_objects(self) -> int:
        """Add the Type 0 font and the objects that it refers to, and return its xref."""
        ascent = round(FONT_ASCENT * _UNITS_PER_EM)
        descent = -round(FONT_DESCENT * _UNITS_PER_EM)
        program = _build_font_program()
        descriptor = add_pdf_object(
            self._pdf_document,
            f"<</Type/FontDescriptor/FontName/{_FONT_NAME}/Flags 4"
            f"/FontBBox[0 {descent} {_UNITS_PER_EM} {ascent}]/ItalicAngle 0"
            f"/Ascent {ascent}/Descent {descent}/CapHeight {ascent}/StemV 80"
            f"/FontFile2 {add_pdf_stream(self._pdf_document, program, f'/Length1 {len(program)}')} 0 R>>",
        )
        glyphs = add_pdf_stream(self._pdf_document, b"\0\1" * (1 + len(self._codes)))
        widths = " ".join(str(round(estimate_glyph_width(character) * _UNITS_PER_EM)) for character in self._codes)
        descendant = add_pdf_object(
            self._pdf_document,
            f"<</Type/Font/Subtype/CIDFontType2/BaseFont/{_FONT_NAME}/FontDescriptor {descriptor} 0 R/W[1[{widths}]]"
            f"/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>/CIDToGIDMap {glyphs} 0 R>>",
        )
        return add_pdf_object(
            self._pdf_document,
            f"<</Type/Font/Subtype/Type0/BaseFont/{_FONT_NAME}/Encoding/Identity-H/DescendantFonts[{descendant} 0 R]"
            f"/ToUnicode {add_pdf_stream(self._pdf_document, self._build_to_unicode_cmap())} 0 R>>",
        )

    def _build_to_unicode_cmap(self) -> bytes:
        pairs = [
            f"<{code:04X}> <{character.encode('utf-16-be', 'replace').hex()}>"
            for character, code in self._codes.items()
        ]
        sections = (
            pairs[offset : offset + _MAX_CMAP_SECTION_ENTRIES]
            for offset in range(0, len(pairs), _MAX_CMAP_SECTION_ENTRIES)
        )
        lines = [
            "/CIDInit /ProcSet findresource begin 12 dict begin begincmap",
            "/CIDSystemInfo <</Registry (Adobe) /Ordering (UCS) /Supplement 0>> def",
            "/CMapName /Adobe-Identity-UCS def /CMapType 2 def",
            "1 begincodespacerange <0000> <FFFF> endcodespacerange",
            *(line for section in sections for line in (f"{len(section)} beginbfchar", *section, "endbfchar")),
            "endcmap CMapName currentdict /CMap defineresource pop end end",
        ]
        return "\n".join(lines).encode()


def add_pdf_object(pdf_document: pymupdf.Document, object_source: str) -> int:
    """Add an indirect object, and return its xref."""
    xref: int = pdf_document.get_new_xref()
    pdf_document.update_object(xref, object_source)
    return xref


def add_pdf_stream(pdf_document: pymupdf.Document, data: bytes, dictionary_entries: str = "") -> int:
    """Add a Flate-compressed stream object, and return its xref."""
    xref = add_pdf_object(pdf_document, f"<<{dictionary_entries}>>")
    pdf_document.update_stream(xref, zlib.compress(data), compress=False)
    pdf_document.xref_set_key(xref, "Filter", "/FlateDecode")
    return xref


def _build_font_program() -> bytes:
    """Return a TrueType font with one empty glyph besides .notdef."""
    builder = FontBuilder(_UNITS_PER_EM)
    names = [".notdef", "blank"]
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({})
    builder.setupGlyf({name: Glyph() for name in names})
    builder.setupHorizontalMetrics(dict.fromkeys(names, (_UNITS_PER_EM // 2, 0)))
    builder.setupHorizontalHeader(
        ascent=round(FONT_ASCENT * _UNITS_PER_EM), descent=-round(FONT_DESCENT * _UNITS_PER_EM)
    )
    builder.setupNameTable({"familyName": _FONT_NAME, "styleName": "Regular", "psName": _FONT_NAME})
    builder.setupPost()
    builder.updateHead(created=0, modified=0)  # so that a document always gives the same bytes
    program = io.BytesIO()
    builder.save(program)
    return program.getvalue()
