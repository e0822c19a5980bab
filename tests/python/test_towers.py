"""A model that also has a vision or audio tower runs as its text model."""

import copy

import pytest
import torch
import transformers
from checkpoint_support import edit_tensors
from model_support import FAMILIES

import opkiln
from opkiln._base.towers import MODEL_TYPES, is_in_tower
from opkiln._checkpoints.shards import StoredTensor
from support import relative_error

TOKENS = torch.arange(5, 25)[None]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
VISION = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16}
VISION |= {"image_size": 32, "patch_size": 16, "depth": 1, "num_heads": 2, "mm_embed_dim": 32}
TEXT = SIZES | {"vocab_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
GEMMA4 = {"vocab_size_per_layer_input": 64, "global_head_dim": 32, "final_logit_softcapping": 3.0}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
QWEN |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
OWN = {
    "gemma3": FAMILIES["gemma3"][1],
    "gemma4": GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4_unified": GEMMA4,
    "lfm2_vl": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN | EXPERTS | {"shared_expert_intermediate_size": 32},
}


def with_tower(kind):
    text = copy.deepcopy(TEXT | OWN.get(kind, {}))
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(VISION))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((0, 0.2) if parameter.dim() >= 2 else (1, 0.2)))
    return model.requires_grad_(False)


def error_of(source, model, **options):
    with pytest.warns(UserWarning, match="runs as its text model; its vision or audio tower"):
        opened = opkiln.LanguageModel(source, activations="float", **options)
    return relative_error(opened.logits(TOKENS[0]), model(input_ids=TOKENS).logits[0])


@pytest.fixture
def reads(monkeypatch):
    """The name of each tensor that is read."""
    names, read = [], StoredTensor.read
    monkeypatch.setattr(
        StoredTensor, "read", lambda it, *at: names.append(it.name) or read(it, *at)
    )
    return names


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_a_checkpoint_and_a_model_give_the_logits_of_the_whole(kind, tmp_path, reads):
    model = with_tower(kind)
    model.save_pretrained(tmp_path)
    for source in (tmp_path, model):
        assert error_of(source, model, bits=8) < 0.05
    assert reads
    assert not any("vis" in name or "modal" in name for name in reads)


def test_a_quantized_tower_is_not_read_either(tmp_path, reads):
    model = with_tower("gemma3")
    opkiln.quantize_(model, activations="float")
    opkiln.save_model(model, tmp_path)
    assert any(is_in_tower(name) and "packed" in name for name in model.state_dict())
    reads.clear()
    assert error_of(tmp_path, model) < 3e-3
    assert not any(map(is_in_tower, reads))
    assert type(opkiln.load_model(tmp_path)) is type(model)


def test_gemma_4_stores_keys_and_values_that_no_layer_uses(tmp_path, monkeypatch):
    monkeypatch.setitem(OWN, "gemma4", FAMILIES["gemma4"][1] | {"vocab_size_per_layer_input": 64})
    model = with_tower("gemma4")
    model.save_pretrained(tmp_path)
    unused = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.ones(64, 32)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(unused))
    assert error_of(tmp_path, model, bits=8) < 0.1


def test_an_adapter_of_the_whole_model(tmp_path):
    import peft

    model = with_tower("mistral3")
    model.save_pretrained(tmp_path / "base")
    ranks = {"model.language_model.layers.0.self_attn.v_proj": 2}
    settings = peft.LoraConfig(
        target_modules=["v_proj"], rank_pattern=ranks, init_lora_weights=False
    )
    adapted = peft.get_peft_model(copy.deepcopy(model), settings).requires_grad_(False)
    adapted.save_pretrained(tmp_path / "adapter")
    assert error_of(model, adapted, bits=8) > 0.1
    assert error_of(adapted, adapted, bits=8) < 0.05
    for source in (tmp_path / "base", model):
        assert error_of(source, adapted, bits=8, adapter=tmp_path / "adapter") < 0.05


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "mistral3", "qwen3_5"])
def test_fuse_serves_text(kind):
    model = with_tower(kind)
    expected = model.generate(TOKENS, max_new_tokens=6, do_sample=False)
    assert torch.equal(opkiln.fuse_(model).generate(TOKENS, max_new_tokens=6), expected)


def test_gemma_4_s_experts_are_fused_beside_a_tower(tmp_path, monkeypatch):
    experts = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    monkeypatch.setitem(OWN, "gemma4", GEMMA4 | EXPERTS | experts)
    (model := with_tower("gemma4")).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="runs as its text model"):
        opened = opkiln.LanguageModel(tmp_path, activations="float", bits=8)
    assert opened.why_not_fused is None
    assert relative_error(opened.logits(TOKENS[0]), model(input_ids=TOKENS).logits[0]) < 0.05
