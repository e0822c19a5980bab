"""Tiny mixtures of experts."""

import torch
from model_support import GRANITE, ONE_WINDOW, SMALL_IDS, tiny_model

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "head_dim": 32}
MIXTURES = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 40},
    "qwen3_moe": QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    "granitemoe": {"num_local_experts": 4} | GRANITE,
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32}
    | {"swiglu_limit": 1.5}
    | ONE_WINDOW,
}


def tiny_mixture(kind, **changes):
    torch.manual_seed(0)
    return tiny_model(kind, **MIXTURES.get(kind, {}) | SMALL_IDS | changes)
