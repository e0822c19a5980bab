"""A GGUF's RoPE keys and factors as transformers' ``rope_parameters``."""

import math
from typing import Any

import torch

from opkiln._checkpoints.formats.gguf_file import FLOAT_TYPES, GgufTensor
from opkiln._checkpoints.settings import Settings

_LONGROPE_FACTORS = ("rope_factors_short.weight", "rope_factors_long.weight")


def take_factors(
    keys: Settings, tensors: dict[str, GgufTensor], name: str, pairs: int
) -> torch.Tensor:
    """Takes these out of ``tensors``, since transformers keeps them in the config."""
    if (tensor := tensors.pop(name, None)) is None:
        return torch.ones(1, dtype=torch.float64).expand(pairs)
    is_usable = tensor.shape == (pairs,) and tensor.type_name in FLOAT_TYPES
    if not is_usable or not ((values := tensor.read().double()) > 0).all():
        raise keys.error(f"{name} must be {pairs} positive floats")
    return values


def rope_parameters(
    keys: Settings,
    tensors: dict[str, GgufTensor],
    pairs: int,
    default_type: str = "linear",
    heeded: tuple[str, ...] = (),
) -> dict[str, Any]:
    """llama.cpp divides each frequency by a factor and by a stored one, and scales the result.

    ``heeded`` names the ``rope.scaling.yarn_*`` keys that it reads for this architecture.
    """
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), default_type)
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    factor = 1.0 if kind == "none" or factor == 0 else factor
    gain = keys.get("rope.scaling.attn_factor", float, 1.0)
    context = keys.get("context_length", int)
    original = keys.get("rope.scaling.original_context_length", int, 0) or context
    theta = keys.get("rope.freq_base", float, 10000.0)
    if not (0 < factor < math.inf and 0 < gain < math.inf and 0 < theta < math.inf):
        raise keys.error("RoPE's base and factors must be positive and finite")
    rope = {"rope_theta": theta}
    if kind == "yarn":
        return rope | _yarn(keys, factor, gain, original, heeded)
    if kind == "longrope":
        short, long = (take_factors(keys, tensors, name, pairs) for name in _LONGROPE_FACTORS)
    elif "rope_freqs.weight" not in tensors and gain == 1:
        linear = {"rope_type": "linear", "factor": factor}
        return rope | ({"rope_type": "default"} if factor == 1 else linear)
    else:
        short = long = take_factors(keys, tensors, "rope_freqs.weight", pairs)
        original = context
        if factor == gain == 1 and (llama3 := _llama3_scaling(long, theta)):
            return rope | llama3
    # With two equal lists, this is transformers' way to give each frequency its own factor.
    return rope | {
        "rope_type": "longrope",
        "short_factor": (short * factor).tolist(),
        "long_factor": (long * factor).tolist(),
        "factor": context / original,
        "attention_factor": gain,
        "original_max_position_embeddings": original,
    }


def _yarn(
    keys: Settings, factor: float, gain: float, original: int, heeded: tuple[str, ...]
) -> dict[str, Any]:
    slope = 0.1 * math.log(max(factor, 1))
    usual = {"ext_factor": 1.0, "attn_factor": 1 + slope, "log_multiplier": 0.0}
    usual |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
    values = {}
    for name, value in usual.items():
        given = keys.get(key := f"rope.scaling.yarn_{name}", type(value), value)
        values[name] = given if given >= 0 else value  # A negative one stands for the default.
        # The converter writes keys that the runtime ignores, which leaves the file's meaning open.
        if name not in heeded and not math.isclose(values[name], value, rel_tol=1e-4):
            raise keys.error(f"{key} is {given}, and llama.cpp would run the model with {value}")
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * (1 + slope) / (1 + slope * values["log_multiplier"]),
        **{name: values[name] for name in heeded if name in ("beta_fast", "beta_slow", "truncate")},
    }


def _llama3_scaling(factors: torch.Tensor, theta: float) -> dict[str, Any] | None:
    """The file keeps only the result of Llama 3's formula, so this finds its settings again.

    With t a frequency's turns in the original context, 1 / factor runs in a straight line from its
    least value at t = low to 1 at t = high.
    """
    context, low, high = 8192, 1.0, 4.0
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(factors)).double() / len(factors))
    greatest = float(factors.max())
    blend = (greatest / factors - 1) / max(greatest - 1, 1e-9)
    on_slope = (blend > 1e-4) & (blend < 1 - 1e-4)
    if on_slope.sum() >= 2:
        t, b = turns[on_slope], blend[on_slope]
        span = float((t[0] - t[-1]) / (b[0] - b[-1]))
        low = round(float(t[0] - b[0] * span), 4)
        high = round(low + span, 4)
    blend = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(1 / ((1 - blend) / greatest + blend), factors, rtol=1e-3):
        return None
    return {
        "rope_type": "llama3",
        "factor": greatest,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }
