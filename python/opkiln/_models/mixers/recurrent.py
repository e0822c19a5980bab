"""Mixers whose state has one size, however long the text: a short convolution, Gated DeltaNet."""

from typing import Any

import torch

from opkiln._graph.graph import Value
from opkiln._models.mixers.base import Mixer, Room, Site, Step
from opkiln._models.spec import Convolution, GatedDelta, NotFusable, ShortConv
from opkiln._ops import ops
from opkiln._ops.calls import call

# As in src/ops/causal_conv and src/ops/gated_delta.
_MAX_TAPS = 8
_MAX_HEAD_SIZE = 256


class _CausalConv:
    def __init__(self, own: Convolution, form: str) -> None:
        if not 2 <= (taps := own.weight.shape[1]) <= _MAX_TAPS:
            raise NotFusable(f"its convolution spans {taps} tokens, not 2 to {_MAX_TAPS}")
        self._weight = own.weight.detach().float().T.contiguous()
        self._bias = None if own.bias is None else own.bias.detach().float()
        self._form = form

    def __call__(self, x: Any, step: Step, history: Any) -> Any:
        settings = (self._weight, self._bias, self._form)
        return call(ops._causal_conv.default, x, step.position, history, *settings)

    def history(self, room: Room) -> Value:
        taps, channels = self._weight.shape
        return Value((room.slots, taps - 1, channels), torch.float32)


class GatedConv(Mixer):
    max_rewind = 0

    def __init__(self, own: ShortConv, site: Site) -> None:
        self._conv = _CausalConv(own.convolution, "gated")
        self._input = site.projections.linear(own.input)
        self.output = site.projections.linear(own.output)

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        return self._conv(self._input(x), step, *state)

    def state(self, room: Room) -> list[Value]:
        return [self._conv.history(room)]


class GatedDeltaNet(Mixer):
    max_rewind = 0

    def __init__(self, own: GatedDelta, site: Site) -> None:
        self._head_shape = (len(own.decay_rates), own.key_size, len(own.norm.weight))
        for size in self._head_shape[1:]:
            if size % 16 != 0 or size > _MAX_HEAD_SIZE:
                raise NotFusable(
                    f"its linear attention's head size, {size}, is no multiple of 16 "
                    f"up to {_MAX_HEAD_SIZE}"
                )
        self._conv = _CausalConv(own.convolution, "silu")
        projections = site.projections
        self._joined = projections.joined(own.qkv, own.gate, *own.beta_and_dt)
        if self._joined is None:
            self._apart = [projections.linear(it) for it in (own.qkv, own.gate)]
            self._apart.append(projections.concatenate_linears(*own.beta_and_dt))
            starts = (0, 0)
        else:
            heads, _, value_size = self._head_shape
            channels = len(own.convolution.weight)
            starts = (channels, channels + heads * value_size)
        self.output = site.projections.linear(own.output)
        vectors = (it.detach().float() for it in (own.decay_rates, own.dt_bias, own.norm.weight))
        self._settings = (own.key_heads, *vectors, own.norm.eps, *starts)

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        history, memory = state
        qkv, *rest = [self._joined(x)] * 3 if self._joined else [it(x) for it in self._apart]
        inputs = (self._conv(qkv, step, history), *rest)
        return call(ops._gated_delta.default, *inputs, step.position, memory, *self._settings)

    def state(self, room: Room) -> list[Value]:
        return [self._conv.history(room), Value((room.slots, *self._head_shape), torch.float32)]
