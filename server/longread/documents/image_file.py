"""Read image files with Pillow. Each frame of a TIFF is a page."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin
from pillow_heif import register_heif_opener

from longread.common.errors import TooLargeError
from longread.documents.raster import RasterizedPage
from longread_backends.layout.geometry import BoundingBox
from longread_backends.models.image_processor import ImageProcessor

MAX_IMAGE_PIXELS = 250_000_000
_POINTS_PER_INCH = 72
_MAX_SCREEN_DPI = 97  # A resolution up to this does not indicate a physical size.
_MAX_DEFAULT_PAGE_SIDE_POINTS = 842  # the longer side of an image that has no physical size
# A bilevel image whose horizontal dpi over its vertical dpi is in this range is a fax with non-square pixels.
_MIN_FAX_DPI_RATIO = 1.5
_MAX_FAX_DPI_RATIO = 2.5
_QUARTER_TURNS_BY_EXIF_ORIENTATION = {1: 0, 8: 1, 3: 2, 6: 3}  # The other orientations are mirrored.
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_EXIF_ORIENTATIONS = (5, 6, 7, 8)
_SUPPORTED_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "AVIF", "HEIF", "PPM")


class ImageFile:
    """An open image file. Page numbers start at 1, and `quarter_turns` are counterclockwise."""

    def __init__(self, path: Path) -> None:
        """Open `path`. Raise UnidentifiedImageError for an unsupported format, and TooLargeError for a huge image."""
        register_heif_opener(thumbnails=False)
        Image.MAX_IMAGE_PIXELS = None  # `_load_frame` applies this module's limit to each frame instead.
        self._path = path
        # Cached because loading a TIFF frame applies its orientation tag and then removes the tag.
        self._has_swapped_axes_by_page: dict[int, bool] = {}
        self._image = Image.open(path, formats=_SUPPORTED_FORMATS)
        self.page_count: int = getattr(self._image, "n_frames", 1) if self._image.format == "TIFF" else 1
        if self.page_count == 1 and self._is_frame_too_large():
            self.close()
            raise _create_too_large_error()

    def is_image_only(self, page_number: int) -> bool:
        return True

    def rasterize_page(
        self, page_number: int, image_processor: ImageProcessor, quarter_turns: int = 0
    ) -> RasterizedPage:
        """Return the page at its native resolution, rotated by `quarter_turns`. `image_processor` is not used."""
        page_size, image = self._load_frame(page_number)
        return RasterizedPage(page_size, image.rotate(90 * quarter_turns, expand=True) if quarter_turns else image)

    def crop_page(self, page_number: int, quarter_turns: int, box: BoundingBox, size: tuple[int, int]) -> Image.Image:
        """Return `box`, in fractions of the page rotated by `quarter_turns`, as an RGB image of `size` pixels."""
        _, image = self._load_frame(page_number)
        image = image.rotate(90 * quarter_turns, expand=True)
        left, top, right, bottom = (edge * extent for edge, extent in zip(box, image.size * 2, strict=True))
        return image.resize(size, Image.Resampling.LANCZOS, (left, top, right, bottom))

    def prepare_pdf_image(self, page_number: int) -> tuple[tuple[float, float], Image.Image, tuple[bytes, int] | None]:
        """Return the page's size in points and its upright image, for embedding in a PDF.

        For a JPEG that can be embedded without re-encoding, the third value is the file's bytes and the quarter turns
        that its EXIF orientation requires. Otherwise it is None.
        """
        _, image = self._load_frame(page_number)
        dpi = float(self._image.info.get("dpi", (0,))[0])
        if dpi > _MAX_SCREEN_DPI:
            points_per_pixel = _POINTS_PER_INCH / dpi
        else:
            points_per_pixel = min(1, _MAX_DEFAULT_PAGE_SIDE_POINTS / max(image.size))
        page_size = image.width * points_per_pixel, image.height * points_per_pixel
        quarter_turns = _QUARTER_TURNS_BY_EXIF_ORIENTATION.get(self._read_exif_orientation())
        if self._image.format in ("JPEG", "MPO") and self._image.mode != "CMYK" and quarter_turns is not None:
            return page_size, image, (self._path.read_bytes(), quarter_turns)
        if self._image.mode in ("1", "L"):
            image = image.convert(self._image.mode, dither=Image.Dither.NONE)
        return page_size, image, None

    def close(self) -> None:
        self._image.close()

    def _load_frame(self, page_number: int) -> tuple[tuple[int, int], Image.Image]:
        """Return the frame's pixel size and its RGB image, both with the EXIF orientation applied.

        A fax's image, but not the returned size, is stretched to square pixels. Raise TooLargeError for a huge frame.
        """
        self._image.seek(page_number - 1)
        if self._is_frame_too_large():
            raise _create_too_large_error()
        has_swapped_axes = self._has_swapped_axes_by_page.setdefault(
            page_number, self._read_exif_orientation() in _AXIS_SWAPPING_EXIF_ORIENTATIONS
        )
        image = _convert_to_rgb(self._image)
        transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(self._read_exif_orientation())
        if transpose is not None:
            image = image.transpose(transpose)
        x_dpi, y_dpi = self._image.info.get("dpi", (1, 1))
        if self._image.mode == "1" and _MIN_FAX_DPI_RATIO * y_dpi < x_dpi < _MAX_FAX_DPI_RATIO * y_dpi:
            x_scale, y_scale = (x_dpi / y_dpi, 1) if has_swapped_axes else (1, x_dpi / y_dpi)
            return image.size, image.resize((round(image.width * x_scale), round(image.height * y_scale)))
        return image.size, image

    def _read_exif_orientation(self) -> int:
        """Return the current frame's EXIF orientation, or 1 if it is missing or unreadable.

        Viewers display an image with damaged EXIF data, whereas Pillow's `exif_transpose` fails on any damaged tag.
        """
        with suppress(Exception):
            return int(self._image.getexif().get(ExifTags.Base.Orientation, 1))
        return 1

    def _is_frame_too_large(self) -> bool:
        return self._image.width * self._image.height > MAX_IMAGE_PIXELS


def _create_too_large_error() -> TooLargeError:
    return TooLargeError(f"The image has more than {MAX_IMAGE_PIXELS // 10**6} million pixels.")


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, composited over white."""
    # Rescale high-bit-depth grayscale by its maximum: Pillow would clip at 255, and scanners rarely use all 16 bits.
    if image.mode[0] in "IF":
        pixels = np.asarray(image, np.float32)
        if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # WhiteIsZero
            pixels = pixels.max() - pixels  # Pillow inverts only images of up to 8 bits.
        image = Image.fromarray((pixels * (255 / (pixels.max() or 1))).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
