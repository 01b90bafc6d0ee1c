"""Whether kernels can be compiled at all. Importing this needs none of NVIDIA's packages."""

from numba import config


def is_simulator_on() -> bool:
    return bool(config.ENABLE_CUDASIM)


def missing_compiler() -> str | None:
    """Why numba-cuda cannot compile, if it cannot."""
    try:
        import numba_cuda  # noqa: F401  (without it, `numba.cuda` is Numba's own, older target)

        from numbaconv.cuda.runtime import numba_internals

        numba_internals.compiler_version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"numba-cuda or its compiler cannot be loaded ({first_line(error)})"
    return None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
