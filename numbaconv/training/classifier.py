"""A network together with what it takes to use it: its class names and its kind of input."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from numbaconv import models, nn, photos
from numbaconv.core import options
from numbaconv.models import pretrained
from numbaconv.nn.files import SCALED_VERSION, VERSION_KEY, read_metadata
from numbaconv.photos.scales import Scale, Scales
from numbaconv.training.formats import reading

CLASSIFIERS = tuple(name for name in models.CATALOGUE if name != "unet")
METADATA = ("model", "classes", "channels", "size", "mean", "std")


class Classifier(NamedTuple):
    name: str
    model: nn.Layer
    classes: list[str]
    preparation: photos.Preparation

    @classmethod
    def pretrained(cls, name: str) -> Self:
        options.choice("without --weights, --model", name, tuple(pretrained.REPOSITORIES))
        preparation = photos.Preparation.from_timm(_config(pretrained.REPOSITORIES[name]))
        names = _config(pretrained.IMAGENET_NAMES)["id2label"]
        classes = [names[str(label)] for label in range(len(names))]
        return cls(name, models.CATALOGUE[name].build(pretrained=True), classes, preparation)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read what `save` wrote."""
        metadata = read_metadata(path)
        with reading(path):
            name, classes, preparation = _parse(metadata)
        build = models.CATALOGUE[name].build
        model = build(in_channels=preparation.channels, num_classes=len(classes))
        nn.load(model, path)
        return cls(name, model, classes, preparation)

    def save(self, path: Path) -> None:
        wants = self.preparation
        values = (self.classes, wants.channels, wants.size, wants.mean, wants.std)
        texts = (self.name, *map(json.dumps, values))
        metadata = dict(zip(METADATA, texts, strict=True))
        metadata |= {"scales": json.dumps(wants.scales), VERSION_KEY: SCALED_VERSION}
        nn.save(self.model, path, metadata)


def is_saved_by_train(path: Path) -> bool:
    try:
        return set(METADATA) <= set(read_metadata(path))
    except ValueError:
        return False


def _config(repository: str) -> dict:
    path = pretrained.fetch(repository, "config.json")
    with reading(path):
        return json.loads(path.read_bytes())


def _parse(metadata: dict[str, str]) -> tuple[str, list[str], photos.Preparation]:
    if missing := [key for key in METADATA if key not in metadata]:
        raise ValueError(f"`numbaconv train` did not save it: its metadata has no {missing[0]!r}")
    name = options.choice("its model", metadata["model"], CLASSIFIERS)
    classes, channels, size, mean, std = (json.loads(metadata[key]) for key in METADATA[1:])
    if channels not in (1, 3):
        raise ValueError(f"its model takes {channels} channels, and photographs have 1 or 3")
    if options.integer("its size", size, 1) not in models.CATALOGUE[name].sizes:
        raise ValueError(f"{name} cannot take its size, {size}")
    statistics = np.array([mean, std], float)
    if statistics.shape != (2, channels) or not np.isfinite(statistics).all() or min(std) <= 0:
        raise ValueError(f"its mean {mean} and std {std} do not suit {channels} channels")
    preparation = photos.Preparation(size, tuple(mean), tuple(std), scales=_parse_scales(metadata))
    return name, list(map(str, classes)), preparation


def _parse_scales(metadata: dict[str, str]) -> Scales:
    if "scales" not in metadata and metadata.get(VERSION_KEY) != SCALED_VERSION:
        return {}
    given = json.loads(metadata.get("scales", "{}"))
    scales = {type_name: Scale(*ends) for type_name, ends in given.items()}
    if not scales or not all(0 < scale.span < np.inf for scale in scales.values()):
        raise ValueError(f"its scales {given} do not give a black and a greater white")
    return scales
