"""The fused decoder against transformers, on the same dequantized weights."""

import copy
import dataclasses

import checkpoint_support
import pytest
import torch
from checkpoint_support import DATA, TOKENS

import opkiln
from opkiln._models.build import export_decoder
from opkiln._models.llama import fuse
from opkiln._text.program import TextProgram
from support import FLOATS, needs_executorch, relative_error, run_runner

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48}),
}


def tiny_model(family, **changes):
    kind, settings = FAMILIES[family]
    sizes = {"vocab_size": 203, "hidden_size": 128, "intermediate_size": 160}
    return checkpoint_support.tiny_model(kind, **(sizes | settings | changes))


def dequantized_twin(original, quantized):
    for name, module in quantized.named_modules():
        if isinstance(module, opkiln.QuantizedLinear | opkiln.QuantizedEmbedding):
            original.get_submodule(name).weight.data = module.weight.dequantize().cpu()
    return original


def worst_error(decoder, twin, prompt=270, steps=64):
    tokens = torch.randint(twin.config.vocab_size, (prompt + steps,))
    with torch.no_grad():
        expected = twin(tokens[None]).logits[0, prompt - 1 :]
    logits = [decoder.step(tokens[:prompt].tolist(), 0)]
    logits += [decoder.step([int(tokens[at])], at) for at in range(prompt, prompt + steps)]
    return max(map(relative_error, logits, expected))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_through_prefill_and_decode(family, device):
    original = tiny_model(family)
    model = copy.deepcopy(original)
    opkiln.quantize_(model, activations="float")
    twin = dequantized_twin(original, model)
    decoder = fuse(model.to(device), 334)
    assert isinstance(decoder.layers[0].attention.qkv, opkiln.QuantizedLinear)
    assert worst_error(decoder, twin) < 3e-3  # The cache is float16.
    assert worst_error(decoder, twin, prompt=1, steps=3) < 3e-3
    with pytest.raises(ValueError, match="don't fit the context of 334"):
        decoder.step([1], 334)


@needs_executorch
@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_program_matches_transformers(family, tmp_path):
    original = tiny_model(family)
    model = copy.deepcopy(original)
    opkiln.quantize_(model, activations="float", rules={"layers.0.self_attn.v_proj": {"bits": 6}})
    decoder = fuse(model, 334)
    assert decoder.trace is not None
    export_decoder(decoder, tmp_path / "model.pte")
    assert (
        worst_error(TextProgram(tmp_path / "model.pte"), dequantized_twin(original, model)) < 3e-3
    )


@pytest.mark.parametrize("tokens", [(), (3,), (2, 9)])
@pytest.mark.parametrize("stored", FLOATS)
def test_the_product_of_float_layers_matches_torch(tokens, stored):
    x, weight, bias = torch.randn(*tokens, 203), torch.randn(75, 203).to(stored), torch.randn(75)
    expected = torch.nn.functional.linear(x, weight.float(), bias)
    assert relative_error(torch.ops.opkiln._dense_linear(x, weight, bias), expected) < 1e-6


def with_float_layers(family, stored):
    """A model whose values fit the dtype `stored`, and its twin."""
    original = tiny_model(family, num_hidden_layers=1)
    for parameter in original.parameters():
        parameter.data = parameter.data.to(stored).float()
    model = copy.deepcopy(original)
    rules = dict.fromkeys(["embed_tokens", "k_proj", "lm_head"])
    opkiln.quantize_(model, activations="float", rules=rules)
    return model, dequantized_twin(original, model)


@pytest.mark.parametrize("stored", FLOATS)
def test_float_layers_shrink_only_if_no_value_changes(stored):
    model, twin = with_float_layers("llama3", stored)
    decoder = fuse(model, 30)
    assert decoder.head.weight.dtype == stored
    assert decoder.head.weight.is_set_to(decoder.embedding.weight)
    assert torch.equal(decoder.head.weight.float(), model.lm_head.weight)
    assert worst_error(decoder, twin, prompt=20, steps=4) < 3e-3


@needs_executorch
@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 3e-3), (torch.float16, 2e-2)])
def test_a_program_with_float_layers(dtype, limit, is_traced, tmp_path):
    model, twin = with_float_layers("qwen2", torch.float16)
    decoder = fuse(model.to(dtype), 30)
    assert decoder.trace is not None
    decoder.trace = decoder.trace if is_traced else None
    export_decoder(decoder, tmp_path / "model.pte")
    assert worst_error(TextProgram(tmp_path / "model.pte"), twin, prompt=20, steps=4) < limit


@needs_executorch
@pytest.mark.parametrize("name", ["llama.gguf", "gptq_act_order"])
def test_an_imported_model_runs_fused_in_the_runner(name, tmp_path):
    """The GGUF file has every block type, those of Q4_K_M among them."""
    model = opkiln.load_model(DATA / "checkpoints" / name, dtype=torch.float32, activations="float")
    greedy = model.generate(TOKENS, max_new_tokens=8, eos_token_id=None, do_sample=False)
    decoder = fuse(model, 16)
    assert decoder.trace is not None
    export_decoder(decoder, tmp_path / "model.pte")
    assert worst_error(TextProgram(tmp_path / "model.pte"), model, prompt=8, steps=8) < 3e-3
    prompt, expected = (",".join(map(str, it.tolist())) for it in greedy[0].split(8))
    assert run_runner(tmp_path / "model.pte", "--tokens", prompt).stdout == f"{expected}\n"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_model_stays_close(dtype, device):
    original = tiny_model("llama3")
    model = copy.deepcopy(original)
    opkiln.quantize_(model, activations="float")
    twin = dequantized_twin(original, model)
    assert worst_error(fuse(model.to(device, dtype), 400), twin) < 16 * torch.finfo(dtype).eps


def test_layers_that_differ_are_not_joined(device):
    original = tiny_model("qwen2")
    model = copy.deepcopy(original)
    rules = {"layers.0.self_attn.v_proj": {"bits": 6}, "layers.0.mlp.up_proj": None}
    opkiln.quantize_(model, activations="float", rules=rules)
    shared, other = torch.randperm(128, dtype=torch.int32), torch.randperm(128, dtype=torch.int32)
    last = model.model.layers[1]
    for parent, name, order in [
        (last.self_attn, "q_proj", other),
        (last.self_attn, "k_proj", shared),
        (last.self_attn, "v_proj", shared),
    ]:
        layer = getattr(parent, name)
        weight = dataclasses.replace(layer.packed.weight(), permutation=order)
        setattr(parent, name, opkiln.QuantizedLinear(weight, layer.bias, "float"))
    twin = dequantized_twin(original, model)
    decoder = fuse(model.to(device), 100)
    assert [len(layer.attention.qkv) for layer in decoder.layers] == [2, 2]
    assert worst_error(decoder, twin, prompt=20) < 3e-3


def test_fusing_keeps_one_copy_and_leaves_the_model_working():
    model = tiny_model("llama2")
    assert fuse(model, 16) is None
    opkiln.quantize_(model)
    tokens = torch.randint(203, (1, 9))
    before = model(tokens).logits
    joined = fuse(model, 16).layers[0].gate_and_up.weight.codes
    assert model.model.layers[0].mlp.gate_proj.weight.codes.data_ptr() == joined.data_ptr()
    assert torch.equal(model(tokens).logits, before)
