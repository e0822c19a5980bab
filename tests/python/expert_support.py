"""Tiny mixtures of experts."""

import contextlib

import torch
import torch.nn.functional as F
from model_support import GEMMA4, GRANITE, ONE_WINDOW, QWEN3_5, SMALL_IDS, tiny_model

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "head_dim": 32}
MIXTURES = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 40},
    "qwen3_moe": QWEN | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_5_moe_text": QWEN | QWEN3_5 | {"shared_expert_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4} | GRANITE,
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32}
    | {"swiglu_limit": 1.5}
    | ONE_WINDOW,
    "gemma4_text": {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
    | {"moe_intermediate_size": 48, "hidden_size_per_layer_input": 0}
    | GEMMA4,
}


def tiny_mixture(kind, **changes):
    torch.manual_seed(0)
    return tiny_model(kind, **MIXTURES.get(kind, {}) | SMALL_IDS | changes)


def clearly_routed_tokens(model, count, margin=0.01):
    """Random tokens for which no router nearly ties, since any rounding could then tip it."""
    gaps = []
    top_k = getattr(model.config, "top_k_experts", None) or model.config.num_experts_per_tok

    def record(router, inputs, _outputs):
        best = F.linear(inputs[0], router.weight, getattr(router, "bias", None)).topk(top_k + 1)[0]
        gaps.append((best[..., -2] - best[..., -1]).flatten())

    routers = [
        it
        for name, it in model.named_modules()
        if type(it).__name__.endswith("TopKRouter") or name.endswith("router.proj")
    ]
    tokens = torch.randint(size := model.config.vocab_size, (count,))
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for router in routers:
            hooks.enter_context(router.register_forward_hook(record))
        while True:
            model(tokens[None])
            if not (is_close := torch.stack(gaps).amin(0) < margin).any():
                return tokens
            tokens = torch.where(is_close, torch.randint_like(tokens, size), tokens)
            gaps.clear()
