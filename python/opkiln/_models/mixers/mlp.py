"""The gated MLP."""

from typing import Any

from opkiln._models.mixers.base import Mixer, Site, Step
from opkiln._models.spec import Mlp
from opkiln._ops import ops
from opkiln._ops.calls import call


class GatedMlp(Mixer):
    def __init__(self, own: Mlp, site: Site) -> None:
        self.gate_and_up = site.projections.concatenate_linears(*own.gate_and_up)
        self.output = site.projections.linear(own.down)
        self._activation = own.activation

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        return call(ops._swiglu.default, self.gate_and_up(x), self._activation)
