"""Data sets that are known by name, from a local server."""

import hashlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest

from numbaconv.training import downloads
from tests.training.helpers import load, write_cifar, write_idx


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder of small data sets on a loopback server, which takes the place of every address."""
    folder = tmp_path / "served"
    folder.mkdir()
    write_idx(folder)
    write_cifar(folder)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    for name, published in downloads.PUBLISHED.items():
        md5 = {
            file: hashlib.md5((folder / file).read_bytes()).hexdigest() for file in published.md5
        }
        local = published._replace(address=f"http://127.0.0.1:{server.server_port}/", md5=md5)
        monkeypatch.setitem(downloads.PUBLISHED, name, local)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    with server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "last", "shape"),
    [
        ("mnist", "9", (15, 8, 8, 1)),
        ("fashion-mnist", "Ankle boot", (15, 8, 8, 1)),
        ("cifar10", "truck", (50, 32, 32, 3)),
    ],
)
def test_data_sets_are_downloaded_once(name, last, shape, served):
    load(name)
    for file in served.iterdir():
        file.unlink()
    data = load(name)
    assert (data.classes[-1], data.train.images.shape) == (last, shape)


def test_a_download_shows_progress_and_is_tried_again(served, monkeypatch, capsys):
    answers = [lambda handler: handler.send_error(503), SimpleHTTPRequestHandler.do_GET]
    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", lambda handler: answers.pop(0)(handler))
    assert load("cifar10").classes[-1] == "truck"
    assert not answers
    assert "100%" in capsys.readouterr().err


def test_a_damaged_download_is_replaced(served, tmp_path):
    load("cifar10")
    (tmp_path / "cache/cifar10/cifar-10-binary.tar.gz").write_bytes(b"damaged")
    test = load("cifar10").test
    assert (test.images == (10, 20, 30)).all()
    assert test.labels.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("spoil", "cause"), [(Path.unlink, "404"), (lambda path: path.write_bytes(b"other"), "MD5")]
)
def test_a_failed_download_is_one_line_and_is_not_kept(spoil, cause, served, tmp_path):
    spoil(served / "cifar-10-binary.tar.gz")
    with pytest.raises(OSError, match=rf"\Acannot download \S+binary.tar.gz .*{cause}.*\Z"):
        load("cifar10")
    assert not any((tmp_path / "cache/cifar10").iterdir())
