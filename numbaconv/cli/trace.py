"""`numbaconv trace`"""

import runpy
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from numbaconv import tracing
from numbaconv.emulator import EmulatorError

# Whatever follows the script's name is the script's own.
SETTINGS = {"allow_interspersed_args": False}


def trace(
    script: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A Numba CUDA program.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
) -> None:
    """Run a script on the emulator, with no GPU, and print a table for each of its kernels."""
    before = sys.argv, sys.path
    sys.argv, sys.path = (
        [str(script), *(arguments or [])],
        [str(script.resolve().parent), *sys.path],
    )
    with tracing.emulate() as traces:
        try:
            runpy.run_path(str(script), run_name="__main__")
        except EmulatorError:
            raise  # it names the line
        except Exception:  # the user's code can raise anything
            traceback.print_exc()
            raise typer.Exit(1) from None
        finally:
            sys.argv, sys.path = before
            _print_tables(traces)


def _print_tables(traces: list) -> None:
    alike = defaultdict(list)
    for each in traces:
        alike[each.heading, min(each.lines)].append(each)
    for first, *later in alike.values():
        print(f"\n{first}")
        if later:
            print(f"That is the first of {1 + len(later):,} such launches.")
    if not traces:
        print("No kernel ran to its end.", file=sys.stderr)
