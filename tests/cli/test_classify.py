import io
import json
import lzma
from contextlib import redirect_stderr

import imagecodecs
import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from skimage import data

from numbaconv import models, nn, photos
from numbaconv.nn.files import read_metadata
from numbaconv.photos.scales import Scale
from numbaconv.training.classifier import Classifier
from tests.helpers import STORED, run_python

CATS = [285, 281, 282]  # Egyptian, tabby, tiger


@pytest.fixture
def cat(tmp_path):
    Image.fromarray(data.chelsea()).save(tmp_path / "[bold]cat.png", compress_level=1)
    return tmp_path / "[bold]cat.png"


@pytest.fixture
def weights(tmp_path):
    preparation = photos.Preparation(32, (0.5,), (0.25,))
    model = models.lenet5(num_classes=7)
    Classifier("lenet5", model, list("abcdefg"), preparation).save(tmp_path / "mine.safetensors")
    return tmp_path / "mine.safetensors"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet18", (2.4170, -1.5846, -2.4996)), ("resnet50", (0.9824, -0.3573, -0.4806))],
)
def test_pretrained_logits(name, expected, cat):
    classifier = Classifier.pretrained(name)
    x = classifier.preparation.read(cat)
    for model in (classifier.model, classifier.model.freeze()):
        logits = model(x)[0]
        assert np.argsort(-logits)[:3].tolist() == CATS
        np.testing.assert_allclose(logits[CATS], expected, atol=1e-3)


def test_the_top_five_by_name(cat, command):
    status, text = command("classify", cat)
    heading, *rows = text.splitlines()
    shares, names = zip(*(row.split("%  ") for row in rows), strict=True)
    assert (status, heading, len(rows)) == (0, str(cat), 5)
    assert names[:3] == ("Egyptian cat", "tabby, tabby cat", "tiger cat")
    assert float(shares[0]) / float(shares[1]) == pytest.approx(np.exp(2.4170 + 1.5846), rel=0.05)


def test_cached_weights_need_no_request(tmp_path):
    Classifier.pretrained("resnet18")
    code = """
        import os, socket
        silent_hub = socket.create_server(("127.0.0.1", 0))
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        from select import select
        from numbaconv.training.classifier import Classifier
        name = Classifier.pretrained("resnet18").classes[285]
        waiting, _, _ = select([silent_hub], [], [], 0)
        print(name, len(waiting))
    """
    only_the_weights = {"HF_HOME": tmp_path, "HF_HUB_CACHE": HF_HUB_CACHE}
    output = run_python(code, **only_the_weights, HF_HUB_ETAG_TIMEOUT=1, no_proxy="127.0.0.1")
    assert output == "Egyptian cat 0"


def write_samples(folder):
    """Image files of each depth, none of which format 1's release scrambled or inverted."""
    levels = np.arange(40 * 50 * 4).reshape(40, 50, 4) ** 2 // 7 % 65536
    levels = levels * np.linspace(0, 1, 50)[:, None]
    for name, values in {
        "grey.png": np.uint8(levels[..., 0] / 257),
        "alpha.png": np.uint8(levels / 257),
        "deep.png": np.uint16(levels[..., 0]),
        "deep colour.png": np.uint16(levels[..., :3]),
        "unit.tif": np.float32(levels[..., 0] / 99999),
        "large.tif": np.float32(levels[..., 0] / 99 - 100),
        "integers.tif": np.int32(levels[..., 0] / 2),
    }.items():
        if name.endswith("tif"):
            Image.fromarray(values).save(folder / name)
        else:
            imagecodecs.imwrite(folder / name, values)


def test_format_1_classifies_as_it_did(tmp_path):
    path = tmp_path / "old.safetensors"
    path.write_bytes(lzma.decompress((STORED / "format_1.safetensors.xz").read_bytes()))
    write_samples(tmp_path)
    classifier = Classifier.load(path)
    assert (classifier.name, classifier.classes) == ("lenet5", ["0", "1", "2"])
    assert (classifier.preparation.channels, classifier.preparation.size) == (3, 32)
    for name, expected in json.loads((STORED / "format_1.json").read_text()).items():
        odds = np.exp(classifier.model(classifier.preparation.read(tmp_path / name))[0])
        np.testing.assert_allclose(odds / odds.sum(), expected, atol=1e-5, err_msg=name)


def test_a_photo_on_another_scale_gets_a_note(weights, command, tmp_path):
    classifier = Classifier.load(weights)
    ten_bits = photos.Preparation(32, (0.5,), (0.25,), scales={"uint16": Scale(0, 1023)})
    classifier._replace(preparation=ten_bits).save(weights)
    for name, level in (("fits.png", 900), ("bright.png", 60000)):
        Image.new("I;16", (8, 8), level).save(tmp_path / name)
    with redirect_stderr(io.StringIO()) as errors:
        status, _ = command("classify", *tmp_path.glob("*.png"), "--weights", weights)
    assert (status, errors.getvalue().count("Note")) == (0, 1)
    assert "bright.png: its values are far from" in errors.getvalue()


def test_bad_photos_are_named_and_the_rest_classified(cat, weights, command, tmp_path):
    with redirect_stderr(io.StringIO()) as errors:
        status, text = command("classify", "[/missing].png", tmp_path, cat, "--weights", weights)
    assert status == 1
    assert text.startswith(f"{cat}\n")
    assert text.count("%") == 5
    assert "cannot read the image [/missing].png" in errors.getvalue()
    assert f"cannot read the image {tmp_path}:" in errors.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "lenet5"], "without --weights, --model must be one of"),
        (["--device", "tpu"], "device must be one of"),
        (["--weights", "missing.safetensors"], "missing.safetensors"),
        (["--weights", __file__], __file__),
    ],
)
def test_errors_are_one_message(options, message, cat, command):
    error, text = command("classify", cat, *options)
    assert message in error
    assert not text


def test_the_model_must_be_that_of_the_weights(cat, weights, command):
    error, _ = command("classify", cat, "--weights", weights, "--model", "resnet18")
    assert error.endswith("holds a lenet5")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": None}, "`numbaconv train` did not save it"),
        ({"model": "vgg99"}, "its model must be one of"),
        ({"model": "unet"}, "its model must be one of"),
        ({"channels": "2"}, "photographs have 1 or 3"),
        ({"size": "99"}, "lenet5 cannot take its size, 99"),
        ({"std": "[0]"}, "do not suit 1 channels"),
        ({"scales": None}, "do not give a black and a greater white"),
        ({"scales": '{"float": [1, 1]}'}, "do not give a black and a greater white"),
        ({"classes": "["}, "cannot read"),
        ({"classes": '["a", "b"]'}, "shape"),
    ],
)
def test_weights_with_wrong_metadata(change, message, cat, weights, command):
    metadata = {key: text for key, text in (read_metadata(weights) | change).items() if text}
    nn.save(models.lenet5(num_classes=7), weights, metadata)
    error, _ = command("classify", cat, "--weights", weights)
    assert message in error


def test_the_commands_start_without_the_slow_imports():
    slow = "{'matplotlib', 'pooch', 'huggingface_hub'}"
    assert run_python(f"import sys, numbaconv.cli; print({slow} & set(sys.modules))") == "set()"
