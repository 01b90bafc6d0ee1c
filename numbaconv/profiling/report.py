"""The profiler's findings."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from numbaconv.profiling.ledger import Work
from numbaconv.profiling.roofline import Roof

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Seconds(NamedTuple):
    forward: float
    backward: float


@dataclass
class LayerReport:
    name: str
    kind: str
    output_shape: tuple[int, ...]
    output_bytes: int
    receptive_field: list[int] | None
    parameters: int
    parameter_bytes: int
    forward: Work
    backward: Work = field(default_factory=Work)
    saved_bytes: int = 0
    forward_seconds: float | None = None
    backward_seconds: float | None = None
    error: float | None = None
    on_pytorch: Seconds | None = None  # for a measured convolution of a PyTorch module
    on_numbaconv: Seconds | None = None

    def to_dict(self, roof: Roof | None, is_checked: bool) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "output_shape": list(self.output_shape),
            "parameters": self.parameters,
            "receptive_field": self.receptive_field,
            "parameter_bytes": self.parameter_bytes,
            "output_bytes": self.output_bytes,
            "saved_bytes": self.saved_bytes,
            "algorithm": self.forward.algorithm,
            **_figures([self], roof, is_checked),
        }


def _figures(layers: list[LayerReport], roof: Roof | None, is_checked: bool) -> dict[str, Any]:
    """What one layer and the whole model have in common."""
    figures: dict[str, Any] = {
        key: sum(getattr(layer.forward, key) for layer in layers)
        for key in ("macs", "flops", "executed_flops", "moved_bytes")
    }
    figures["backward_flops"] = sum(layer.backward.flops for layer in layers)
    figures["workspace_bytes"] = max((each.forward.workspace_bytes for each in layers), default=0)
    uncounted = (layer.forward.uncounted | layer.backward.uncounted for layer in layers)
    figures["uncounted"] = sorted(set().union(*uncounted))
    figures["arithmetic_intensity"] = figures["flops"] / max(figures["moved_bytes"], 1)
    for pass_ in ("forward", "backward"):
        seconds = share = None
        if roof:
            seconds = sum(getattr(layer, f"{pass_}_seconds") for layer in layers)
            works = [getattr(layer, pass_) for layer in layers]
            least = sum(roof.least_seconds(work.executed_flops, work.moved_bytes) for work in works)
            share = least / seconds if seconds else 0.0
        figures |= {f"{pass_}_seconds": seconds, f"{pass_}_roofline_share": share}
        for side in "pytorch", "numbaconv":
            times = [own for layer in layers if (own := getattr(layer, f"on_{side}"))]
            seconds = sum(getattr(each, pass_) for each in times) if times else None
            figures[f"{side}_{pass_}_seconds"] = seconds
    errors = [layer.error for layer in layers if layer.error is not None]
    return figures | ({"error": max(errors, default=None)} if is_checked else {})


@dataclass(repr=False)
class Report:
    """Prints as tables, also in a notebook. `to_dict` gives the figures, and `plot` draws them."""

    layers: list[LayerReport]
    total: dict[str, int]  # what is not a sum over the layers, since they share arrays
    roof: Roof | None = None
    is_checked: bool = False

    def to_dict(self) -> dict[str, Any]:
        outputs = {"output_bytes": sum(layer.output_bytes for layer in self.layers)}
        return {
            "layers": [layer.to_dict(self.roof, self.is_checked) for layer in self.layers],
            "total": self.total | outputs | _figures(self.layers, self.roof, self.is_checked),
            "roofline": self.roof
            and {
                "flops_per_second": self.roof.flops_per_second,
                "cache_bytes_per_second": max(self.roof.bytes_per_second),
                "memory_bytes_per_second": self.roof.bytes_per_second[-1],
            },
        }

    # Rich and Matplotlib are slow to import, so each waits until it is needed.

    def plot(self, path: str | os.PathLike | None = None) -> "Figure":
        """Each layer's FLOPs and memory and, if measured, its time and place on the roofline."""
        from numbaconv.profiling.plots import draw

        figure = draw(self.to_dict())
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        from numbaconv.profiling.tables import as_text

        return as_text(self.to_dict())

    def _repr_html_(self) -> str:
        from numbaconv.profiling.tables import as_html

        return as_html(self.to_dict())
