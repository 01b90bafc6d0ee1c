"""Switches in the environment."""

import os


def may_record() -> bool:
    """`NUMBACONV_REPLAY=0` makes every call run its Python, so that a debugger sees it."""
    return os.environ.get("NUMBACONV_REPLAY") != "0"
