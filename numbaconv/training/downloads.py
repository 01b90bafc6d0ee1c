"""The data sets that are known by name, and where they come from."""

from pathlib import Path
from typing import NamedTuple

RETRIES = 3


class Published(NamedTuple):
    address: str
    md5: dict[str, str]  # by file name
    classes: list[str]


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        list("0123456789"),
    ),
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        [
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ],
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
    ),
}


def fetch(name: str) -> Path:
    """The data set's file, or the folder of its several files, downloaded once and checksummed."""
    import pooch  # slow to import, and only needed here

    address, md5, _ = PUBLISHED[name]
    folder = pooch.os_cache("numbaconv") / name
    registry = {file: f"md5:{checksum}" for file, checksum in md5.items()}
    store = pooch.create(folder, address, registry=registry, retry_if_failed=RETRIES)
    for file in md5:
        try:
            store.fetch(file, progressbar=True)
        except (OSError, ValueError) as error:
            raise OSError(
                f"cannot download {address}{file} (--data also takes the path of a copy): {error}"
            ) from None
    return folder / file if len(md5) == 1 else folder
