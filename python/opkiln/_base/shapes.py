"""The sizes of well-known language models, for benchmarks, as settings of transformers' configs."""

from typing import Any


def _shape(model_type: str, *sizes: int, **settings: Any) -> dict[str, Any]:
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads", "max_position_embeddings"]
    own = {"model_type": model_type, "tie_word_embeddings": True}
    return own | dict(zip(names, sizes, strict=True)) | settings


def _gemma_layers(depth: int, period: int) -> list[str]:
    return ["sliding_attention" if (at + 1) % period else "full_attention" for at in range(depth)]


# The vocabulary, the width, the MLP's width, the layers, the heads, the key heads and the context.
SHAPES = {
    "SmolLM2-135M": _shape("llama", 49152, 576, 1536, 30, 9, 3, 8192),
    "Llama-3.2-1B": _shape("llama", 128256, 2048, 8192, 16, 32, 8, 131072),
    "Llama-3.2-3B": _shape("llama", 128256, 3072, 8192, 28, 24, 8, 131072),
    "Llama-3.1-8B": _shape(
        "llama", 128256, 4096, 14336, 32, 32, 8, 131072, tie_word_embeddings=False
    ),
    "Gemma-3-1B": _shape(
        *("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768), head_dim=256, sliding_window=512
    ),
    "Gemma-4-E2B": _shape(
        *("gemma4_text", 262144, 1536, 6144, 35, 8, 1, 131072),
        layer_types=_gemma_layers(35, 5),
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "Qwen3.5-0.8B": _shape(
        *("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 262144), linear_num_value_heads=16
    ),
    "LFM2-1.2B": _shape(
        *("lfm2", 65536, 2048, 8192, 16, 32, 8, 128000),
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        block_auto_adjust_ff_dim=False,
    ),
    "Granite-3.1-1B-A400M": _shape(
        *("granitemoe", 49155, 1024, 512, 24, 16, 8, 131072),
        num_local_experts=32,
        num_experts_per_tok=8,
        attention_multiplier=1 / 64,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
    ),
    "Qwen3-30B-A3B": _shape(
        *("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960),
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        tie_word_embeddings=False,
    ),
}
