"""A mixture of experts. The routing stays in tensors, so the calls are the same for any tokens."""

from typing import Any

from opkiln._models.mixers.base import Mixer, Site, Step
from opkiln._models.mixers.mlp import GatedMlp
from opkiln._models.projections import Projection
from opkiln._models.spec import ClampedGate, Experts, ExpertsBesideMlp, Norm, NotFusable, Router
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.expert_linear import QuantizedExpertLinear


def _routing(own: Router, site: Site) -> Projection:
    """It gives each token's experts, and their shares."""
    weight = site.projections.float_weight(own)
    scales = None if own.expert_scales is None else own.expert_scales.detach().float()
    return lambda x: call(ops._route.default, x, weight, own.bias, own.top_k, own.scoring, scales)


def _quantized(layer: Any) -> QuantizedExpertLinear:
    if type(layer) is not QuantizedExpertLinear:
        raise NotFusable("its experts are not all quantized")
    return layer


class MixtureOfExperts(Mixer):
    def __init__(self, own: Experts, site: Site) -> None:
        self._own = own
        self._route = _routing(own.router, site)
        self._gate_and_up, self._down = _quantized(own.gate_and_up), _quantized(own.down)
        self._shared = own.shared and GatedMlp(own.shared, site)
        self._weigh_shared = own.shared_gate and _routing(own.shared_gate, site)
        self.output = lambda x: x

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        return self.mix(x, x, step)

    def mix(self, x: Any, router_input: Any, step: Step) -> Any:
        experts, shares = self._route(router_input)
        first_bias, second_bias = self._own.biases
        gated = self._gate(self._gate_and_up.grouped(x, experts, first_bias))
        outputs = self._down.grouped(gated, experts, second_bias)
        shared = self._shared.output(self._shared(x, step)) if self._shared else None
        shared_share = self._weigh_shared(x)[1] if self._weigh_shared else None
        return call(ops._mix_experts.default, outputs, shares, shared, shared_share)

    def _gate(self, x: Any) -> Any:
        if isinstance(gate := self._own.activation, ClampedGate):
            return call(ops._clamped_swiglu.default, x, gate.slope, gate.limit)
        return call(ops._swiglu.default, x, gate)


class MixtureAndMlp(Mixer):
    def __init__(self, own: ExpertsBesideMlp, site: Site) -> None:
        self._own = own
        self._mlp, self._mixture = GatedMlp(own.mlp, site), MixtureOfExperts(own.experts, site)
        self.output = lambda x: x

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        def normed(norm: Norm, x: Any) -> Any:
            return call(ops._rms_norm.default, x, None, norm.weight, norm.eps)[0]

        own = self._own
        dense = self._mlp.output(self._mlp(normed(own.mlp_norms[0], x), step))
        mixed = self._mixture.mix(normed(own.expert_norms[0], x), normed(own.router_norm, x), step)
        terms = normed(own.mlp_norms[1], dense), normed(own.expert_norms[1], mixed)
        return call(ops._add.default, *terms)
