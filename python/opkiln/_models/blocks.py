"""A spec as calls of declared ops: eight for each layer of a Llama. They hold no state."""

from collections.abc import Sequence
from typing import Any

import torch

from opkiln._graph.graph import Value
from opkiln._models.cache_scales import cache_scales
from opkiln._models.projections import Projections
from opkiln._models.spec import Attention, Mlp, Norm, NotFusable, Spec
from opkiln._ops import ops
from opkiln._ops.calls import call

_KEY_BLOCK = 16
_MAX_HEAD_SIZE = 256


def _normalize(norm: Norm, x: Any, residual: Any = None) -> Any:
    """Gives ``x + residual`` normalized, and as it is."""
    return call(ops._rms_norm.default, x, residual, norm.weight, norm.eps)


class SelfAttention:
    def __init__(self, own: Attention, norm: Norm, spec: Spec, projections: Projections) -> None:
        size = own.head_size
        if size % 16 != 0 or size > _MAX_HEAD_SIZE:
            raise NotFusable(f"its head size, {size}, is no multiple of 16 up to {_MAX_HEAD_SIZE}")
        if 2 * len(own.rotation.frequencies) != size:
            raise NotFusable("its RoPE rotates only a part of each head")
        self.spec = own
        self.qkv = projections.concatenate_linears(*own.qkv)
        self.output = projections.linear(own.output)
        self._scales = cache_scales(own, self.qkv, norm, spec)

    def __call__(self, x: Any, angles: Any, position: Any, keys: Any, values: Any) -> Any:
        own = self.spec
        norms: tuple[Any, ...] = (None, None, 0.0)
        if own.head_norms is not None:
            norms = (*(norm.weight for norm in own.head_norms), own.head_norms[0].eps)
        settings = (own.heads, own.scale, own.window, *norms, *self._scales)
        return call(ops._attention.default, self.qkv(x), angles, position, keys, values, *settings)

    def state(self, capacity: int) -> list[Value]:
        heads, size, blocks = self.spec.key_heads, self.spec.head_size, -(-capacity // _KEY_BLOCK)
        shapes = [(heads, blocks, size, _KEY_BLOCK), (heads, blocks * _KEY_BLOCK, size)]
        return [Value(shape, torch.float16) for shape in shapes]

    def read_cache(
        self, keys: torch.Tensor, values: torch.Tensor, length: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The first keys and values as float32 ``[key heads, length, head size]``."""
        _, key_scale, value_scale = self._scales
        keys = keys[:, : -(-length // _KEY_BLOCK)].transpose(2, 3).flatten(1, 2)
        return keys[:, :length].float() / key_scale, values[:, :length].float() / value_scale


class GatedMlp:
    def __init__(self, own: Mlp, projections: Projections) -> None:
        self.gate_and_up = projections.concatenate_linears(*own.gate_and_up)
        self.output = projections.linear(own.down)
        self._activation = own.activation

    def __call__(self, x: Any) -> Any:
        return call(ops._swiglu.default, self.gate_and_up(x), self._activation)


class Transformer:
    """It runs on tensors, or on a recorder's stand-ins."""

    def __init__(self, spec: Spec, narrows: bool) -> None:
        projections = Projections(spec.dtype, narrows)
        self.spec = spec
        self.embedding = projections.embedding(spec.embedding, spec.embedding_scale)
        self.mixers = [
            SelfAttention(block.mixer, block.norm, spec, projections)
            if isinstance(block.mixer, Attention)
            else GatedMlp(block.mixer, projections)
            for block in spec.blocks
        ]
        self.attentions = [mixer for mixer in self.mixers if isinstance(mixer, SelfAttention)]
        self.head = projections.linear(spec.head)
        if not self.attentions:
            raise NotFusable("it has no attention layer")

    def state(self, capacity: int) -> list[Value]:
        """Of one sequence. Each piece grows along its second dimension."""
        return [value for attention in self.attentions for value in attention.state(capacity)]

    def __call__(self, tokens: Any, position: Any, rows: Any, *state: Any) -> Any:
        """The float32 logits after ``tokens[rows]``. ``position`` is that of the first token."""
        angles = {
            it: call(ops._rotary_angles.default, tokens, position, it.frequencies, it.gain)
            for it in dict.fromkeys(attention.spec.rotation for attention in self.attentions)
        }
        caches = iter(_pairs(state))
        x, residual = self.embedding(tokens), None
        for block, mixer in zip(self.spec.blocks, self.mixers, strict=True):
            x, residual = _normalize(block.norm, x, residual)
            if isinstance(mixer, SelfAttention):
                x = mixer(x, angles[mixer.spec.rotation], position, *next(caches))
            else:
                x = mixer(x)
            if mixer is self.attentions[-1]:
                # The caches are written, so the other tokens have no more bearing on anything.
                x, residual = (call(ops._take_rows.default, it, rows) for it in (x, residual))
            x = mixer.output(x)
            if block.post_norm is not None:
                x, _ = _normalize(block.post_norm, x)
            if block.scale != 1:
                x = call(ops._scale.default, x, block.scale, self.spec.dtype)
        logits = self.head(_normalize(self.spec.norm, x, residual)[0])
        if self.spec.dtype == torch.float32 and self.spec.logit_scale == 1:
            return logits
        return call(ops._scale.default, logits, self.spec.logit_scale, torch.float32)

    def read_cache(
        self, state: Sequence[torch.Tensor], length: int
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each attention's keys and values."""
        pairs = zip(self.attentions, _pairs(state), strict=True)
        return [attention.read_cache(*cache, length) for attention, cache in pairs]


def _pairs(state: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(state[::2], state[1::2], strict=True))
