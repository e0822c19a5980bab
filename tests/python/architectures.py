"""Quantizes a tiny model of each architecture to 8 bits, and compares it with its float self.

python tests/python/architectures.py [MODEL_TYPE...]
"""

import inspect
import sys
import tempfile
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import opkiln

TOLERANCE = 0.06
TEXT = """
    albert bart bert big_bird bloom codegen cohere2 deberta-v2 deepseek_v3 distilbert electra
    falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite lfm2
    llama llama4_text longformer m2m_100 mamba mamba2 marian mistral mixtral mobilebert
    modernbert mpnet mpt mt5 olmo olmo2 opt pegasus phi phi3 qwen2 qwen3 qwen3_5_text qwen3_moe
    roberta rwkv smollm3 stablelm starcoder2 switch_transformers t5 xglm xlm-roberta
"""
VISION = """
    beit blip clip convnext deit detr dinov2 dpt git ijepa owlvit pvt_v2 segformer siglip swin
    vit vit_mae yolos
"""
AUDIO = """
    audio-spectrogram-transformer data2vec-audio hubert moonshine qwen2_audio_encoder sew
    unispeech wav2vec2 wav2vec2-conformer wavlm whisper
"""
ALL = (TEXT + VISION + AUDIO).split()

# The sizes of a tiny model, under each name that configs have for them.
_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "hidden_dim projection_dim output_hidden_size pooler_hidden_size",
    128: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size dff vocab_size ffn_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_key_value_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv d_head rotary_dim",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_BACKBONE = {"depths": [1], "hidden_sizes": [16], "embedding_size": 8, "out_features": ["stage1"]}
_SPECIAL = {
    "convnext": {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [32, 64]},
    "deepseek_v3": {"head_dim": 64, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "detr": {"backbone_config": transformers.ResNetConfig(**_BACKBONE)},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "swin": {"depths": [1, 1], "num_heads": [2, 2], "image_size": 56},
}


def _tiny_config(kind):
    special = _SPECIAL.get(kind.model_type, {})
    default = kind(**special) if kind.model_type == "detr" else kind()
    settings = {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _tiny_config(type(value))
        elif type(value) is int and name in _SMALL:
            settings[name] = _SMALL[name]
        elif type(value) is int and name.endswith(("_token_id", "_index")):
            settings[name] = min(value, 2)
    return kind(**settings | special)


def _inputs(model):
    taken, config = inspect.signature(model.forward).parameters, model.config
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 64)
    size = size if isinstance(size, list | tuple) else (size, size)
    ids = torch.randint(3, 30, (2, 9))
    bins = getattr(config, "num_mel_bins", 80)
    frames = 2 * getattr(config, "max_source_positions", 50)
    inputs = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, getattr(vision, "num_channels", 3), *size),
        "input_values": torch.randn(2, 2000),
        "input_features": torch.randn(2, bins, frames),
    }
    if config.model_type == "audio-spectrogram-transformer":
        inputs["input_values"] = torch.randn(2, config.max_length, bins)
    if model.can_generate():
        inputs = {model.main_input_name: inputs[model.main_input_name]}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return {name: value for name, value in inputs.items() if name in taken}


def _output(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**inputs)
    if "image_embeds" in outputs:  # Their products are near zero while the weights are random.
        return torch.cat([outputs.image_embeds.flatten(), outputs.text_embeds.flatten()])
    return outputs.get("last_hidden_state", outputs[0])


def tiny(model_type):
    """A model with random weights, and inputs for it."""
    torch.manual_seed(0)
    config = _tiny_config(transformers.CONFIG_MAPPING[model_type])
    is_decoder = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    model = auto.from_config(config).float().eval()
    return model, _inputs(model)


def measure(model, inputs):
    """The report and the relative error. A saved copy must give the same result."""
    expected = _output(model, inputs)
    report = opkiln.quantize_(model, bits=8)
    model.tie_weights()
    got = _output(model, inputs)
    with tempfile.TemporaryDirectory() as folder:
        opkiln.save_model(model, folder)
        for opener in (opkiln.load_model, type(model).from_pretrained):
            torch.testing.assert_close(_output(opener(folder), inputs), got)
    return report, float((got - expected).norm() / expected.norm())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    errors = {}
    for name in sys.argv[1:] or ALL:
        report, errors[name] = measure(*tiny(name))
        print(f"{name:32} error {errors[name]:.4f}  {report.summary()}", flush=True)
    far = [name for name, error in errors.items() if not error < TOLERANCE]
    print(f"{len(errors) - len(far)} of {len(errors)} are within {TOLERANCE:.0%}", *far)
    sys.exit(bool(far))
