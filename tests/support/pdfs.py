import pymupdf

from longread.documents.input_document import InputDocument
from longread.workers.messages import SummarizePage
from longread.workers.process import RenderWorker
from longread_backends.models.unlimited_ocr.image_processor import UnlimitedOcrImageProcessor


def build_pdf(*texts, password=None, owner_password=None):
    """Return a PDF with a page of 300 by 200 points for each text. An empty text makes a blank page."""
    document = pymupdf.open()
    for text in texts:
        document.new_page(width=300, height=200).insert_text((30, 50), text, fontsize=14)
    encryption = pymupdf.PDF_ENCRYPT_AES_256 if password or owner_password else pymupdf.PDF_ENCRYPT_NONE
    return document.tobytes(encryption=encryption, user_pw=password, owner_pw=owner_password)


def build_nested_forms_pdf():
    """Return a PDF whose first page draws 2**40 nested form XObjects. Its second page is ordinary."""
    document = pymupdf.open(stream=build_pdf("first", "second"))
    inner = None
    for _ in range(40):
        xref = document.get_new_xref()
        resources = f"/Resources<</XObject<</F {inner} 0 R>>>>" if inner else ""
        document.update_object(xref, f"<</Type/XObject/Subtype/Form/BBox[0 0 9 9]{resources}>>")
        document.update_stream(xref, b"/F Do /F Do" if inner else b" ")
        inner = xref
    document.xref_set_key(document[0].xref, "Resources", f"<</XObject<</F {inner} 0 R>>>>")
    document.update_stream(document[0].get_contents()[0], b"/F Do")
    return document.tobytes()


def build_png(text):
    return pymupdf.open(stream=build_pdf(text))[0].get_pixmap().tobytes("png")


def summarize_page(path, page_number=1):
    return RenderWorker().handle_request(
        SummarizePage(InputDocument(path, None), page_number, UnlimitedOcrImageProcessor(use_tiles=False))
    )[0]
