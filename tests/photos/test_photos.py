import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from numbaconv import photos
from numbaconv.photos import decoding

GRAY = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *(
            (f"{mode}.png", Image.fromarray(GRAY).convert(mode))
            for mode in ("L", "P", "LA", "RGBA")
        ),
        ("cmyk.tif", Image.fromarray(GRAY).convert("CMYK")),
        ("16-bit.png", Image.fromarray(GRAY.astype(np.uint16) * 257)),
        ("big-endian.tif", Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(np.float32(GRAY / 255))),
        ("no-data.tif", Image.fromarray(np.float32(np.where(GRAY, GRAY / 255, np.nan)))),
    ],
)
def test_photos_in_any_mode(name, image, tmp_path):
    image.save(tmp_path / name)
    np.testing.assert_allclose(photos.read_photo(tmp_path / name, 8), [GRAY / 255] * 3, atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "name", ["L.png", "I;16.png", "L.tif", "P.tif", "RGBA.tif", "CMYK.tif", "I;16.tif", "F.tif"]
)
def test_photos_are_turned_upright(name, orientation, tmp_path):
    upright = GRAY[:5]
    stored = [
        *(upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]),
        *(upright.T, np.rot90(upright), upright[::-1, ::-1].T, np.rot90(upright, -1)),
    ][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).convert(name[:-4]).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(decoding.read_picture(tmp_path / name).values[..., 0], upright)


@pytest.mark.parametrize("dtype", ["i1", "<u2", ">u2", ">i2", "<u4", ">i4", "<f2", ">f4", "<f8"])
@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_a_tiff_keeps_every_bit(dtype, compression, planes, random, tmp_path):
    values = random.integers(-(2**15), 2**15, (5, 7, 3)).astype(dtype)
    stored = values if planes == "contig" else np.moveaxis(values, 2, 0)
    options = {"photometric": "rgb", "planarconfig": planes, "compression": compression}
    tifffile.imwrite(tmp_path / "deep.tif", stored, **options)
    np.testing.assert_array_equal(decoding.read_picture(tmp_path / "deep.tif").values, values)


def test_16_bits_look_as_8_do(tmp_path):
    deep, alpha = GRAY * np.uint16(257), GRAY.T * np.uint16(257)
    Image.fromarray(deep).save(tmp_path / "keyed.png", transparency=int(deep[2, 2]))
    tifffile.imwrite(tmp_path / "negative.tif", ~deep, photometric="miniswhite")
    imagecodecs.imwrite(tmp_path / "alpha.png", np.dstack([deep, alpha]))
    for kind, colour in (("unassalpha", deep), ("assocalpha", np.uint16(deep / 65535 * alpha))):
        samples = np.dstack([colour, colour, colour, alpha])
        tifffile.imwrite(tmp_path / f"{kind}.tif", samples, photometric="rgb", extrasamples=[kind])
    on_paper = 1 - (1 - deep / 65535) * alpha / 65535
    for name, expected in {
        "keyed.png": np.where(deep == deep[2, 2], 1, GRAY / 255),
        "negative.tif": GRAY / 255,
        **dict.fromkeys(("alpha.png", "unassalpha.tif", "assocalpha.tif"), on_paper),
    }.items():
        np.testing.assert_allclose(photos.read_photo(tmp_path / name, 8)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "options", "remark"),
    [
        (np.float32(np.where(GRAY, GRAY / 255, np.nan)), {}, "NaNs and infinities"),
        (GRAY / 10 - 30, {}, "black to white is taken to be -30 to -4.8"),
        (np.uint16([GRAY, GRAY]) * 257, {"photometric": "minisblack"}, "first of its frames"),
        (np.dstack([GRAY] * 4), {"photometric": "rgb", "extrasamples": [0]}, "extra channels"),
        (np.dstack([GRAY / 255] * 5), {"planarconfig": "contig"}, "extra channels"),
    ],
)
def test_what_is_guessed_or_left_out_is_said(values, options, remark, tmp_path):
    tifffile.imwrite(tmp_path / "odd.tif", values, **options)
    notes = []
    photos.Preparation(8, (0.5,), (0.25,)).read(tmp_path / "odd.tif", notes.append)
    assert [remark in note for note in notes] == [True]


@pytest.mark.parametrize(("white", "count"), [(255, 0), (65535, 1)])
def test_deep_colour_in_a_ppm_gets_a_remark(white, count, tmp_path):
    (tmp_path / "dot.ppm").write_bytes(b"P6 1 1 %d " % white + bytes(6))
    assert len(decoding.read_picture(tmp_path / "dot.ppm").remarks) == count


def white_png(width, height, rows):
    """A PNG of one bit a pixel that holds so many rows, made with little time or memory."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">2I5B", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + b"\xff" * (width // 8)) * rows, 1)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))


def test_200_megapixels_are_read_and_600_refused(tmp_path):
    pillows_limit, path = Image.MAX_IMAGE_PIXELS, tmp_path / "large.png"
    path.write_bytes(white_png(16320, 12240, rows=12240))
    assert (photos.Preparation(8, (0,), (1,), crop=0.9).read(path) == 1).all()
    path.write_bytes(white_png(30000, 20000, rows=1))
    with pytest.raises(ValueError, match=r"large.png: it has more than 500,000,000 pixels"):
        photos.read_photo(path, 8)
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("P", {"transparency": 0})])
def test_transparency_is_white(mode, options, tmp_path):
    Image.new(mode, (4, 4)).save(tmp_path / "clear.png", **options)
    assert (photos.read_photo(tmp_path / "clear.png", 4) == 1).all()


@pytest.mark.parametrize(
    ("sides", "resized", "corner"),
    [((451, 300), (384, 256), (80, 16)), ((30, 47), (256, 401), (16, 88))],
)
def test_the_crop_is_that_of_a_resize_then_a_crop(sides, resized, corner, random, tmp_path):
    image = Image.fromarray(random.integers(0, 256, (*sides[::-1], 3), np.uint8))
    image.save(tmp_path / "noise.png")
    x = photos.Preparation(224, (0, 0, 0), (1, 1, 1), crop=0.875).read(tmp_path / "noise.png")
    left, top = corner
    whole = image.resize(resized, Image.Resampling.BILINEAR)
    expected = np.asarray(whole.crop((left, top, left + 224, top + 224))).transpose(2, 0, 1)
    np.testing.assert_allclose(x[0] * 255, expected, atol=1e-4)


@pytest.mark.parametrize("sides", [(1, 1), (300_000, 1), (1, 300_000)])
@pytest.mark.parametrize("crop", [0.95, 1.0, None])
def test_any_aspect_ratio(sides, crop, tmp_path):
    Image.new("L", sides, 153).save(tmp_path / "strip.png")
    x = photos.Preparation(224, (0.5,), (0.1,), crop).read(tmp_path / "strip.png")
    assert (x.shape, x.dtype) == ((1, 1, 224, 224), np.float32)
    np.testing.assert_allclose(x, 1, rtol=1e-5)


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "tif", "webp"])
def test_a_damaged_photo_is_read_or_named(suffix, random, tmp_path):
    path = tmp_path / f"damaged.{suffix}"
    Image.fromarray(GRAY).save(path)
    whole, messages = path.read_bytes(), set()
    for length in random.integers(0, len(whole), 40):
        path.write_bytes(whole[:length])
        try:
            photos.read_photo(path, 8)
        except ValueError as error:
            messages.add(str(error).partition(": ")[0])
    assert messages == {f"cannot read the image {path}"}
