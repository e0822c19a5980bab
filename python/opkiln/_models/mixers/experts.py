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
        self._folds = site.spec.runs_on == "cuda"  # There, launches take much of a step's time.
        self.output = lambda x: x

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        return self.mix(x, x, step)

    def mix(self, x: Any, router_input: Any, step: Step) -> Any:
        experts, shares = self._route(router_input)
        shared = self._shared.output(self._shared(x, step)) if self._shared else None
        shared_share = self._weigh_shared(x)[1] if self._weigh_shared else None
        product = (self._gated(x, experts), experts, self._own.biases[1])
        mixing = (shares, shared, shared_share)
        if self._folds:
            return self._down.folded(ops._expert_linear_mix.default, *product, *mixing)
        return call(ops._mix_experts.default, self._down.grouped(*product), *mixing)

    def _gated(self, x: Any, experts: Any) -> Any:
        layer, gate = self._gate_and_up, self._own.activation
        product = (x, experts, self._own.biases[0])
        clamps = (gate.slope, gate.limit) if isinstance(gate, ClampedGate) else None
        if self._folds:
            form = ("clamped", *clamps) if clamps else (gate, 0.0, 0.0)
            return layer.folded(ops._expert_linear_gate.default, *product, *form)
        if clamps:
            return call(ops._clamped_swiglu.default, layer.grouped(*product), *clamps)
        return call(ops._swiglu.default, layer.grouped(*product), gate)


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
