import json
import sys
from textwrap import dedent

import numpy as np
import pytest
from PIL import Image

from numbaconv.core.figures import Figure
from numbaconv.core.task import Pass
from numbaconv.functional.call import Step
from numbaconv.training import signatures
from tests.helpers import needs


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
    right = Step.run

    def run(step):
        is_faulty = step.task.pass_ is Pass.AVERAGE_INPUT
        return [result * fault if is_faulty else result for result in right(step)]

    monkeypatch.setattr(Step, "run", run)
    assert (
        command("profile", "--check", "--size", 8)[0]
        == "Error: the error is over 1e-05 in layer 15"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vgg99"], "unet, or package.module:function, got 'vgg99'"),
        (["no_such_module:build"], "cannot build no_such_module:build: ModuleNotFoundError"),
        (["builtins:dict"], "must return a numbaconv.nn layer or a torch.nn.Module, got dict"),
        (["--shape", "1,three"], "--shape must be sizes such as"),
        (["--shape", "1,3,8,8", "--batch", 2], "leave out --batch"),
        (["--plot", "no/such/folder.png"], "its folder does not exist"),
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


def test_a_model_of_ones_own(command, tmp_path, monkeypatch):
    (tmp_path / "my_networks.py").write_text(
        "from numbaconv import nn\nprint('noise')\n"
        "def build():\n    return nn.Sequential(nn.Conv1d(5, 2, 3), nn.Tanh())\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    status, text = command("profile", "my_networks:build", "--json", "--plot", "mine.png")
    assert (status, json.loads(text)["layers"][1]["output_shape"]) == (0, [1, 2, 30])
    with Image.open("mine.png") as plot:
        assert plot.width > 1000


@pytest.mark.parametrize("plot", ["cat.png", "cat"])
def test_the_plot_does_not_replace_a_photograph(plot, command, tmp_path):
    photo = tmp_path / "cat.png"
    Image.new("L", (8, 8)).save(photo)
    before = photo.read_bytes()
    error, _ = command("profile", "--size", 8, "--image", photo, "--plot", tmp_path / plot)
    assert "cat.png exists, and `numbaconv profile` did not draw it" in error
    assert photo.read_bytes() == before


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg", "eps", "jpg", "tif", "webp"])
def test_a_command_knows_its_own_plots(suffix, tmp_path):
    path, figure = tmp_path / f"plot.{suffix}", Figure(figsize=(1, 1))
    figure.savefig(path)
    assert not signatures.is_free(path, "profile")
    signatures.save_signed(figure, path, "profile")
    assert signatures.is_free(path, "profile")
    assert not signatures.is_free(path, "train")


def test_devices(command):
    status, text = command("devices")
    assert (status, [*dict.fromkeys(line.split(":")[0] for line in text.splitlines())]) == (
        0,
        ["cpu", "cuda", "emulator"],
    )


def test_json_stays_valid_whatever_the_model_does(command, tmp_path, monkeypatch):
    source = """
        from numbaconv import nn
        class Chatty(nn.Conv2d):
            def forward(self, x):
                print("hello")
                return super().forward(x)
        def build():
            return Chatty(3, 2, 3).to("float16")
    """
    (tmp_path / "chatty.py").write_text(dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    status, text = command("profile", "chatty:build", "--json", "--check", "--size", 8)
    assert (status, json.loads(text)["total"]["parameters"]) == (0, 56)


SCRIPT = """
    import sys
    import numpy as np
    from numba import cuda

    @cuda.jit
    def double(x):
        x[cuda.grid(1)] *= 2

    x = cuda.to_device(np.arange(4))
    for _ in range(3):
        double[1, int(sys.argv[2])](x)
    print(sys.argv[1], x.copy_to_host())
"""


@needs("emulator")
def test_trace_runs_a_script_with_its_arguments(command, tmp_path):
    (script := tmp_path / "lesson.py").write_text(dedent(SCRIPT), "utf-8")
    status, text = command("trace", script, "--help", 4)
    assert status == 0
    for expected in ("--help [ 0  8 16 24]", "double[1, 4]", "sectors", "first of 3 such"):
        assert expected in text
    assert "x[4], which has the shape (4,)" in command("trace", script, "--help", 5)[0]
