import json
import os
import struct

import numpy as np
import pytest
import safetensors.numpy

import numbaconv as nc
from numbaconv import nn
from tests.helpers import every_layer, train_briefly


@pytest.fixture
def saved(tmp_path):
    model = every_layer()
    train_briefly(model)
    nn.save(model, tmp_path / "weights.safetensors")
    return model.state_dict(), tmp_path / "weights.safetensors"


def by_hand(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_a_round_trip(saved):
    state, path = saved
    model = every_layer()
    nn.load(model, path)
    np.testing.assert_equal(model.state_dict(), state)
    assert state["1.num_batches_tracked"] == 6


def test_version_1_opens(tmp_path):
    header = {
        "__metadata__": {"numbaconv_format": "1"},
        "0.weight": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
        "0.bias": {"dtype": "F32", "shape": [1], "data_offsets": [8, 12]},
    }
    (tmp_path / "old").write_bytes(by_hand(header, struct.pack("<3f", 1, 10, 100)))
    model = nn.Sequential(nn.Linear(2, 1))
    nn.load(model, tmp_path / "old")
    assert model([[2.0, 3.0]]) == 132


def test_weights_in_another_memory_order_are_saved_right(tmp_path):
    layer, other = nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 2)
    layer.weight.data = nc.channels_last(layer.weight.data)
    nn.save(layer, tmp_path / "weights")
    nn.load(other, tmp_path / "weights")
    np.testing.assert_equal(other.weight.data, layer.weight.data)


BFLOAT = {"key": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}
write = safetensors.numpy.save


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: write(state)[:-3], "truncated"),
        (lambda state: write(state)[:20], "truncated"),
        (lambda state: b"", "truncated"),
        (lambda state: b"PK\3\4" + bytes(99), "no safetensors file"),
        (lambda state: write(dict(list(state.items())[:-1])), "missing key '14.bias'"),
        (lambda state: write(state | {"extra": np.ones(1)}), "unexpected key 'extra'"),
        (lambda state: write(state | {"14.bias": np.ones(4)}), r"'14.bias' has shape \(4,\)"),
        (lambda state: write(state | {"14.bias": np.full(3, 1e99)}), "'14.bias' .* do not fit"),
        (lambda state: write(state, {"numbaconv_format": "3"}), "version 3; upgrade"),
        (lambda state: by_hand(BFLOAT, bytes(2)), "'key'"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(damage, message, saved):
    state, path = saved
    path.write_bytes(damage(state))
    model = every_layer()
    with pytest.raises(ValueError, match=f"weights.safetensors.*{message}"):
        nn.load(model, path)
    np.testing.assert_equal(model.state_dict(), every_layer().state_dict())


def test_another_format_is_named(tmp_path):
    path, model = tmp_path / "model.pth", nn.Linear(2, 2)
    path.write_bytes(b"PK\3\4" + bytes(99))
    with pytest.raises(ValueError, match=r"model.pth is a PyTorch checkpoint; .* safetensors"):
        nn.load(model, path)
    nn.save(model, path)
    nn.load(model, path)


def test_two_values_for_a_shared_layer_are_refused():
    shared, apart = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"'0.weight' and '1.weight' differ"):
        nn.Sequential(shared, shared).load_state_dict(apart.state_dict())


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    _, path = saved
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"weights.safetensors: No space left"):
        nn.save(every_layer(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_torchvisions_keys():
    keys = nc.models.resnet50().state_dict()
    assert len(keys) == 320
    assert {"conv1.weight", "layer2.0.downsample.1.running_var", "layer4.2.bn3.bias"} <= set(keys)
    layers = {key.rpartition(".")[0] for key in nc.models.alexnet().stored_arrays()}
    assert layers == {
        *(f"features.{number}" for number in (0, 3, 6, 8, 10)),
        *(f"classifier.{number}" for number in (1, 4, 6)),
    }


def test_a_bfloat16_model_trains_and_is_stored_whole(tmp_path):
    model, other = every_layer().to("bfloat16"), every_layer()
    assert train_briefly(model) == pytest.approx(train_briefly(other), rel=0.1)
    nn.save(model, tmp_path / "weights")
    nn.load(other, tmp_path / "weights")
    np.testing.assert_array_equal(other[0].weight.data, np.float32(model[0].weight.data))
