"""Have the parts of a concatenation written side by side, so that joining them costs nothing."""

from dataclasses import replace
from itertools import accumulate, pairwise

from numbaconv.graph.nodes import Graph, Name, Node, Place, numbered
from numbaconv.graph.operators.elementwise import FUSIBLE, OTHER_ACTIVATIONS
from numbaconv.graph.operators.windows import CONVOLUTIONS, POOLS
from numbaconv.graph.passes.fusion import count_filters
from numbaconv.graph.passes.rewriting import Rewrite, rule

KEEP_CHANNELS = {
    *POOLS,
    *FUSIBLE,
    *OTHER_ACTIVATIONS,
    "add",
    "crop",
    "group_norm",
    "normalise",
    "resize",
    "upsample",
}


@rule
def flatten_nested(node: Node, rewrite: Rewrite) -> Node | None:
    """`concat(concat(a, b), c)` is `concat(a, b, c)`."""
    if not _joins_channels(node):
        return None
    parts: list[Name] = []
    for name in node.inputs.values():
        inner = rewrite.producers.get(name)
        parts += inner.inputs.values() if inner and _joins_channels(inner) else [name]
    return node._replace(inputs=numbered(parts))


def place_parts(graph: Graph) -> Graph:
    """The longest concatenations get a buffer each. In DenseNet, the others are slices of those."""
    channels, places = _count_channels(graph), dict[Name, Place]()
    concats = [node for node in graph.nodes if _joins_channels(node) and node.name in channels]
    for concat in sorted(concats, key=lambda node: -len(node.inputs)):
        parts, total = [*concat.inputs.values()], channels[concat.name]
        if len(set(parts) - places.keys()) == len(parts):
            bounds = pairwise(accumulate(map(channels.__getitem__, parts), initial=0))
            for name, (start, stop) in zip(parts, bounds, strict=True):
                places[name] = Place(concat.name, start, stop, total)
        own = [places[name] for name in parts if name in places]
        if len(own) == len(parts) and all(map(_are_adjacent, own, own[1:])):
            places[concat.name] = own[0]._replace(stop=own[-1].stop)
    return replace(
        graph, nodes=[node._replace(place=places.get(node.name)) for node in graph.nodes]
    )


def _joins_channels(node: Node) -> bool:
    return node.operator == "concat" and node.options["axis"] == 1


def _are_adjacent(left: Place, right: Place) -> bool:
    return (left.buffer, left.stop) == (right.buffer, right.start)


def _count_channels(graph: Graph) -> dict[Name, int]:
    """Of the nodes' results, where weights tell. The executor checks these, so they may err."""
    channels: dict[Name, int] = {}
    for node in graph.nodes:
        count = None
        if node.operator in CONVOLUTIONS:
            count = count_filters(node, graph)
        elif node.operator in KEEP_CHANNELS:
            count = channels.get(node.inputs["x"])
        elif _joins_channels(node) and channels.keys() >= {*node.inputs.values()}:
            count = sum(channels[name] for name in node.inputs.values())
        if count:
            channels[node.name] = count
    return channels
