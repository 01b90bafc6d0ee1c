import io
import re
import signal
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from numbaconv import models, nn
from numbaconv.nn.files import read_metadata
from numbaconv.training import datasets, outputs
from numbaconv.training.classifier import Classifier
from numbaconv.training.loop import Trainer

NAMES = ("[/bold]", r"$\nonsense$")  # neither Rich nor Matplotlib could read these as markup
STEPS = 3  # in an epoch of `train`


@pytest.fixture
def stripes(tmp_path, monkeypatch, random):
    """Noisy 28x28 stripes, across in one class and down in the other, in the current folder."""
    across = np.tile(np.arange(28)[:, None] // 4 % 2 * 150, 28)
    labels = np.arange(42) % 2
    images = np.uint8(np.array([across, across.T])[labels] + random.integers(0, 100, (42, 28, 28)))
    monkeypatch.chdir(tmp_path)
    np.savez("stripes.npz", x=images, y=np.array(NAMES)[labels])
    return images


@pytest.fixture
def train(stripes, command):
    def run(*options, model="lenet5", epochs=2):
        return command(
            "train", model, "--data", "stripes.npz", "--batch", 11, "--epochs", epochs, *options
        )

    return run


def at_step(number, action, monkeypatch):
    """Call `action` with the optimizer after that step."""
    step, steps = nn.Adam.step, iter(range(1, 1000))

    def watched(optimizer):
        step(optimizer)
        if next(steps) == number:
            action(optimizer)

    monkeypatch.setattr(nn.Adam, "step", watched)


def written(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "stripes.npz")


def test_what_is_trained_classifies_photos(train, stripes, command):
    status, text = train(epochs=3)
    assert status == 0
    assert "34 training and 8 test images of 1x32x32, in 2 classes" in text
    assert re.findall(r"Epoch (\d)/3 .* accuracy (\S+)", text)[-1] == ("3", "100.00%")
    with Image.open("lenet5.png") as plot:
        assert plot.width > 500
    for label, name in enumerate(NAMES):
        Image.fromarray(stripes[label]).resize((90, 60)).convert("RGB").save("photo.jpg")
        status, text = command("classify", "photo.jpg", "--weights", "lenet5.safetensors")
        _, best, _ = text.splitlines()
        assert (status, best.split()[1]) == (0, name)


def test_the_seed_decides_and_no_run_replaces_another(train, tmp_path):
    for seed in (0, 0, 1):
        assert train("--seed", seed, epochs=1)[0] == 0
    first, same, other = (
        Classifier.load(tmp_path / f"lenet5{number}.safetensors").model.parameters()[0].data
        for number in ("", "-2", "-3")
    )
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
    assert len(written(tmp_path)) == 6


def test_runs_side_by_side_get_their_own_files(tmp_path):
    folder = str(tmp_path)
    with outputs.reserve(folder, "net") as first, outputs.reserve(folder, "net") as second:
        assert not set(first) & set(second)


@pytest.mark.parametrize("name", ["run.1", "run.1.safetensors"])
def test_a_named_output(name, train, tmp_path):
    assert train("--output", name, "--size", 34, epochs=1)[0] == 0
    assert written(tmp_path) == ["run.1.png", "run.1.safetensors"]
    assert Classifier.load(tmp_path / "run.1.safetensors").preparation.size == 34


def test_a_new_folder_keeps_every_run(train, tmp_path):
    for _ in range(2):
        assert train("--output", "runs/today/", epochs=1)[0] == 0
    assert written(tmp_path) == ["runs"]
    assert len(written(tmp_path / "runs/today")) == 4


def test_a_named_run_replaces_only_an_earlier_run(train, tmp_path):
    Image.new("L", (4, 4)).save("cats.png")
    photo, weights = Path("cats.png").read_bytes(), set()
    for seed in range(2):
        status, text = train("--output", "cats", "--seed", seed, epochs=1)
        assert (status, text.endswith("the plot in cats-plot1.png.\n")) == (0, True)
        weights.add(Classifier.load(Path("cats.safetensors")).model[0].weight.data.tobytes())
    assert written(tmp_path) == ["cats-plot1.png", "cats.png", "cats.safetensors"]
    assert (Path("cats.png").read_bytes(), len(weights)) == (photo, 2)


def test_other_weights_are_not_replaced(train):
    nn.save(nn.Linear(2, 2), "mine.safetensors")
    before = Path("mine.safetensors").read_bytes()
    error, _ = train("--output", "mine")
    assert "mine.safetensors exists, and `numbaconv train` did not write it" in error
    assert Path("mine.safetensors").read_bytes() == before


def test_the_scale_is_saved_with_the_weights(train, stripes, command):
    decibels = np.float32(stripes / 10 - 30)
    np.savez("stripes.npz", x=decibels, y=np.array(NAMES)[np.arange(42) % 2])
    assert train(epochs=3)[0] == 0
    for label, name in enumerate(NAMES):
        Image.fromarray(decibels[label]).save("radar.tif")
        _, text = command("classify", "radar.tif", "--weights", "lenet5.safetensors")
        assert text.splitlines()[1].split()[1] == name
    # A reader of format 1 refuses any other, and so cannot miss the scale.
    assert read_metadata("lenet5.safetensors")["numbaconv_format"] == "2"


def test_any_class_name_prints_on_any_console(train, stripes, command):
    np.savez("stripes.npz", x=stripes, y=np.array(["猫", "é"])[np.arange(42) % 2])
    Image.fromarray(stripes[0]).save("猫.png")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as console:
        assert train(epochs=1)[0] == 0
        assert command("classify", "猫.png", "--weights", "lenet5.safetensors")[0] == 0
    text = console.buffer.getvalue().decode("cp1252")
    assert (text.count("\\u732b"), text.count("é")) == (3, 2)


def test_batches_and_learning_rates(stripes, monkeypatch):
    data = datasets.load(Path("stripes.npz"), range(32, 33), 32, 0, print)
    model, seen = models.lenet5(num_classes=2), []
    trainer, loss = Trainer(model, data, 2, 11, 0.01, 0), nn.cross_entropy
    monkeypatch.setattr(
        nn, "cross_entropy", lambda y, labels: seen.append(len(y)) or loss(y, labels)
    )
    rates = []
    for _ in range(2):
        trainer.run_epoch(lambda: rates.append(trainer.optimizer.lr))
    assert seen == [11, 11, 12, 8] * 2  # never one image alone; then the test images
    assert len(rates) == 2 * trainer.batches
    assert (rates[0], rates[4], rates[-1]) == pytest.approx((0.01, 0.005, 0.00067), abs=1e-5)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_the_last_finished_epoch(presses, train, tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)

    def press(_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    at_step(STEPS + 1, press, monkeypatch)
    with redirect_stderr(io.StringIO()) as errors:
        status, text = train(epochs=3)
    assert (status, text.count("Epoch")) == (130, 1)
    assert "Interrupted. The weights of epoch 1 are in lenet5.safetensors" in errors.getvalue()
    assert written(tmp_path) == ["lenet5.png", "lenet5.safetensors"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_in_the_first_epoch_leaves_nothing(train, tmp_path, monkeypatch):
    at_step(1, lambda _: signal.raise_signal(signal.SIGINT), monkeypatch)
    with redirect_stderr(io.StringIO()) as errors:
        status, _ = train()
    assert (status, written(tmp_path)) == (130, [])
    assert "nothing was saved" in errors.getvalue()


@pytest.mark.parametrize("step", [STEPS, 2 * STEPS - 1], ids=["first step", "last step"])
def test_a_diverged_epoch_replaces_nothing(step, train, tmp_path, monkeypatch):
    def spoil(optimizer):
        optimizer.params[0].data[0] = np.nan

    at_step(step + 1, spoil, monkeypatch)
    error, _ = train(epochs=3)
    assert re.match("Error: training diverged .* The weights of epoch 1 are in", error)
    kept = Classifier.load(tmp_path / "lenet5.safetensors").model
    assert all(np.isfinite(parameter.data).all() for parameter in kept.parameters())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("unet", [], "unet segments images"),
        ("vgg99", [], "MODEL must be one of"),
        ("lenet5", ["--size", 28], "--size must be at least 32 for lenet5, got 28"),
        ("lenet5", ["--size", 64], "--size must be at most 35"),
        ("lenet5", ["--learning-rate", "nan"], "--learning-rate must be a positive number"),
        ("lenet5", ["--device", "tpu"], "device must be one of"),
        ("lenet5", ["--data", "missing"], "missing does not exist"),
        ("lenet5", ["--data", __file__], "is a .py file; --data takes a folder of images"),
        ("lenet5", ["--output", "missing/run"], "cannot write to missing/run: No such file"),
        ("lenet5", ["--output", "stripes.npz/run"], "cannot write to stripes.npz/run"),
    ],
)
def test_mistakes_stop_it_before_training(model, options, message, train, tmp_path):
    error, text = train(*options, model=model)
    assert message in error
    assert (text, written(tmp_path)) == ("", [])


def test_a_huge_learning_rate_is_one_message(train, tmp_path):
    error, _ = train("--learning-rate", 1e38)
    assert "diverged" in error
    assert written(tmp_path) == []
