import numpy as np
import pytest

from numbaconv import nn
from numbaconv.models.resnet import resnet

torch = pytest.importorskip("torch")


class Sum(torch.nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self)


def in_pytorch(layer):
    """A PyTorch module with the same weights, for the layers of a ResNet."""
    if isinstance(layer, nn.Sequential):
        return torch.nn.Sequential(*map(in_pytorch, layer.layers.values()))
    if isinstance(layer, nn.Residual):
        return Sum(map(in_pytorch, (layer.body, layer.shortcut or nn.Identity())))
    if isinstance(layer, nn.GlobalAvgPool2d):
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    names = "in_channels out_channels kernel_size in_features out_features num_features momentum"
    options = {name: getattr(layer, name) for name in names.split() if hasattr(layer, name)}
    if isinstance(layer, nn.Conv2d | nn.Linear):
        options["bias"] = layer.bias is not None
    module = getattr(torch.nn, type(layer).__name__)(**options | layer.geometry)
    state = {key: torch.from_numpy(array) for key, array in layer.state_dict().items()}
    module.load_state_dict(state, assign=True)
    return module


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 1e-2}),
        ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
        ("SGD", {"lr": 0.02, "momentum": 0.5, "dampening": 0.3}),
        ("SGD", {"lr": 0.02, "weight_decay": 0.1}),
        ("AdamW", {"lr": 3e-3, "eps": 1e-4, "weight_decay": 0.5}),
        ("Adam", {"lr": 3e-3, "betas": (0.8, 0.99), "eps": 1e-4, "weight_decay": 1e-2}),
    ],
)
def test_twenty_steps_of_a_small_resnet_follow_pytorch(name, options, random):
    model = resnet(3, 5, (1, 2), bottleneck="nesterov" in options, seed=0, width=8).to("float64")
    model.bn1.momentum = None
    module = in_pytorch(model)
    ours = getattr(nn, name)(model.parameters(), **options)
    theirs = getattr(torch.optim, name)(module.parameters(), **options)
    for _ in range(20):
        x, labels = random.standard_normal((6, 3, 20, 20)), random.integers(0, 5, 6)
        logits, saved = model.forward(x)
        loss, dlogits = nn.cross_entropy(logits, labels)
        ours.zero_grad()
        model.backward(saved, dlogits, needs_input=False)
        ours.step()

        expected = torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(labels))
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        assert loss == pytest.approx(expected.item(), abs=1e-9)
    np.testing.assert_allclose(model(x), module.eval()(torch.tensor(x)).detach(), atol=1e-9)


def test_the_losses_per_pixel(random):
    logits = torch.tensor(random.standard_normal((2, 4, 3, 5)), requires_grad=True)
    for name, target in (
        ("cross_entropy", random.integers(0, 4, (2, 3, 5))),
        ("mse_loss", random.random((2, 4, 3, 5))),
    ):
        expected = getattr(torch.nn.functional, name)(logits, torch.tensor(target))
        loss, gradient = getattr(nn, name)(logits.detach().numpy(), target)
        assert loss == pytest.approx(expected.item(), rel=1e-12)
        np.testing.assert_allclose(gradient, torch.autograd.grad(expected, logits)[0], atol=1e-15)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.5, "dampening": 0.3}), ("SGD", {}), ("Adam", {"betas": (0.8, 0.9)})],
)
def test_layers_that_sit_out_steps_follow_pytorch(name, options, random):
    model = nn.Sequential(*(nn.Linear(3, 3, seed=seed) for seed in range(4))).to("float64")
    module = in_pytorch(model)
    ours = getattr(nn, name)(model.parameters(), 0.05, weight_decay=0.1, **options)
    theirs = getattr(torch.optim, name)(module.parameters(), 0.05, weight_decay=0.1, **options)
    for step, used in enumerate([[0, 1], [0, 1], [0], [], [2, 1], [0, 2], [0, 1, 2], [1]]):
        ours.zero_grad()
        theirs.zero_grad()
        for number in used:
            x, dy = random.standard_normal((2, 5, 3))
            dy *= step != 5  # a gradient of zeros is still a gradient
            model[number].backward(model[number].forward(x)[1], dy)
            module[number](torch.tensor(x)).backward(torch.tensor(dy))
        ours.lr = theirs.param_groups[0]["lr"] = 0.05 / (1 + step)
        ours.step()
        theirs.step()
        for key, array in model.state_dict().items():
            np.testing.assert_allclose(array, module.state_dict()[key], atol=1e-12, err_msg=key)
