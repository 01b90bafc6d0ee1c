"""Published networks, the photographs that they are run on, and their files for each engine."""

import contextlib
import warnings
from pathlib import Path

import numpy as np
import pnnx
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from skimage import data

from numbaconv.photos import sample_photo

# A name with a tag has timm's weights, trained on ImageNet. The others are torchvision's.
NETWORKS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "DenseNet-121": "densenet121.ra_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "RegNetY-400MF": "regnet_y_400mf",
    "SqueezeNet 1.1": "squeezenet1_1",
    "Inception-v3": "inception_v3",
    "VGG-11": "vgg11",
}
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def is_trained(network: str) -> bool:
    return "." in NETWORKS[network]


def size_for(network: str) -> int:
    return 299 if network == "Inception-v3" else 224


def photographs(size: int) -> np.ndarray:
    """Eight that come with scikit-image and Matplotlib, as a C-contiguous batch."""
    arrays = data.astronaut(), data.chelsea(), data.coffee(), data.rocket()
    arrays += data.camera(), data.coins(), data.immunohistochemistry()
    images = *map(Image.fromarray, arrays), Image.open(sample_photo())
    squares = np.float32([ImageOps.fit(each.convert("RGB"), (size, size)) for each in images])
    return np.ascontiguousarray(np.moveaxis((squares / 255 - MEAN) / DEVIATION, -1, 1))


def build(network: str) -> torch.nn.Module:
    """One with random weights gets its batch norms' statistics from the photographs."""
    if is_trained(network):
        return timm.create_model(NETWORKS[network], pretrained=True).eval()
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if network == "Inception-v3" else {}
    model = torchvision.models.get_model(NETWORKS[network], **options)
    photos = torch.from_numpy(photographs(size_for(network)))
    torch.optim.swa_utils.update_bn([photos], model)
    return model.eval()


def export(model: torch.nn.Module, x: np.ndarray, folder: Path) -> None:
    """Write model.onnx, with an open batch, and ncnn's model.ncnn.param and model.ncnn.bin."""
    folder.mkdir(parents=True, exist_ok=True)
    example, auto = torch.from_numpy(x[:2]), torch.export.Dim.AUTO
    with contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
        axes = {0: auto, 2: auto, 3: auto}
        torch.onnx.export(model, (example,), "model.onnx", dynamic_shapes=(axes,), verbose=False)
        # Once it has written ncnn's files, pnnx imports code that has RegNet's hyphens in names.
        with contextlib.suppress(SyntaxError):
            pnnx.export(model, "model.pt", example[:1], fp16=False)
