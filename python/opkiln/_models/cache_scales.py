"""The powers of two that keep a layer's queries, keys and values within float16's range.

They follow an RMS norm, whose result over its gains has a length of at most sqrt(width). So a
projection's row bounds its output: by sqrt(width) times the row's length, weighted by those gains.
"""

import math

import torch

from opkiln._models.projections import Projection
from opkiln._models.spec import Attention, Norm, NotFusable, Spec

# A row's length is the root mean square of its products with normal vectors, which any kind of
# layer can give. The chance that sixteen of them fall short by the spare factor of 8 is 1e-12.
_PROBES = 16
_TARGET = 2**13
_MOST_EXPONENT = 50


def cache_scales(
    attention: Attention, qkv: Projection, norm: Norm | None, spec: Spec
) -> tuple[float, float, float]:
    if norm is None:
        raise NotFusable("no norm comes before its attention, so its keys may not fit float16")
    width = len(norm.weight)
    probes = torch.randn(
        _PROBES + 1, width, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    probes[0] = 0
    with torch.no_grad():
        outputs = qkv((probes.to(spec.device) * norm.weight).to(spec.dtype)).cpu().double()
    bias = outputs[0]
    bounds = bias.abs() + (width * (outputs[1:] - bias).square().mean(0)).sqrt()
    counts = (attention.heads, attention.key_heads, attention.key_heads)
    parts = bounds.split([count * attention.head_size for count in counts])
    query, key, value = (float(part.max()) for part in parts)
    if attention.head_norms is not None:
        gains = (float(it.weight.detach().abs().max()) for it in attention.head_norms)
        query, key = (gain * math.sqrt(attention.head_size) for gain in gains)
    if attention.norms_values:
        value = math.sqrt(attention.head_size)
    rotated = max(math.sqrt(2) * abs(attention.rotation.gain), 1)
    return _scale_for(query * rotated), _scale_for(key * rotated), _scale_for(value)


def _scale_for(bound: float) -> float:
    if not 0 < bound < math.inf:
        return 1.0
    return 2.0 ** min(max(math.floor(math.log2(_TARGET / bound)), -_MOST_EXPONENT), _MOST_EXPONENT)
