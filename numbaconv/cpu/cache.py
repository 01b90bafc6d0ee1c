"""Keep compiled kernels on disk.

Numba's `cache=True` needs a writable folder at import, watches only the file that defines a
function, and numbers its entries in a way that two processes can race on. This cache looks for its
folder at the first compilation, watches every kernel source, and names entries by their key.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import config
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _Entry(FunctionCache):
    """Numba's own cache, narrowed to one signature of one kernel on one target."""

    def __init__(self, function: Callable[..., Any], signature: Any, codegen: Any) -> None:
        super().__init__(function)
        key = f"{signature} {codegen.magic_tuple()} {config.BOUNDSCHECK} {_sources_digest()}"
        name = f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        self._cache_file = IndexDataCacheFile(self._cache_path, name, key)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        return "only entry"


class KernelCache(NullCache):
    """With nowhere to write (RuntimeError), a full disk or a damaged entry, kernels compile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            entry = _Entry(self._function, signature, context.codegen())
            return entry.load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(RuntimeError, OSError):
            entry = _Entry(self._function, signature, compiled.codegen)
            entry.flush()
            entry.save_overload(signature, compiled)
