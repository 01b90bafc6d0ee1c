"""Weights trained on ImageNet, as the timm project publishes them on Hugging Face."""

from pathlib import Path

from numbaconv import nn
from numbaconv.nn.files import read_state

REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
}
IMAGENET_NAMES = "microsoft/resnet-50"  # timm's own files do not name the classes
# A file of a given commit cannot change, so a cached one is used without asking the hub.
REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    IMAGENET_NAMES: "34c2154c194f829b11125337b98c8f5f9965ff19",
}
# timm has other names for VGG's linear layers, and stores two of them as convolutions.
LINEAR_LAYERS = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}


def fetch(repository: str, filename: str) -> Path:
    """A file of a model, from Hugging Face's cache or else from its hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    revision = REVISIONS[repository]
    # Even for a cached file, `hf_hub_download` may call the hub while it builds its headers.
    if isinstance(cached := try_to_load_from_cache(repository, filename, revision=revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # its HTTP library's errors share no base class with its own
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"cannot fetch {filename} of {repository}: {cause}") from error


def load(model: nn.Layer, name: str, in_channels: int, num_classes: int) -> None:
    if (in_channels, num_classes) != (3, 1000):
        raise ValueError(
            f"pretrained weights need in_channels=3 and num_classes=1000, got {in_channels} and "
            f"{num_classes}; for other classes, replace the last layer after loading"
        )
    state = read_state(fetch(REPOSITORIES[name], "model.safetensors"))
    for theirs, ours in LINEAR_LAYERS.items() if name == "vgg16" else ():
        weight = state.pop(f"{theirs}.weight")
        state[f"{ours}.weight"] = weight.reshape(len(weight), -1)
        state[f"{ours}.bias"] = state.pop(f"{theirs}.bias")
    model.load_state_dict(state)
