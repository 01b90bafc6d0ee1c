import io
from contextlib import redirect_stderr

import numpy as np
import pytest
from helpers import run_python
from PIL import Image
from skimage import data

from numbaconv import models, nn, photos
from numbaconv.nn.files import read_metadata
from numbaconv.training.classifier import Classifier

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
