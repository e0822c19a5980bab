"""Causal attention over a cache of keys and values."""

from typing import Any

import torch

from opkiln._graph.graph import Value
from opkiln._models.cache_scales import cache_scales
from opkiln._models.mixers.base import Mixer, Room, Site, Step
from opkiln._models.spec import Attention, NotFusable
from opkiln._ops import ops
from opkiln._ops.calls import call

_KEY_BLOCK = 16
_SCALE_BYTES = 4
_MAX_HEAD_SIZE = 512


class SelfAttention(Mixer):
    def __init__(self, own: Attention, site: Site) -> None:
        if own.head_size % 16 != 0 or own.head_size > _MAX_HEAD_SIZE:
            raise NotFusable(
                f"its head size, {own.head_size}, is no multiple of 16 up to {_MAX_HEAD_SIZE}"
            )
        self.spec, self._dtype = own, site.spec.cache_dtype
        self.qkv = site.projections.concatenate_linears(*own.qkv)
        self.output = site.projections.linear(own.output)
        self._sinks = None if own.sinks is None else own.sinks.detach().float()
        if own.shares is None:
            self._scales = cache_scales(own, self._project, site.block.norm, site.spec)
        else:
            source: Any = site.earlier[own.shares]
            self.reads, self._scales = source, (1.0, source._scales[1], source._scales[2])

    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        return self._attend(self.qkv(x), step, *state)

    def _project(self, x: Any) -> Any:
        return self.qkv(x)

    def _attend(self, qkv: Any, step: Step, *state: Any) -> Any:
        own = self.spec
        norms: tuple[Any, ...] = (None, None, 0.0)
        if own.head_norms is not None:
            norms = (*(norm.weight for norm in own.head_norms), own.head_norms[0].eps)
        return call(
            ops._attention.default,
            *(qkv, step.angles(own.rotation), step.position, *state),
            *(own.heads, own.scale, own.window, *norms, *self._scales, step.pages[own.window]),
            *(self._sinks, own.soft_cap, own.norms_values, own.shares is not None),
            *(own.query_growth or (0.0, 1)),
        )

    def state(self, room: Room) -> list[Value]:
        """Each piece grows along its second dimension."""
        heads = self.spec.key_heads
        size = self.spec.head_size + (_SCALE_BYTES if self._dtype == torch.int8 else 0)
        blocks = -(-room.positions[self.spec.window] // _KEY_BLOCK)
        shapes = [(heads, blocks, size, _KEY_BLOCK), (heads, blocks * _KEY_BLOCK, size)]
        return [] if self.reads else [Value(shape, self._dtype) for shape in shapes]

    def read_cache(
        self, keys: torch.Tensor, values: torch.Tensor, places: torch.Tensor
    ) -> list[torch.Tensor]:
        """From a float16 cache, as float32 ``[key heads, places, head size]``."""
        _, key_scale, value_scale = self._scales
        keys = keys.transpose(2, 3)[:, places // _KEY_BLOCK, places % _KEY_BLOCK]
        return [keys.float() / key_scale, values[:, places].float() / value_scale]


class GatedSelfAttention(SelfAttention):
    def __call__(self, x: Any, step: Step, /, *state: Any) -> Any:
        qkv, gates = self._split(x)
        return call(ops._sigmoid_gate.default, self._attend(qkv, step, *state), gates)

    def _project(self, x: Any) -> Any:
        return self._split(x)[0]

    def _split(self, x: Any) -> Any:
        return call(ops._split_gates.default, self.qkv(x), self.spec.heads, self.spec.head_size)
