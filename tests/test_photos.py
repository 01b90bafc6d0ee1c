import numpy as np
import pytest
from PIL import Image

from numbaconv import photos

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


def test_photos_are_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: stored on its side
    Image.fromarray(np.rot90(GRAY)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_allclose(
        photos.read_photo(tmp_path / "turned.png", 8)[0], GRAY / 255, atol=1e-6
    )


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
