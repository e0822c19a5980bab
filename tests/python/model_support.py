"""Tiny language models, and transformers' logits on the same dequantized weights."""

import copy

import checkpoint_support
import torch

import opkiln
from opkiln._models.decoder import Batch, Cache
from opkiln._modules import QuantizedExpertLinear
from support import relative_error

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ONE_WINDOW = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 400,
    **ONE_WINDOW,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GRANITE = {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 8,
}
SMALL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 2.0} | ONE_WINDOW
MINISTRAL3_ROPE = YARN | {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.3}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48, "rope_parameters": YARN, "max_position_embeddings": 2048}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
        | {"attn_implementation": "eager"}  # sdpa ignores the cap.
        | ONE_WINDOW,
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ONE_WINDOW["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 203, "hidden_size_per_layer_input": 32},
    ),
    "gemma4_12b": (
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 32, "rope_parameters": MINISTRAL3_ROPE, "max_position_embeddings": 2048}
        | SMALL_IDS,
    ),
    "phi4_mini": ("phi3", {"partial_rotary_factor": 0.75} | SMALL_IDS),
    "granite": ("granite", GRANITE),
    "ministral": ("ministral", {"head_dim": 32} | ONE_WINDOW),
    "phi4": ("phi3", {"sliding_window": 40} | SMALL_IDS),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0], "use_sliding_window": True} | ONE_WINDOW | SMALL_IDS,
    ),
}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "attention_bias": True,
    **{f"linear_num_{name}_heads": count for name, count in (("key", 2), ("value", 4))},
    **{f"linear_{name}_head_dim": size for name, size in (("key", 16), ("value", 32))},
}
LFM2 = {
    "layer_types": ["conv", "full_attention", "conv"],
    "num_hidden_layers": 3,
    "conv_bias": True,
    "block_auto_adjust_ff_dim": False,
}
RECURRENT = {"qwen3_5": ("qwen3_5_text", QWEN3_5), "lfm2": ("lfm2", LFM2)}


def tiny_model(family="llama3", **changes):
    kind, settings = (FAMILIES | RECURRENT).get(family, (family, {}))
    sizes = {"vocab_size": 203, "hidden_size": 128, "intermediate_size": 160}
    model = checkpoint_support.tiny_model(kind, **copy.deepcopy(sizes | settings | changes))
    for name, tensor in model.state_dict().items() if "gemma4" in kind else ():
        if name.endswith(("layer_scalar", "per_expert_scale")):
            tensor.uniform_(0.3, 1.2)
        if name.endswith("k_norm.weight"):  # These stand in for the scale of the scores.
            tensor *= 0.25
    return model


def dequantized_twin(original, quantized):
    for name, module in quantized.named_modules():
        if isinstance(module, opkiln.QuantizedLinear | opkiln.QuantizedEmbedding):
            original.get_submodule(name).weight.data = module.packed.weight().dequantize().cpu()
        elif isinstance(module, QuantizedExpertLinear):
            original.get_parameter(name).data = module.dequantize().cpu()
    return original


def with_twin(original, **scheme):
    """A quantized copy with float activations, and `original` holding the same values."""
    model = copy.deepcopy(original)
    opkiln.quantize_(model, activations="float", **scheme)
    return model, dequantized_twin(original, model)


def decoder_of(source, **options):
    return opkiln.LanguageModel(source, **options)._model.decoder


def worst_error(decoder, twin, prompt=270, steps=64, tokens=None):
    """Over a prefill, which takes two calls by default, and decode steps."""
    decoder.max_tokens = min(decoder.max_tokens, 256)
    if tokens is None:
        tokens = torch.randint(twin.config.vocab_size, (prompt + steps,))
    with torch.no_grad():
        expected = twin(tokens[None]).logits[0, prompt - 1 :]
    caches, tokens = [Cache()], tokens.tolist()
    logits = [decoder.step(Batch.of(tokens[:prompt], 0), caches)]
    logits += [
        decoder.step(Batch.of([tokens[at]], at), caches) for at in range(prompt, len(tokens))
    ]
    return max(map(relative_error, torch.cat(logits), expected))


def cache_of(result):
    return result["cache"] if "cache" in result else result["past_key_values"]


def logits_after(pool, sequence, text):
    """In as many steps as that takes."""
    logits = pool.step([pool.feed(sequence, text)])
    return logits if len(sequence.tokens) == len(text) else logits_after(pool, sequence, text)


def count_products(decoder):
    """On CUDA, those with a packed weight are folded."""
    names = ("linear", "_fused_linear", "_norm_fused_linear")
    return sum(call.op.name in names for call in decoder.graph.calls)
