"""A spec as calls of declared ops: eight for each layer of a Llama. They hold no state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln._graph.graph import Value
from opkiln._models.mixers.attention import GatedSelfAttention, SelfAttention
from opkiln._models.mixers.base import Mixer, Room, Site, Step
from opkiln._models.mixers.custom import CustomMixer
from opkiln._models.mixers.experts import MixtureAndMlp, MixtureOfExperts
from opkiln._models.mixers.layer_input import GatedLayerInput, LayerInputSource
from opkiln._models.mixers.mlp import GatedMlp
from opkiln._models.mixers.recurrent import GatedConv, GatedDeltaNet
from opkiln._models.projections import Projections
from opkiln._models.spec import (
    Attention,
    Custom,
    Experts,
    ExpertsBesideMlp,
    GatedAttention,
    GatedDelta,
    LayerGate,
    Mlp,
    Norm,
    NotFusable,
    ShortConv,
    Spec,
)
from opkiln._ops import ops
from opkiln._ops.calls import call

_MIXERS: dict[type, Callable[[Any, Site], Mixer]] = {
    Attention: SelfAttention,
    Experts: MixtureOfExperts,
    ExpertsBesideMlp: MixtureAndMlp,
    GatedAttention: GatedSelfAttention,
    GatedDelta: GatedDeltaNet,
    Custom: CustomMixer,
    LayerGate: GatedLayerInput,
    Mlp: GatedMlp,
    ShortConv: GatedConv,
}


def _normalize(norm: Norm | None, x: Any, residual: Any = None) -> Any:
    """Gives ``x + residual`` normalized, and as it is."""
    if norm is None:
        return (x if residual is None else call(ops._add.default, x, residual),) * 2
    return call(ops._rms_norm.default, x, residual, norm.weight, norm.eps)


class Transformer:
    """It runs on tensors, or on a recorder's stand-ins.

    Attributes:
        windows: each length that an attention's has. Layers with the same one share their pages.
        owners: the mixer that each piece of state belongs to.
    """

    def __init__(self, spec: Spec, narrows: bool) -> None:
        projections = Projections(spec.dtype, narrows)
        self.spec = spec
        self.embedding = projections.embedding(spec.embedding, spec.embedding_scale)
        self._layer_inputs = spec.layer_inputs and LayerInputSource(spec.layer_inputs, projections)
        built: dict[Any, Mixer] = {}
        self.mixers = []
        for block in spec.blocks:
            site = Site(block, spec, projections, built)
            self.mixers.append(_MIXERS[type(block.mixer)](block.mixer, site))
            built[block.mixer] = self.mixers[-1]
        self.head = projections.linear(spec.head)
        attentions = [mixer for mixer in self.mixers if isinstance(mixer, SelfAttention)]
        self.windows = list(dict.fromkeys(attention.spec.window for attention in attentions))
        self.owners = [mixer for mixer in self.mixers for _ in mixer.state(self.room(1))]
        if not self.owners:
            raise NotFusable("none of its layers sees an earlier token")

    def room(self, positions: int) -> Room:
        """For one sequence, of which even a window layer keeps all."""
        return Room(1, dict.fromkeys(self.windows, positions))

    def state(self, room: Room) -> list[Value]:
        return [value for mixer in self.mixers for value in mixer.state(room)]

    def by_owner(self, state: Sequence[Any]) -> dict[Mixer, list[Any]]:
        pieces: dict[Mixer, list[Any]] = {}
        for owner, piece in zip(self.owners, state, strict=True):
            pieces.setdefault(owner, []).append(piece)
        return pieces

    def __call__(self, step: Step, rows: Any, state: Sequence[Any]) -> Any:
        """The float32 logits after ``step.tokens[rows]``."""
        return self.logits(self.features(step, rows, state))

    def features(self, step: Step, rows: Any, state: Sequence[Any]) -> Any:
        pieces = self.by_owner(state)
        x, residual = self.embedding(step.tokens), None
        if self._layer_inputs:
            step = dataclasses.replace(step, layer_inputs=self._layer_inputs(step.tokens, x))
        for block, mixer in zip(self.spec.blocks, self.mixers, strict=True):
            x, residual = _normalize(block.norm, x, residual)
            x = mixer(x, step, *pieces.get(mixer.reads or mixer, ()))
            if mixer is self.owners[-1]:
                # The state is written, so the other tokens have no more bearing on anything.
                x, residual = (call(ops._take_rows.default, it, rows) for it in (x, residual))
                if step.layer_inputs or any(it.reads for it in self.mixers):
                    step = step.keep(rows)
            x = mixer.output(x)
            if block.post_norm is not None:
                x, _ = _normalize(block.post_norm, x)
            if block.scale != 1:
                x = call(ops._scale.default, x, block.scale, self.spec.dtype)
            if block.residual_scale != 1:
                residual = call(ops._scale.default, residual, block.residual_scale, self.spec.dtype)
        return _normalize(self.spec.norm, x, residual)[0]

    def logits(self, features: Any) -> Any:
        logits = self.head(features)
        if self.spec.dtype != torch.float32 or self.spec.logit_scale != 1:
            logits = call(ops._scale.default, logits, self.spec.logit_scale, torch.float32)
        cap = self.spec.logit_cap
        return logits if cap is None else call(ops._soft_cap.default, logits, cap)
