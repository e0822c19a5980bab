"""Inputs for the built-in ops that need particular values. The rest are drawn freely."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from opkiln._ops import ops
from opkiln._testing.samples import RANDOM, Case

# A case may also set "rtol", for an op that rounds by contract.
_ROUNDED_ACTIVATIONS = {"float": None, "int8": 3e-2, "int8_per_token": 1e-3}


def _integers(low: int, high: int, dtype: torch.dtype) -> Callable[[Any], torch.Tensor]:
    return lambda shape: torch.randint(low, high, shape, dtype=dtype)


def _packed(bits: int, group_size: int = 32) -> dict[str, Any]:
    return {
        "codes": _integers(-(2**31), 2**31, torch.int32),
        "scales": lambda shape: torch.randn(shape) / 2**bits,
        **({"offsets": RANDOM} if bits % 2 else {}),
        "out_features": 72,
        "in_features": 320,
        "bits": bits,
        "group_size": group_size,
    }


_IMPORTED_WEIGHTS = [
    _packed(4, 128)
    | {
        "zeros": _integers(0, 16, torch.uint8),
        "permutation": lambda shape: torch.randperm(shape[0]),
    },
    _packed(6, 16)
    | {
        "scales": _integers(-128, 128, torch.int8),
        # Of one size, or the rounding errors of the largest rows would dwarf the typical result.
        "super_scales": lambda shape: (1 + torch.rand(shape)) / 2**11,
        "S": 1,
    },
]
_WEIGHTS = [*(_packed(bits) for bits in range(1, 9)), *_IMPORTED_WEIGHTS]

# One token, a few and many take different kernels.
_TOKENS: list[dict[str, Any]] = [{"...": (1,)}, {"...": (5,)}, {"...": (2, 35)}]
_FUSED_LINEARS = [
    weight | tokens
    for weight in (
        _packed(3) | {"gated": 0, "bias": RANDOM},
        # Or a large up would magnify the rounding error of a gate near zero.
        _packed(4) | {"gated": 1, "out_features": 96, "bias": lambda shape: 8 + torch.rand(shape)},
    )
    for tokens in _TOKENS
]


def _aqlm(books: int, entries: int, dtype: torch.dtype) -> dict[str, Any]:
    info = torch.iinfo(dtype)
    return {
        "codes": _integers(info.min, info.max + 1, dtype),
        "codes_rows": 72,
        "codes_columns": 40,
        "codes_per_group": books,
        "entries": entries,
        "codebooks_height": 1,
        "codebooks_width": 8,
    }


_AQLM_WEIGHTS = [_aqlm(2, 256, torch.int8), _aqlm(1, 65536, torch.int16), _aqlm(4, 256, torch.int8)]


def _boxes(shape: Any) -> torch.Tensor:
    corners = torch.rand(shape[0], 2) * 14 - 2
    return torch.cat([corners, corners + torch.rand(shape[0], 2) * 9], dim=1)


def _rois(shape: Any) -> torch.Tensor:
    return torch.cat([torch.randint(2, (shape[0], 1)), _boxes(shape)], dim=1)


_NMS = [
    {"boxes": _boxes, "N": 300, "iou_threshold": 0.4},
    {"boxes": _boxes, "N": 1500, "iou_threshold": 0.6, "idxs": _integers(0, 4, torch.int64)},
]
_ROI: dict[str, Any] = {
    "rois": _rois,
    "N": 2,
    "C": 36,
    "H": 13,
    "W": 17,
    "K": 21,
    "pooled_height": 3,
    "pooled_width": 2,
}
_ROIS = [_ROI | {"sampling_ratio": 2}, _ROI | {"sampling_ratio": 0, "aligned": False}]


def _quarter_pixel_rois(shape: Any) -> torch.Tensor:
    """The same on every call, and exact in every dtype."""
    generator = torch.Generator().manual_seed(0)
    rois = torch.randint(36, tuple(shape), generator=generator) / 4
    rois[:, 0] = torch.arange(len(rois)) % 2
    rois[:, 1:3] = 2 * rois[:, 1:3] - 2
    rois[:, 3:] += rois[:, 1:3]
    return rois


def _argmax(shape: Any) -> torch.Tensor:
    """A GPU looks for each maximum only near its bin, so these must be roi_pool's own."""
    features = torch.randn([_ROI[size] for size in "NCHW"])
    return ops.roi_pool(features, _quarter_pixel_rois((shape[0], 5)), 0.75, *shape[2:])[1]


_POOLED = _ROI | {"rois": _quarter_pixel_rois, "argmax": _argmax, "spatial_scale": 0.75}


def _sampling_settings(shape: Any) -> torch.Tensor:
    rows = [[0.8, 0.9, 0, 1, 0, 0, 40, seed, 0, 0, 0, 0, 0] for seed in range(shape[0])]
    return torch.tensor(rows, dtype=torch.float64)


_DEFORM_CONV: dict[str, Any] = {
    "N": 2,
    "C": 36,
    "H": 13,
    "W": 17,
    "O": 38,
    "I": 18,
    "KH": 3,
    "KW": 2,
    "F": 36,
    "OH": 7,
    "OW": 15,
    "stride": [2, 1],
    "padding": [1, 0],
    "dilation": [1, 2],
}
_DEFORM_CONVS = [_DEFORM_CONV, _DEFORM_CONV | {"mask": RANDOM, "bias": RANDOM}]
_DEFORM_ATTN = {
    "spatial_shapes": lambda _shape: torch.tensor([[7, 5], [3, 4]]),
    "B": 2,
    "S": 47,
    "M": 3,
    "D": 43,
    "L": 2,
    "Q": 50,
    "P": 4,
}
_PYRAMID = _ROIS[0] | {
    "H": 30,
    "W": 36,
    "levels": [0, 1],
    "canonical_level": 1,
    "canonical_scale": 4.0,
}
_WINDOWS = {
    "kernel_size": [2, 3, 3],
    "stride": [2, 1, 2],
    "padding": [1, 0, 1],
    "dilation": [1] * 3,
}

# The cache is float16 whatever the inputs are.
_ATTENTION = {
    "position": lambda _shape: torch.tensor([9]),
    "heads": 6,
    "G": 2,
    "B": 4,
    "D": 64,
    "C": 640,
    "P": 32,
    "scale": 0.125,
    "rtol": 4e-3,
}
_PAGED_ATTENTION = _ATTENTION | {
    "position": lambda _shape: torch.tensor([250]),
    "pages": lambda _shape: torch.tensor([[-1, 1, 0]], dtype=torch.int32),
    "T": 9,
    "B": 16,
    "window": 40,
}

_EXPERTS = {
    "experts": _integers(0, 3, torch.int64),
    "expert_count": 3,
    "top_k": 2,
    "out_features": 3 * 80,
    "bias": RANDOM,
}

_SDPA = {
    "B": 2,
    "...": (2,),
    "S": 150,
    "QW": 96,
    "KW": 48,
    "VW": 80,
    "MB": 2,
    "MH": 1,
    "ML": 1,
    "heads": 4,
    "key_heads": 2,
    "head_size": 24,
    "value_size": 36,
    "nan_if_masked": False,
    "query_start": 0,
    "key_start": 0,
    "value_start": 5,
    "causal": False,
}

_RECURRENCES = [
    {"position": lambda _shape, first=first: torch.tensor([first]), "T": tokens, "S": 2}
    for first, tokens in ((9, 1), (0, 37), (5, 70))
]
_GATED_DELTA = {"key_heads": 2, "H": 4, "K": 32, "V": 48, "eps": 1e-6, "decay_rates": torch.rand}
_GATED_DELTA |= {"GW": 200, "gate_start": 8, "BW": 11, "beta_start": 2}

CASES: dict[str, list[Case]] = {
    "linear": [
        weight | tokens | {"bias": RANDOM, "activations": mode, "rtol": rtol}
        for weight, tokens, (mode, rtol) in itertools.product(
            _WEIGHTS, _TOKENS, _ROUNDED_ACTIVATIONS.items()
        )
    ],
    "_linear_activation": [
        _packed(4) | {"activations": "float", "function": it} for it in ("relu", "gelu", "silu")
    ],
    "_fused_linear": [*_FUSED_LINEARS],
    "_norm_fused_linear": [it | {"residual": RANDOM, "eps": 1e-5} for it in _FUSED_LINEARS],
    "_sdpa": [_SDPA | {"L": 2}, _SDPA | {"L": 70, "mask": RANDOM, "causal": True}],
    "_linear_backward": [*_WEIGHTS],
    "embedding": [weight | {"indices": _integers(0, 72, torch.int64)} for weight in _WEIGHTS],
    "int4mv": [
        tokens | {"B": _integers(0, 256, torch.uint8), "N": 72, "K": 320, "group_size": size}
        for tokens, size in itertools.product(_TOKENS, (16, 32, 128))
    ],
    "aqlm_linear": [it | tokens | {"bias": RANDOM} for it in _AQLM_WEIGHTS for tokens in _TOKENS],
    "code2x8_lut_matmat": [_AQLM_WEIGHTS[0] | tokens for tokens in _TOKENS],
    "_aqlm_linear_backward": [*_AQLM_WEIGHTS],
    "nms": [*_NMS],
    "nms_padded": [*_NMS],
    **{
        name: [*_ROIS]
        for op in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
        for name in (op, f"_{op}_backward")
    },
    "_roi_pool_backward": [_POOLED],
    "multi_scale_roi_align": [_PYRAMID],
    "deform_conv2d": [*_DEFORM_CONVS],
    "_deform_conv2d_backward": [*_DEFORM_CONVS],
    "_deform_conv2d_weight_backward": [*_DEFORM_CONVS],
    "ms_deform_attn": [_DEFORM_ATTN],
    "_ms_deform_attn_backward": [_DEFORM_ATTN],
    "_conv3x3": [{"N": 2, "C": 70, "H": 9, "W": 22, "O": 37, "relu": it} for it in (False, True)],
    "_level_shapes": [{"S": 47, "sides": [7, 5, 3, 4], "levels": 2}],
    "_paste_masks": [{"boxes": _boxes, "K": 5, "M": 6, "height": 14, "width": 19, "padding": 1}],
    "_sort": [{"dim": 0}, {"dim": -1, "...": (3, 200)}],
    "_resize_rows": [{"rows": 40, "least": 1}],
    "_cumprod": [{"dim": 0}],
    "_grid_sample_3d": [dict.fromkeys("NCDHWPQR", 3) | {"interpolation_mode": 0}],
    "_max_pool3d": [_WINDOWS | {"...": (2,), "D": 5, "H": 6, "W": 7, "output_size": [3, 4, 4]}],
    "_attention": [
        _ATTENTION | {"T": 1},
        _ATTENTION | {"T": 37, "query_scale": 4.0, "key_scale": 2.0, "value_scale": 8.0},
        _ATTENTION | {"T": 20, "window": 12, "query_norm": RANDOM, "key_norm": RANDOM, "eps": 1e-6},
        _PAGED_ATTENTION | {"P": 8, "sinks": RANDOM, "norms_values": True, "eps": 1e-6},
        _PAGED_ATTENTION | {"soft_cap": 0.2, "query_growth": 0.5, "growth_period": 7},
        _PAGED_ATTENTION | {"only_reads": True, "C": 384},
    ],
    "_route": [
        {"T": 1, "top_k": 3, "bias": RANDOM},
        {"T": 11, "top_k": 3, "expert_scales": RANDOM},
    ],
    "_expert_linear": [
        weight | _EXPERTS | {"T": tokens, "...": (tokens, *own_rows)}
        for weight, tokens, own_rows in itertools.product(_WEIGHTS[3::2], (1, 40), ((), (2,)))
    ],
    "_expert_linear_gate": [
        _packed(4)
        | _EXPERTS
        | {"T": tokens, "...": (tokens,), "out_features": 3 * 96, "gate": gate}
        for tokens, gate in itertools.product((1, 40), ("silu", "clamped"))
    ],
    "_expert_linear_mix": [
        _packed(4) | _EXPERTS | {"T": tokens, "...": (tokens, 2), "shared": RANDOM}
        for tokens in (1, 40)
    ],
    "_clamped_swiglu": [{"W": 70}],
    "_mix_experts": [{}, {"shared": RANDOM, "shared_share": RANDOM}],
    "_causal_conv": [
        run | {"K": 4, "C": 70, "W": width, "form": form, "bias": RANDOM}
        for run in _RECURRENCES
        for form, width in (("silu", 70), ("gated", 210))
    ],
    "_gated_delta": [run | _GATED_DELTA for run in _RECURRENCES],
    "_split_gates": [{"W": 160, "heads": 3, "head_size": 16}],
    "_sample": [{"V": 300, "temperature": 0.8, "top_p": 0.9, "top_k": 40}],
    "_sample_rows": [{"B": 5, "V": 300, "settings": _sampling_settings}],
    "_fill_tokens": [{"T": 9, "B": 5, "tokens": _integers(-7, 9, torch.int64)}],
    "_take_rows": [{"N": 9, "D": 70, "indices": _integers(0, 9, torch.int64)}],
    "_take_runs": [{"position": _ATTENTION["position"]}],
    "_rotary_angles": [{"position": _ATTENTION["position"]}],
}
