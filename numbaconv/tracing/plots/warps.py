"""A warp's lanes, on the sectors of global memory or the banks of shared memory that they touch."""

from collections import Counter, defaultdict

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from numbaconv.core.figures import Figure
from numbaconv.emulator.counts import BANKS, SECTOR, traffic
from numbaconv.emulator.lanes import WARP
from numbaconv.emulator.memory import LaneAccess
from numbaconv.tracing.plots.touches import VERBS
from numbaconv.tracing.recording import Access

WORD = 4  # bytes
CELL, MARGIN = 0.25, 0.95  # inches
Cells = dict[tuple[int, int], list[int]]  # the lanes at each row and column


def requests_of(accesses: list[Access], warp: int, turn: int) -> list[Access]:
    """One warp's share of an access, for each array and kind."""
    turns = defaultdict(list)
    for each in accesses:
        addresses, threads, size, *_ = each.access
        if (own := threads // WARP == warp).any():
            request = each._replace(access=LaneAccess.of(addresses[own], threads[own] % WARP, size))
            turns[each.region, each.kind].append(request)
    requests = [own[turn] for own in turns.values() if -len(own) <= turn < len(own)]
    if not requests:
        most = max(map(len, turns.values()), default=0)
        raise ValueError(f"warp {warp} makes {most} turns at this line, got turn {turn}")
    return requests


def draw(requests: list[Access], title: str) -> Figure:
    is_shared = [each.region.space == "shared" for each in requests]
    panels = [
        (_banks if shared else _sectors)(each)
        for each, shared in zip(requests, is_shared, strict=True)
    ]
    rows = [
        1 + max(row for row, _ in cells) if shared else SECTOR // WORD
        for (cells, _, _), shared in zip(panels, is_shared, strict=True)
    ]
    columns = max(BANKS, *(len(ticks) for _, ticks, _ in panels))
    size = CELL * columns + MARGIN, CELL * sum(rows) + MARGIN * len(rows) + 0.3
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, size=10, parse_math=False)
    grid = figure.subplots(len(rows), squeeze=False, height_ratios=rows)[:, 0]
    for axes, request, (cells, ticks, summary), height in zip(
        grid, requests, panels, rows, strict=True
    ):
        label, space = request.region.label, request.region.space
        axes.set_title(
            f"{label.name} ({space}), {VERBS[request.kind]}: {summary}", size=10, loc="left"
        )
        _cells(axes, cells, (height, len(ticks)))
        axes.set_xticks(range(len(ticks)), ticks, size=7, rotation=90 * (max(map(len, ticks)) > 3))
        axes.set_yticks(
            range(height), [str(row + (space == "shared")) for row in range(height)], size=7
        )
        across, down = ("bank", "pass") if space == "shared" else ("sector of the array", "word")
        axes.set(ylabel=down, xlim=(-0.5, columns - 0.5))
        axes.set_xlabel(across, loc="left")
    return figure


def _words(access: LaneAccess) -> list[tuple[int, int]]:
    """Each lane, with each word that it touches."""
    pairs = zip(access.lanes.tolist(), access.addresses.tolist(), strict=True)
    parts = range(0, access.size, WORD)
    return [(lane, (address + part) // WORD) for lane, address in pairs for part in parts]


def _sectors(request: Access) -> tuple[Cells, list[str], str]:
    words, per_sector = _words(request.access), SECTOR // WORD
    sectors = sorted({word // per_sector for _, word in words})
    cells: Cells = defaultdict(list)
    for lane, word in words:
        cells[word % per_sector, sectors.index(word // per_sector)].append(lane)
    used, count = traffic(request.access)
    ticks = [str(sector - request.region.address // SECTOR) for sector in sectors]
    return cells, ticks, f"{count} sector{'s' * (count > 1)}, {used / (count * SECTOR):.0%} used"


def _banks(request: Access) -> tuple[Cells, list[str], str]:
    """Lanes that want one word share a pass. Wide accesses go by half or quarter warps."""
    together = BANKS // max(request.access.size // WORD, 1)
    lanes_at = defaultdict(list)
    for lane, word in _words(request.access):
        lanes_at[lane // together, word - request.region.address // WORD].append(lane)
    cells: Cells = {}
    groups, passes = sorted({group for group, _ in lanes_at}), 0
    for group in groups:
        depths: Counter[int] = Counter()
        for (own, word), lanes in lanes_at.items():
            if own == group:
                cells[passes + depths[word % BANKS], word % BANKS] = lanes
                depths[word % BANKS] += 1
        passes += max(depths.values())
    conflicts = passes - len(groups)
    summary = f"{passes} pass{'es' * (passes > 1)}, {conflicts} conflict{'s' * (conflicts != 1)}"
    return cells, [str(bank) for bank in range(BANKS)], summary


def _cells(axes: Axes, cells: Cells, shape: tuple[int, int]) -> None:
    """Each shows its first lane, with a plus if others want the same word. Grey ones are wasted."""
    lanes = np.full(shape, np.nan)
    for (row, column), own in cells.items():
        lanes[row, column] = own[0]
        text, ink = f"{own[0]}{'+' * (len(own) > 1)}", "white" if own[0] < 0.6 * WARP else "black"
        axes.text(column, row, text, ha="center", va="center", size=7, color=ink)
    colours = colormaps["viridis"].with_extremes(bad="0.9")
    edges = (np.arange(size + 1) - 0.5 for size in reversed(shape))
    axes.pcolormesh(
        *edges, lanes, cmap=colours, clim=(0, WARP - 1), edgecolors="white", linewidth=1
    )
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
