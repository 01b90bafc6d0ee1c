"""A trace's counts as a table, in text or HTML."""

from collections.abc import Callable
from html import escape
from io import StringIO
from pathlib import PurePath

from rich import box
from rich.console import Console
from rich.table import Table

from numbaconv.emulator.counts import Tally
from numbaconv.emulator.kernel import Location

SOURCE_WIDTH = 44


def _count(number: int, is_shown: object = False) -> str:
    return f"{number:,}" if number or is_shown else ""


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else ""


# A cell is blank where it does not apply, and a column that is all blank is left out.
COLUMNS: dict[str, Callable[[Tally], str]] = {
    "global\nsectors": lambda tally: _count(tally.sectors),
    "bytes\nused": lambda tally: _share(tally.used_bytes, tally.moved_bytes),
    "shared\nrequests": lambda tally: _count(tally.shared_requests),
    "bank\nconflicts": lambda tally: _count(tally.bank_conflicts, tally.shared_requests),
    "\natomics": lambda tally: _count(tally.atomics),
    "contended\natomics": lambda tally: _count(tally.contended_atomics, tally.atomics),
    "constant\nreads": lambda tally: _count(tally.constant_reads),
    "local\naccesses": lambda tally: _count(tally.local_accesses),
    "divergent\nbranches": lambda tally: _count(tally.divergent_branches, tally.branches),
    "lanes\nactive": lambda tally: _share(tally.active_lanes, 32 * tally.instructions),
    "\nFLOPs": lambda tally: _count(tally.flops),
    "float64\nops": lambda tally: _count(tally.float64_operations),
}


def _rows(lines: dict[Location, Tally]) -> list[list[str]]:
    """The headings, the lines that did something other than index arithmetic, and the total."""
    total = sum(lines.values(), Tally())
    columns = {heading: cell for heading, cell in COLUMNS.items() if cell(total)}
    shown = {line: tally for line, tally in lines.items() if _is_of_interest(tally)}
    names_files = len({line.path for line in shown}) > 1
    rows = [["\nline", "\nsource", *columns]]
    for line, tally in shown.items():
        place = f"{PurePath(line.path).stem}:{line.number}" if names_files else str(line.number)
        rows.append([place, line.text, *(cell(tally) for cell in columns.values())])
    return [*rows, ["", "total", *(cell(total) for cell in columns.values())]]


def _is_of_interest(tally: Tally) -> bool:
    memory = tally.sectors, tally.shared_requests, tally.constant_reads, tally.local_accesses
    return any((*memory, tally.divergent_branches, tally.flops, tally.float64_operations))


def as_text(notes: list[str], lines: dict[Location, Tally]) -> str:
    headings, *rows = _rows(lines)
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=0)
    table.add_column(headings[0], justify="right")
    table.add_column(headings[1], max_width=SOURCE_WIDTH, no_wrap=True)
    for heading in headings[2:]:
        table.add_column(heading, justify="right")
    for number, row in enumerate(rows, 2):
        table.add_row(*row, end_section=number == len(rows))
    text = StringIO()
    console = Console(
        file=text, width=1000, force_jupyter=False, markup=False, emoji=False, color_system=None
    )
    console.print(table)
    return "\n".join([*notes, *(line.rstrip() for line in text.getvalue().splitlines())])


def as_html(notes: list[str], lines: dict[Location, Tally]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        place, source, *counts = (escape(cell.strip()).replace("\n", "<br>") for cell in cells)
        source = f"<code>{source}</code>" if tag == "td" else source
        rest = "".join(f"<{tag}>{count}</{tag}>" for count in counts)
        return (
            f'<tr><{tag}>{place}</{tag}><{tag} style="text-align: left">{source}</{tag}>{rest}</tr>'
        )

    headings, *rows, total = _rows(lines)
    return (
        f"<p>{'<br>'.join(map(escape, notes))}</p><table><thead>{row('th', headings)}</thead>"
        f"<tbody>{''.join(row('td', each) for each in rows)}</tbody>"
        f"<tfoot>{row('th', total)}</tfoot></table>"
    )
