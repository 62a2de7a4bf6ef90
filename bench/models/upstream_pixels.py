"""The images that upstream's Unlimited-OCR pipeline produces for a PDF page. It shares no code with the renderer."""

import math

import numpy as np
import pymupdf
from PIL import ImageOps


def rasterize_at_300_dpi(path, page_number):
    with pymupdf.open(path) as document:
        return document[page_number - 1].get_pixmap(dpi=300).pil_image()


def pad_to_base_image(image):
    """Resize and pad a PIL `image` with gray to the base mode's uint8 array of shape [1024, 1024, 3]."""
    return np.asarray(ImageOps.pad(image, (1024, 1024), color=(127, 127, 127)))


def render_upstream_base_image(path, page_number):
    return pad_to_base_image(rasterize_at_300_dpi(path, page_number))


def compute_psnr(actual, expected):
    """Return the peak signal-to-noise ratio of two uint8 images in dB, without the rows and columns of gray padding."""
    is_page = (actual != 127).any(2) | (expected != 127).any(2)
    squared_errors = (actual.astype(float) - expected)[np.ix_(is_page.any(1), is_page.any(0))] ** 2
    return 10 * math.log10(255**2 / squared_errors.mean()) if squared_errors.any() else math.inf
