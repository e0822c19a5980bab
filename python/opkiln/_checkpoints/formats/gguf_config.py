"""A GGUF's keys as a transformers config. One that may change the output is applied or refused."""

import math
from typing import Any

import torch

from opkiln._checkpoints.formats.gguf_file import FLOAT_TYPES, GgufTensor
from opkiln._checkpoints.settings import Settings

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# Keys of the architecture that are read below, or that have no bearing on these models' logits.
_KNOWN_KEYS = {
    *("vocab_size", "context_length", "embedding_length", "feed_forward_length", "block_count"),
    *("tensor_data_layout", "pooling_type"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length")),
    *(f"attention.layer_norm_{key}" for key in ("rms_epsilon", "epsilon")),
    *("attention.causal", "attention.sliding_window"),
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear"),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "finetuned")),
    *(f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")),
    *(f"rope.scaling.yarn_{key}_factor" for key in ("attn", "ext")),
    "rope.scaling.original_context_length",
}
# Sections of keys for adapters, and for weights that are stored rotated.
_REFUSED_SECTIONS = ("adapter.", "controlvector.", "prism.")
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")


def config_of(metadata: Settings, tensors: dict[str, GgufTensor]) -> dict[str, Any]:
    """Takes RoPE's factors out of ``tensors``, since transformers keeps those in the config."""
    own = _own_keys(metadata)
    architecture = metadata.get("general.architecture", str)
    if "token_embd.weight" not in tensors:
        raise metadata.error("token_embd.weight is missing")
    width, heads = own.get("embedding_length", int), own.get("attention.head_count", int)
    head_size = own.get("attention.key_length", int, width // max(heads, 1))
    context = own.get("context_length", int)
    for key in ("rope.dimension_count", "attention.value_length"):
        own.choice(key, (head_size,), head_size)
    own.choice("attention.causal", (True,), True)
    if 0 < own.get("attention.sliding_window", int, 0) < context:
        own.refuse("attention.sliding_window")
    config = {
        "model_type": architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": own.get("feed_forward_length", int),
        "num_hidden_layers": own.get("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(own, head_size // 2, context, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    biased = {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
    if architecture != "qwen2":
        config["attention_bias"] = not biased.isdisjoint(_ATTENTION)
    if architecture == "llama":
        config["mlp_bias"] = not biased.isdisjoint(_MLP)
    return config


def layers_with_bias(config: dict[str, Any]) -> tuple[str, ...]:
    """Those of a block to which transformers gives one."""
    if config["model_type"] == "qwen2":
        return _ATTENTION[:3]
    return _ATTENTION * config["attention_bias"] + _MLP * config.get("mlp_bias", False)


def _own_keys(metadata: Settings) -> Settings:
    """The architecture's keys, without its name. A list with one value for all layers is that."""
    metadata.refuse(*(key for key in metadata.values if key.startswith(_REFUSED_SECTIONS)))
    prefix = metadata.choice("general.architecture", _ARCHITECTURES) + "."
    values = {
        key.removeprefix(prefix): it[0] if isinstance(it, list) and len(set(it)) == 1 else it
        for key, it in metadata.values.items()
        if key.startswith(prefix)
    }
    own = Settings(values, metadata.path)
    own.refuse(*sorted(values.keys() - _KNOWN_KEYS))
    return own


def _rope(
    own: Settings, pairs: int, context: int, tensors: dict[str, GgufTensor]
) -> dict[str, Any]:
    """llama.cpp divides each frequency by a factor and by a stored one, and scales the result."""

    def stored(name: str) -> torch.Tensor:
        if (tensor := tensors.pop(name, None)) is None:
            return torch.ones(1, dtype=torch.float64).expand(pairs)
        is_usable = tensor.shape == (pairs,) and tensor.type_name in FLOAT_TYPES
        if not is_usable or not ((values := tensor.read().double()) > 0).all():
            raise own.error(f"{name} must be {pairs} positive floats")
        return values

    kind = own.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 0.0))
    factor = 1.0 if kind == "none" or factor == 0 else factor
    gain = own.get("rope.scaling.attn_factor", float, 1.0)
    original = own.get("rope.scaling.original_context_length", int, 0) or context
    theta = own.get("rope.freq_base", float, 10000.0)
    if not (0 < factor < math.inf and 0 < gain < math.inf and 0 < theta < math.inf):
        raise own.error("RoPE's base and factors must be positive and finite")
    rope = {"rope_theta": theta}
    if kind == "yarn":
        return rope | _yarn(own, factor, gain, original)
    if kind == "longrope":
        short, long = stored("rope_factors_short.weight"), stored("rope_factors_long.weight")
    elif "rope_freqs.weight" not in tensors and gain == 1:
        linear = {"rope_type": "linear", "factor": factor}
        return rope | ({"rope_type": "default"} if factor == 1 else linear)
    else:
        short = long = stored("rope_freqs.weight")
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


def _yarn(own: Settings, factor: float, gain: float, original: int) -> dict[str, Any]:
    usual_gain = 1 + 0.1 * math.log(max(factor, 1))
    # llama.cpp's converter writes these, but its runtime ignores them for these architectures. So
    # another value leaves it open what the file means. A negative one stands for the default.
    usual = {"ext_factor": 1.0, "attn_factor": usual_gain, "beta_fast": 32.0, "beta_slow": 1.0}
    for name, value in (usual | {"truncate": True}).items():
        given = own.get(key := f"rope.scaling.yarn_{name}", type(value), value)
        if given >= 0 and not math.isclose(given, value, rel_tol=1e-4):
            raise own.error(f"{key} is {given}, and llama.cpp would run the model with {value}")
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * usual_gain,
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
