"""The sizes of well-known language models, for benchmarks."""

FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
    "max_position_embeddings",
)
SHAPES = {
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, True, 8192),
    "Llama-3.2-1B": (128256, 2048, 8192, 16, 32, 8, True, 131072),
    "Llama-3.2-3B": (128256, 3072, 8192, 28, 24, 8, True, 131072),
    "Llama-3.1-8B": (128256, 4096, 14336, 32, 32, 8, False, 131072),
}
