import json

import numpy as np
import pytest
from helpers import needs
from PIL import Image

from numbaconv import cli, functional, photos


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command; return its exit status or error message, and what it printed."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["numbaconv", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_the_demo(command):
    status, text = command("profile", "simple_cnn", "--check")
    assert status == 0
    for expected in ("grace_hopper.jpg", "288,298", "38,634,752", "36x36", "GFLOP/s", "error"):
        assert expected in text


@needs("emulator")
def test_the_emulator_checks_but_never_times(command):
    status, text = command("profile", "--device", "emulator", "--check", "--size", 8, "--json")
    layers = json.loads(text)["layers"]
    assert status == 0
    assert {(layer["forward_seconds"], layer["backward_seconds"]) for layer in layers} == {
        (None, None)
    }
    assert 0 < layers[0]["error"] <= 1e-5


def test_json(command, tmp_path):
    Image.new("L", (40, 30), 99).save(tmp_path / "mine.png")
    status, text = command(
        "profile", "--json", "--batch", 2, "--size", 8, "--image", tmp_path / "mine.png"
    )
    first = json.loads(text)["layers"][0]
    assert (status, first["output_shape"], "error" in first) == (0, [2, 32, 8, 8], False)


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_a_wrong_kernel_fails_the_check(fault, command, monkeypatch):
    right = functional.global_avg_pool2d_backward
    monkeypatch.setattr(
        functional, "global_avg_pool2d_backward", lambda *a, **k: right(*a, **k) * fault
    )
    assert (
        command("profile", "--check", "--size", 8)[0]
        == "Error: the error is over 1e-05 in layer 15"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vgg99"], "MODEL must be one of 'simple_cnn', got 'vgg99'"),
        (["--size", 4], "layer 14 (MaxPool2d) cannot take"),
        (["--batch", 10**12], "more than this machine can allocate"),
        (["--device", "tpu"], "device must be one of"),
        (["--image", "missing.png"], "cannot read the image missing.png"),
        (["--image", __file__], "cannot identify image file"),
    ],
)
def test_errors_are_one_message(arguments, message, command):
    error, text = command("profile", *arguments)
    assert message in error
    assert not text


def test_devices(command):
    status, text = command("devices")
    assert (status, [*dict.fromkeys(line.split(":")[0] for line in text.splitlines())]) == (
        0,
        ["cpu", "cuda", "emulator"],
    )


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
        ("float.tif", Image.fromarray(np.float32(GRAY / 255))),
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
