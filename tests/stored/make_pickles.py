"""Write `pickles_*.xz`. README.md says which versions of numbaconv must run this."""

import lzma
import pickle
import sys

import numpy as np

from numbaconv import models, nn

OPTIMIZERS = {
    "SGD": lambda params: nn.SGD(params, 1e-3),
    "momentum": lambda params: nn.SGD(params, 1e-3, momentum=0.9, dampening=0.1),
    "Adam": lambda params: nn.Adam(params, 0.01, weight_decay=0.1),
}


def network():
    def conv(channels):
        return nn.Conv2d(channels, 4, 3, padding=1, seed=channels)

    coarse = nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2, 2, seed=0))
    return nn.Sequential(
        *(conv(2), nn.ReLU(), nn.BatchNorm2d(4), nn.Residual(conv(4), nn.Tanh()), nn.Identity()),
        *(nn.SkipConcat(coarse), conv(8), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(3)),
        *(nn.AdaptiveAvgPool2d(2), nn.GlobalMaxPool2d(), nn.Flatten(), nn.Dropout(0.2, seed=0)),
        nn.Linear(4, 3, seed=0),
    )


def add_gradients(model, x):
    y, saved = model.forward(x)
    model.backward(saved, np.cos(y))


def go_on(model, optimizer, x):
    """From between a backward pass and its step."""
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        add_gradients(model, x)
    return model(x)


def training_run(make_optimizer, x):
    model = network()
    optimizer = make_optimizer(model.parameters())
    add_gradients(model, x)
    go_on(model, optimizer, x)
    return pickle.dumps((model, optimizer)), go_on(model, optimizer, x)


def resnet(x):
    """Equal weights, so that they compress well."""
    model = models.resnet18(num_classes=3)
    for parameter in model.parameters():
        parameter.data[...] = 1 / parameter.data[0].size
    return pickle.dumps(model), model(x)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, photo = random.standard_normal((3, 2, 8, 8), "f4"), random.random((1, 3, 16, 16), "f4")
    runs = {name: training_run(make, x) for name, make in OPTIMIZERS.items()}
    with lzma.open(sys.argv[1], "wb", preset=1) as file:
        pickle.dump({"x": x, "runs": runs, "photo": photo, "resnet": resnet(photo)}, file)
