"""Keep compiled kernels on disk.

Numba's `cache=True` needs a writable folder at import, watches only the file that defines a
function, and numbers its entries in a way that two processes can race on. This cache looks for its
folder when it is first used, watches every source that a kernel can import, and names each entry
by its key. An entry starts with its checksum, since damaged machine code would crash the process.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

PACKAGE = Path(__file__).parents[1]
SOURCE = "[!.]*.py"  # not an editor's hidden files
CHECKSUM_BYTES = 32


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def digest_of_sources(folder: Path) -> bytes:
    return _checksum(b"".join(path.read_bytes() for path in sorted(folder.rglob(SOURCE))))


# Sources are read on import: after a later edit or upgrade, they are not the code that runs.
_SHARED_SOURCES = digest_of_sources(PACKAGE / "core")


class DiskCache:
    """With nowhere to write, a full disk or a damaged entry, kernels are simply compiled again."""

    def __init__(self, device_folder: str) -> None:
        self._sources = _SHARED_SOURCES + digest_of_sources(PACKAGE / device_folder)

    def load(self, name: str, *key: object) -> Any:
        """What was saved under this name and key, or `None`."""
        with suppress(RuntimeError, OSError):
            entry = self._path(name, key).read_bytes()
            checksum, content = entry[:CHECKSUM_BYTES], entry[CHECKSUM_BYTES:]
            if checksum == _checksum(content):
                return pickle.loads(content)
        return None

    def save(self, value: Any, name: str, *key: object) -> None:
        with suppress(RuntimeError, OSError):
            path, content = self._path(name, key), pickle.dumps(value)
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                draft.write_bytes(_checksum(content) + content)
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, name: str, key: tuple) -> Path:
        stamp = self._sources, sys.version, numba.__version__, key
        return _folder() / f"{name}.{_checksum(str(stamp).encode()).hex()[:24]}.nbc"


@cache
def _folder() -> Path:
    """The first of Numba's cache folders that can be written. `RuntimeError` if none can."""
    if not Path(__file__).is_file():
        raise RuntimeError("a zipped or frozen package has no sources to watch")
    return Path(numba.njit(cache=True)(_checksum).stats.cache_path)
