"""Train a classifier with Adam and a cosine decay, an epoch at a time."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbaconv import nn
from numbaconv.core import arrays
from numbaconv.training.datasets import Dataset


class Epoch(NamedTuple):
    losses: list[float]  # of each training batch
    test_loss: float
    accuracy: float
    seconds: float


class Diverged(ValueError):
    """The loss or the weights are no longer numbers."""


class Trainer:
    def __init__(
        self, model: nn.Layer, data: Dataset, epochs: int, batch: int, rate: float, seed: int
    ) -> None:
        self.model, self.data = model, data
        self.optimizer = nn.Adam(model.parameters(), lr=rate)
        self.random = np.random.default_rng(seed)
        # A last image on its own joins the batch before it, since batch norm needs two.
        self.train_cuts = range(batch, len(data.train.labels) - 1, batch)
        self.test_cuts = range(batch, len(data.test.labels), batch)
        self.batches = len(self.train_cuts) + len(self.test_cuts) + 2
        steps = epochs * (len(self.train_cuts) + 1)
        self.rates = (rate * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps))

    def run_epoch(self, after_batch: Callable[[], None]) -> Epoch:
        """Train on every image once, then test. That calls `after_batch` `self.batches` times."""
        start = time.perf_counter()
        with np.errstate(all="ignore"):  # an overflow is reported once, as `Diverged`
            losses = self._train(after_batch)
            test_loss, accuracy = self._test(after_batch)
        for values in self.model.state_dict().values():
            _require_finite(arrays.to_host(values))
        return Epoch(losses, test_loss, accuracy, time.perf_counter() - start)

    def _train(self, after_batch: Callable[[], None]) -> list[float]:
        images, labels = self.data.train
        losses = []
        for chosen in np.split(self.random.permutation(len(labels)), self.train_cuts):
            logits, saved = self.model.forward(self.data.preparation.normalise(images[chosen]))
            loss, dlogits = nn.cross_entropy(logits, labels[chosen])
            self.optimizer.zero_grad()
            self.model.backward(saved, dlogits, needs_input=False)
            self.optimizer.lr = next(self.rates)
            self.optimizer.step()
            losses.append(float(loss))
            _require_finite(losses[-1])
            after_batch()
        return losses

    def _test(self, after_batch: Callable[[], None]) -> tuple[float, float]:
        images, labels = self.data.test
        frozen, results = self.model.freeze(), []
        for pixels in np.split(images, self.test_cuts):
            results.append(arrays.to_host(frozen(self.data.preparation.normalise(pixels))))
            after_batch()
        logits = np.concatenate(results)
        loss = float(nn.cross_entropy(logits, labels)[0])
        _require_finite(loss)
        return loss, float(np.mean(logits.argmax(1) == labels))


def _require_finite(values: float | np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise Diverged("training diverged to NaN or infinity; try a lower --learning-rate")
