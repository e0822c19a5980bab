"""Gemma 4's inputs for each layer: a second embedding, which a gate lets into the stream."""

from typing import Any

from opkiln._models.mixers.base import Mixer, Site, Step
from opkiln._models.projections import Projections
from opkiln._models.spec import LayerGate, LayerInputs
from opkiln._ops import ops
from opkiln._ops.calls import call


class LayerInputSource:
    """Gives the two terms of every layer's input, side by side."""

    def __init__(self, own: LayerInputs, projections: Projections) -> None:
        self._embedding = projections.embedding(own.embedding, own.embedding_scale)
        self._projection = projections.linear(own.projection)

    def __call__(self, tokens: Any, embedded: Any) -> tuple[Any, Any]:
        return self._embedding(tokens), self._projection(embedded)


class GatedLayerInput(Mixer):
    def __init__(self, own: LayerGate, site: Site) -> None:
        assert site.spec.layer_inputs is not None
        self._own, self._norm = own, site.spec.layer_inputs.norm
        self._gate = site.projections.linear(own.gate)
        self.output = site.projections.linear(own.output)

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        norm, width = self._norm, len(self._norm.weight)
        embedded, projected = (
            call(ops._take_columns.default, it, self._own.layer * width, width)
            for it in step.layer_inputs
        )
        normed, _ = call(ops._rms_norm.default, projected, None, norm.weight, norm.eps)
        own = call(ops._add.default, embedded, normed)
        gate_and_up = call(ops._concatenate.default, self._gate(x), own)
        return call(ops._swiglu.default, gate_and_up, self._own.activation)
