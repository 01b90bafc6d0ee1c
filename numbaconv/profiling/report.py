"""The profiler's findings, and the totals that follow from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbaconv.nn.layer import Activation, Description


@dataclass
class LayerReport:
    name: str
    input: Activation
    description: Description
    parameters: list[np.ndarray]
    seconds: tuple[float, float] | tuple[None, None] = (None, None)  # forward, backward
    error: float | None = None

    @property
    def parameter_bytes(self) -> int:
        return sum(array.nbytes for array in self.parameters)

    def to_dict(self) -> dict[str, Any]:
        description, output = self.description, self.description.output
        return {
            "name": self.name,
            "kind": description.kind,
            "output_shape": list(output.shape),
            "parameters": sum(array.size for array in self.parameters),
            "macs": description.macs,
            "flops": description.flops,
            "backward_flops": description.backward_flops,
            "receptive_field": output.field and [axis.size for axis in output.field],
            "parameter_bytes": self.parameter_bytes,
            "output_bytes": output.nbytes,
            "saved_bytes": description.saved_bytes,
            "workspace_bytes": description.workspace_bytes,
            "algorithm": description.algorithm,
            "forward_seconds": self.seconds[0],
            "backward_seconds": self.seconds[1],
            **({} if self.error is None else {"error": self.error}),
        }


@dataclass(repr=False)
class Report:
    """Prints as tables, also in a notebook. `to_dict` gives the figures."""

    input: Activation
    layers: list[LayerReport]
    parameters: list[np.ndarray]  # a layer that is used twice counts once

    def to_dict(self) -> dict[str, Any]:
        return {
            "layers": [layer.to_dict() for layer in self.layers],
            "total": {
                "parameters": sum(array.size for array in self.parameters),
                "macs": sum(layer.description.macs for layer in self.layers),
                "flops": sum(layer.description.flops for layer in self.layers),
                "inference_peak_bytes": self._inference_peak(),
                "training_peak_bytes": self._training_peak(),
            },
        }

    def __repr__(self) -> str:
        from numbaconv.profiling.tables import as_text  # Rich is slow to import

        return as_text(self.to_dict())

    def _inference_peak(self) -> int:
        """The weights and the input stay; any other activation lives until it has been used."""
        resident = sum(array.nbytes for array in self.parameters) + self.input.nbytes
        return resident + max(
            (layer.input.nbytes if index else 0)
            + layer.description.output.nbytes
            + layer.description.workspace_bytes
            for index, layer in enumerate(self.layers)
        )

    def _training_peak(self) -> int:
        """During the backward pass: weights, their gradients, and all that the forward saved."""
        resident = 2 * sum(array.nbytes for array in self.parameters)
        resident += sum(layer.description.saved_bytes for layer in self.layers)
        return resident + max(
            layer.input.nbytes
            + layer.description.output.nbytes
            + layer.parameter_bytes
            + layer.description.backward_workspace_bytes
            for layer in self.layers
        )
