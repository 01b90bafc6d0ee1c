"""Put a kernel's instructions in an order in which divergent threads join up again.

The scheduler runs the lanes that are furthest behind. So every jump must go forward, except for
one at the very end of each loop, where the lanes wait for each other before the next turn.
"""

from itertools import pairwise
from math import inf

from numbaconv.emulator.kernel import Kernel

EXITS = "ret", "exit"
Graph = dict[int, list[int]]  # a run is a basic block, and is named by where it starts


def lay_out(kernel: Kernel) -> None:
    instructions, labels = kernel.instructions, kernel.labels
    after_jumps = (n for n, each in enumerate(instructions, 1) if each.name in ("bra", *EXITS))
    starts = sorted({0, *labels.values(), *after_jumps})
    runs = {start: instructions[start:stop] for start, stop in pairwise(starts)}
    successors: Graph = {}
    for start, run in runs.items():
        last = run[-1]
        goes_on = last.name not in ("bra", *EXITS) or last.guard
        successors[start] = [labels[last.operands[0]]] if last.name == "bra" else []
        successors[start] += [start + len(run)] if goes_on else []

    rank = _ranks(successors)
    loops = _loops(successors, rank)

    def label(start: int, target: int) -> str:
        return f"{'again' if rank[target] <= rank[start] else 'run'} {target}"

    def place(start: int) -> list[float]:
        """By the loops that hold it, outermost first."""
        return [*sorted(rank[head] for head, body in loops.items() if start in body), rank[start]]

    order = [(place(start), f"run {start}", start) for start in rank]
    order += [([*place(head)[:-1], inf], f"again {head}", head) for head in loops]
    order.sort()
    kernel.instructions, kernel.labels = [], {}
    following = [*(name for _, name, _ in order[1:]), None]
    for (_, name, start), next_name in zip(order, following, strict=True):
        kernel.labels[name] = len(kernel.instructions)
        *body, last = runs[start]
        targets = [label(start, target) for target in successors[start]]
        if name.startswith("again"):
            body, targets = [], [f"run {start}"]
        elif last.name != "bra":
            body.append(last)
        elif last.guard:
            body.append(last._replace(operands=[targets.pop(0)]))
        if targets and targets[0] != next_name:
            body.append(last.replaced_by("bra", targets[0]))
        kernel.instructions += body


def _ranks(successors: Graph) -> dict[int, int]:
    """Reverse postorder: each run that can be reached comes after all that lead to it."""
    finished, seen, path = [], {0}, [0]
    while path:
        following = next((each for each in successors[path[-1]] if each not in seen), None)
        if following is None:
            finished.append(path.pop())
        else:
            seen.add(following)
            path.append(following)
    return {start: rank for rank, start in enumerate(reversed(finished))}


def _loops(successors: Graph, rank: dict[int, int]) -> dict[int, set[int]]:
    """The head of each loop, and the runs from which it can be reached again."""
    predecessors: Graph = {start: [] for start in rank}
    for start in rank:
        for target in successors[start]:
            predecessors[target].append(start)
    loops = {}
    for head in rank:
        pending = [each for each in predecessors[head] if rank[each] >= rank[head]]
        if pending:
            loops[head] = body = {head}
            while pending:
                if (start := pending.pop()) not in body and rank[start] > rank[head]:
                    body.add(start)
                    pending += predecessors[start]
    return loops
