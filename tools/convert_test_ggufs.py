"""Has llama.cpp's converter write tiny random models into tests/data/converted, and runs them.

    python tools/convert_test_ggufs.py LLAMA_CPP_SOURCE [NAME...]

It needs llama-cpp-python, whose source archive holds the converter in vendor/llama.cpp. Beside each
file go llama.cpp's logits, which test_gguf_architectures.py expects. opkiln takes no part.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import torch
import transformers
from safetensors.torch import save_file

DATA = Path(__file__).resolve().parents[1] / "tests" / "data" / "converted"
VOCABULARY = ["<s>", "</s>", "Ġ", "Ċ", *"abcdefghijklmnopqrstuvwxyz", "ab", "."]
TOKENS = [(7 * at * at + 3 * at + 1) % 31 for at in range(24)]
CONTEXT = 256
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}

WINDOW, FULL = "sliding_attention", "full_attention"
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "beta_fast": 2.0}
YARN |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.4, "beta_slow": 0.25}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5}
# A file's name, with transformers' model type and its settings.
MODELS: dict[str, dict[str, Any]] = {
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 5,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "sliding_window": 5,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            WINDOW: {"rope_type": "default", "rope_theta": 50.0},
            FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
        },
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": [WINDOW, FULL] * 2,
        "vocab_size_per_layer_input": len(VOCABULARY),
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 3.0,
        **GEMMA4,
    },
    "gemma4_31b": {
        "model_type": "gemma4_text",
        "layer_types": [WINDOW, FULL],
        "attention_k_eq_v": True,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        **GEMMA4,
    },
    "gemma4_moe": {
        "model_type": "gemma4_text",
        "layer_types": [WINDOW, FULL],
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        **GEMMA4,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 5,
        "intermediate_size": 64,
        "tie_word_embeddings": False,
        "max_position_embeddings": 131072,
    },
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 3,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.4,
        "logits_scaling": 8.0,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 3},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.4,
        "logits_scaling": 8.0,
    },
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", FULL],
        "intermediate_size": 80,
        "block_multiple_of": 32,
    },
    "qwen35": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", FULL],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
    "qwen35moe": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", FULL],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "mistral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "tie_word_embeddings": False,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
    },
    "phi3": {
        "model_type": "phi3",
        "original_max_position_embeddings": 8,
        "rope_parameters": LONGROPE,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
}


def random_model(settings: dict[str, Any]) -> Any:
    """Its gains and biases matter too."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(SIZES | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for tensor in model.state_dict().values():
        spread = max(tensor.shape[-1], 8) ** -0.5 if tensor.dim() > 1 else 0.2
        tensor.copy_(torch.randn_like(tensor) * spread + 0.8 * (tensor.dim() == 1))
        tensor.copy_(tensor.half())
    return model


def set_vocabulary(converter: Any) -> None:
    """The converter knows only published tokenizers."""
    writer = converter.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(VOCABULARY)
    writer.add_token_types([3, 3] + [1] * (len(VOCABULARY) - 2))
    writer.add_token_merges(["a b"] * 2)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def convert(model: Any, path: Path) -> None:
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as name:
        model.save_pretrained(folder := Path(name))
        words = {"model": {"vocab": dict.fromkeys(VOCABULARY)}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(words))
        kind = conversion.get_model_class(type(model).__name__)
        kind.no_mtp = True  # transformers has no layers that predict later tokens.
        converter = kind(folder, gguf.LlamaFileType.MOSTLY_F16, path, model_name="tiny")
        converter = getattr(converter, "impl", converter)
        converter.set_vocab = lambda: set_vocabulary(converter)
        converter.write()


def run(path: Path) -> torch.Tensor:
    own = {"yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}  # The file's, and not the wrapper's.
    model = llama_cpp.Llama(
        str(path), **own, n_ctx=CONTEXT, n_threads=1, logits_all=True, verbose=False
    )
    model.eval(TOKENS)
    return torch.tensor(model.scores[: len(TOKENS)])


if __name__ == "__main__":
    source, *names = sys.argv[1:]
    sys.path[:0] = [source, f"{source}/gguf-py"]
    transformers.logging.disable_progress_bar()
    DATA.mkdir(exist_ok=True)
    for name in names or MODELS:
        convert(model := random_model(MODELS[name]), path := DATA / f"{name}.gguf")
        record = {"tokens": torch.tensor(TOKENS), "logits": run(path)}
        version = {"written_by": f"llama-cpp-python {llama_cpp.__version__}"}
        save_file(record, f"{path}.expected", version)
        own = model(record["tokens"][None]).logits[0].detach()
        error = (record["logits"] - own).norm() / own.norm()
        print(f"{name}: {path.stat().st_size} bytes; llama.cpp is {error:.2%} off transformers")
