"""Decode an image file, upright, to the very numbers that it holds.

Pillow decodes 8-bit images. It would cut deeper colour down to 8 bits and misread several kinds of
TIFF, so deeper PNGs and TIFFs go to libraries that keep every bit.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import EXTRASAMPLES, TiffImageFile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

MOST_PIXELS = 500_000_000  # the largest cameras give about 400 million, by shifting their sensor
PNG_SIGNATURE, PNG_DEPTH_OFFSET = b"\x89PNG", 24
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_CHANNELS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
# The axes to flip for each EXIF orientation. From 5 on, rows and columns are exchanged first.
FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
FIRST_FRAME_ONLY = "only the first of its frames is read"
COLOUR_ONLY = "its extra channels are not read"


class Picture(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3), in the file's own type
    opacity: np.ndarray | None = None  # (height, width, 1), from 0 to 1
    remarks: tuple[str, ...] = ()  # on what else the file holds


class Header(NamedTuple):
    """What is known of an open file before it is decoded."""

    area: int
    channels: int
    is_8_bit: bool
    decode: Callable[[], Picture]


def read_picture(path: Path) -> Picture:
    with open_image(path) as header:
        return header.decode()


@contextmanager
def open_image(path: Path) -> Iterator[Header]:
    """Open an image without decoding it yet. Any failure while it is open names the file."""
    try:
        # Given a path, Pillow maps the file into memory, and then scrambles a rotated TIFF.
        with _large_images(), path.open("rb") as file:
            header = _header(file)
            if header.area > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield header
    except Exception as error:  # on damaged bytes, the decoders raise errors of many kinds
        raise ValueError(f"cannot read the image {path}: {_cause(error)}") from None


@contextmanager
def _large_images() -> Iterator[None]:
    """Put our limit in place of Pillow's, which a telephone's camera exceeds."""
    theirs = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it warns from here on, and refuses from twice this
    try:
        with warnings.catch_warnings(action="ignore"):  # it also warns of odd EXIF tags
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than {MOST_PIXELS:,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return "cannot identify image file; JPEG, PNG, TIFF, WebP, GIF and BMP are among those read"
    return getattr(error, "strerror", None) or str(error) or "it is damaged"


def _header(file: BufferedReader) -> Header:
    start = file.peek()
    if start.startswith(TIFF_SIGNATURES):
        tiff = tifffile.TiffFile(file)
        page = tiff.pages.first
        is_8_bit = page.dtype in (np.uint8, np.bool_)
        if not is_8_bit and (channels := TIFF_CHANNELS.get(PHOTOMETRIC(page.photometric))):
            decode = partial(_decode_tiff, tiff, channels)
            return Header(page.imagelength * page.imagewidth, channels, False, decode)
    image = Image.open(file)
    area = image.width * image.height
    if start.startswith(PNG_SIGNATURE) and start[PNG_DEPTH_OFFSET] == 16:
        channels = 3 if start[PNG_DEPTH_OFFSET + 1] & 2 else 1  # the colour type's bit for colour
        return Header(area, channels, False, partial(_decode_png, file, image, channels))
    channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    is_8_bit = not image.mode.startswith(("I", "F"))
    return Header(area, channels, is_8_bit, partial(_decode_with_pillow, image, channels, is_8_bit))


def _decode_with_pillow(image: Image.Image, channels: int, is_8_bit: bool) -> Picture:
    remarks = tuple(_left_out_by_pillow(image))
    ImageOps.exif_transpose(image, in_place=True)
    if is_8_bit:
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        mode = "L" if channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return Picture(np.atleast_3d(np.asarray(image)), None, remarks)


def _left_out_by_pillow(image: Image.Image) -> Iterator[str]:
    # The other frames of a telephone's JPEG are its previews and depth maps.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        yield FIRST_FRAME_ONLY
    if isinstance(image, TiffImageFile) and 0 in image.tag_v2.get(EXTRASAMPLES, ()):
        yield COLOUR_ONLY  # 0 marks a channel that is not alpha, such as infrared
    if isinstance(image, PpmImageFile) and image.mode == "RGB":
        *_, arguments = image.tile[0]  # the decoder's, which end with white unless that is 255
        if isinstance(arguments, tuple) and arguments[-1] > 255:
            yield "its colour is read at 8 bits; a PNG or a TIFF would keep them all"


def _decode_png(file: BufferedReader, image: Image.Image, channels: int) -> Picture:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    samples = _upright(np.atleast_3d(imagecodecs.png_decode(file.read())), orientation)
    has_alpha = samples.shape[2] > channels
    return Picture(samples[..., :channels], samples[..., -1:] / 65535 if has_alpha else None)


def _decode_tiff(tiff: tifffile.TiffFile, channels: int) -> Picture:
    page = tiff.pages.first
    # Its axes are (planes, depth, height, width, interleaved), and channels lie on either end.
    samples = np.concatenate(page.asarray(squeeze=False)[:, 0], axis=-1)
    if samples.dtype.kind not in "fiu":
        raise ValueError(f"its pixels are {samples.dtype}, not integers or floats")
    samples = _upright(samples, page.tags.valueof("Orientation", 1))
    values, opacity = samples[..., :channels], None
    full = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
    if page.extrasamples[:1] in [(EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)]:
        opacity = (samples[..., channels, None] / full).clip(0, 1)
        if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:  # already multiplied by the opacity
            straight = values / np.where(opacity > 0, opacity, 1)
            values = (straight if full == 1 else straight.clip(0, full)).astype(values.dtype)
    if page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:
        values = ~values if values.dtype.kind == "i" else full - values
    left_out = {
        FIRST_FRAME_ONLY: len(tiff.pages) > 1 or page.imagedepth > 1,
        COLOUR_ONLY: samples.shape[2] > channels + (opacity is not None),
    }
    return Picture(
        values, opacity, tuple(remark for remark, applies in left_out.items() if applies)
    )


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return np.flip(samples, FLIPS.get(orientation, ()))
