"""Layers and optimizers that earlier releases have pickled."""

import lzma
import pickle

import pytest

from tests.helpers import STORED, assert_close
from tests.stored.make_pickles import OPTIMIZERS, go_on


@pytest.fixture(scope="module", params=["9b04a5b", "4f78719"])
def stored(request):
    with lzma.open(STORED / f"pickles_{request.param}.xz") as file:
        return pickle.load(file)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_it_would_have(name, stored):
    pickled, expected = stored["runs"][name]
    model, optimizer = pickle.loads(pickled)
    assert_close(go_on(model, optimizer, stored["x"]), expected)
    assert_close(model.freeze()(stored["x"]), expected)


def test_a_resnet(stored):
    pickled, expected = stored["resnet"]
    assert_close(pickle.loads(pickled)(stored["photo"]), expected)
