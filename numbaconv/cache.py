"""Keep compiled kernels on disk.

Numba's `cache=True` needs a writable folder at import, watches only the file that defines a
function, and numbers its entries in a way that two processes can race on. This cache looks for its
folder when it is first used, watches every kernel source, and names each entry by its key.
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
from numba.core.caching import CompileResultCacheImpl
from numba.core.serialize import dumps

PACKAGE = Path(__file__).parent
SHARED = "indexing.py", "formulas.py"  # every device compiles these


class DiskCache:
    """With nowhere to write, a full disk or a damaged entry, kernels are simply compiled again."""

    def __init__(self, sources: str) -> None:
        self._sources = sources

    def load(self, name: str, *key: object) -> Any:
        """What was saved under this name and key, or `None`."""
        with suppress(RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads(self._path(name, key).read_bytes())
        return None

    def save(self, value: Any, name: str, *key: object) -> None:
        with suppress(RuntimeError, OSError):
            path = self._path(name, key)
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                draft.write_bytes(dumps(value))
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, name: str, key: tuple) -> Path:
        stamp = _digest(self._sources), sys.version, numba.__version__, key
        return _folder() / f"{name}.{hashlib.sha256(str(stamp).encode()).hexdigest()[:24]}.nbc"


@cache
def _folder() -> Path:
    """The first of Numba's cache folders that can be written. `RuntimeError` if none can."""
    return Path(CompileResultCacheImpl(_folder.__wrapped__).locator.get_cache_path())


@cache
def _digest(sources: str) -> str:
    paths = [*(PACKAGE / name for name in SHARED), *sorted((PACKAGE / sources).rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
