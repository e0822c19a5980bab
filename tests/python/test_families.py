"""The fused decoder against transformers, on the same dequantized weights."""

import copy
import dataclasses

import pytest
import torch
from checkpoint_support import DATA, TOKENS
from model_support import (
    FAMILIES,
    RECURRENT,
    count_products,
    decoder_of,
    dequantized_twin,
    logits_after,
    tiny_model,
    with_twin,
    worst_error,
)

import opkiln
from opkiln._models.caches import Pool
from opkiln._models.decoder import Batch, Cache
from opkiln._models.families import spec_of
from opkiln._models.fused import FusedDecoder
from support import FLOATS, needs_cuda, needs_executorch, relative_error, run_runner


def fused(model, context=334):
    return FusedDecoder(spec_of(model), context)


def exported(model, path):
    language_model = opkiln.LanguageModel(model, context=334 if len(model.model.layers) > 1 else 30)
    assert language_model.why_not_fused is None
    language_model.export(path / "model.pte")
    return decoder_of(path / "model.pte")


def calls_of(decoder, name):
    return [call for call in decoder.graph.calls if call.op.name == name]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_through_prefill_and_decode(family, device):
    model, twin = with_twin(tiny_model(family))
    decoder = fused(model.to(device))
    assert count_products(decoder) == (4 * 6 + 2 if family == "gemma4" else 2 * 4 + 1)
    assert worst_error(decoder, twin) < 3e-3  # The cache is float16.
    assert worst_error(decoder, twin, prompt=1, steps=3) < 3e-3
    with pytest.raises(ValueError, match="don't fit the context of 334"):
        decoder.step(Batch.of([1], 334), [Cache()])


@needs_cuda
@pytest.mark.parametrize("family", FAMILIES | RECURRENT)
def test_a_conversation_reuses_its_prefix_on_cuda(family):
    """The second turn rewrites the first one's answer and the tokens that opened it."""
    model, twin = with_twin(tiny_model(family))
    pool = Pool(fused(model.cuda(), 500))
    text, reply = (torch.randint(203, (count,)).tolist() for count in (300, 40))
    first = pool.open(text)
    for token in torch.randint(203, (100,)).tolist():
        logits_after(pool, first, text)
        text.append(token)
    pool.close(first)
    second = pool.open(text := text[:296] + reply)
    assert second.cached_tokens >= 292
    expected = twin(torch.tensor([text])).logits[0, -1:]
    assert relative_error(logits_after(pool, second, text), expected) < 3e-3


@needs_executorch
@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_program_matches_transformers(family, tmp_path):
    layer = "qkv_proj" if "phi4" in family else "v_proj"
    model, twin = with_twin(tiny_model(family), rules={f"layers.0.self_attn.{layer}": {"bits": 6}})
    assert worst_error(exported(model, tmp_path), twin) < 3e-3


def test_a_cache_grows_with_its_text(device):
    model, twin = with_twin(tiny_model("ministral"))
    assert worst_error(fused(model.to(device), 2048), twin, prompt=1020, steps=8) < 3e-3


@needs_executorch
def test_a_program_keeps_a_ring_for_a_window(tmp_path):
    model, twin = with_twin(tiny_model("ministral"))
    decoder = fused(model, 1500)
    assert [it.shape[1] for it in decoder.record_program(1500, 512).state[1::2]] == [640, 1504]
    opkiln.LanguageModel(model, context=1500).export(path := tmp_path / "model.pte")
    assert worst_error(decoder_of(path), twin, prompt=1250, steps=40) < 3e-3


def test_a_flat_batch_of_two_sequences(device):
    model, twin = with_twin(tiny_model())
    decoder, caches = fused(model.to(device)), [Cache(), Cache()]
    first, second = torch.randint(203, (2, 100))
    expected = twin(torch.stack([first, second])).logits
    decoder.step(Batch.of(first[:99].tolist(), 0, last=0), caches)
    tokens = [*second.tolist(), int(first[99])]
    batch = Batch(tokens, [*range(100), 99], [1] * 100 + [0], [3, *range(20, 101)])
    wanted = torch.cat([expected[1, 3:4], expected[1, 20:], expected[0, 99:]])
    assert relative_error(decoder.step(batch, caches), wanted) < 3e-3


@pytest.mark.parametrize("factor", [2.0**18, 2.0**-24])
@pytest.mark.parametrize(
    ("family", "grows", "shrinks"),
    [
        ("mistral", "v_proj", "o_proj"),
        ("mistral", "k_proj", "q_proj"),
        ("qwen3", "k_norm", "q_norm"),
    ],
)
def test_keys_and_values_beyond_the_range_of_float16(family, grows, shrinks, factor, device):
    original = tiny_model(family)
    for layer in original.model.layers:
        layer.self_attn.get_submodule(grows).weight.data *= factor
        layer.self_attn.get_submodule(shrinks).weight.data /= factor
    model, twin = with_twin(original)
    assert worst_error(fused(model.to(device)), twin, prompt=20, steps=4) < 3e-3


def test_a_large_key_bias_costs_less_than_bfloat16_does(device):
    original = tiny_model("qwen2")
    for layer in original.model.layers:
        layer.self_attn.k_proj.bias.data[14::16] = 400
    model, twin = with_twin(original)
    tokens = torch.randint(203, (1, 80))
    expected = twin(tokens).logits[0]
    found = fused(model.to(device)).step(Batch.of(tokens[0].tolist(), 0, 80), [Cache()])
    in_bfloat16 = relative_error(twin.bfloat16()(tokens).logits[0], expected)
    assert relative_error(found, expected) < in_bfloat16 / 4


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
    return with_twin(original, rules=dict.fromkeys(["embed_tokens", "k_proj", "lm_head"]))


@pytest.mark.parametrize("stored", FLOATS)
def test_float_layers_shrink_only_if_no_value_changes(stored):
    model, twin = with_float_layers("llama3", stored)
    decoder = fused(model)
    head = calls_of(decoder, "_dense_linear")[-1].operands[1]
    assert head.dtype == stored
    assert head.is_set_to(calls_of(decoder, "_take_rows")[0].operands[0])
    assert torch.equal(head.float(), model.lm_head.weight)
    assert worst_error(decoder, twin, prompt=20, steps=4) < 3e-3


@needs_executorch
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 3e-3), (torch.float16, 2e-2)])
def test_a_program_with_float_layers(dtype, limit, tmp_path):
    model, twin = with_float_layers("qwen2", torch.float16)
    assert worst_error(exported(model.to(dtype), tmp_path), twin, prompt=20, steps=4) < limit


@needs_executorch
@pytest.mark.parametrize("name", ["llama.gguf", "gptq_act_order"])
def test_an_imported_model_runs_fused_in_the_runner(name, tmp_path):
    """The GGUF file has every block type, those of Q4_K_M among them."""
    model = opkiln.load_model(DATA / "checkpoints" / name, dtype=torch.float32, activations="float")
    greedy = model.generate(TOKENS, max_new_tokens=8, eos_token_id=None, do_sample=False)
    opkiln.LanguageModel(model, context=16).export(path := tmp_path / "model.pte")
    assert decoder_of(path).why_not_fused is None
    assert worst_error(decoder_of(path), model, prompt=8, steps=8) < 3e-3
    prompt = ",".join(map(str, TOKENS[0].tolist()))
    assert (
        opkiln.LanguageModel(path).generate(TOKENS[0], ignore_stop=True).tokens
        == greedy[0, 8:].tolist()
    )
    assert (
        str(greedy[0, 8:].tolist())
        in run_runner(path, "--tokens", prompt, "--ignore-stop", "--json").stdout
    )


@pytest.mark.parametrize("family", ["llama3", "gemma3", "gemma4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_model_stays_close(family, dtype, device):
    model, twin = with_twin(tiny_model(family))
    assert worst_error(fused(model.to(device, dtype)), twin) < 16 * torch.finfo(dtype).eps


def test_layers_that_differ_are_not_joined(device):
    original = tiny_model("qwen2")
    model = copy.deepcopy(original)
    rules = {"layers.0.self_attn.v_proj": {"bits": 6}, "layers.0.mlp.up_proj": None}
    opkiln.quantize_(model, activations="float", rules=rules)
    shared, other = torch.randperm(128, dtype=torch.int32), torch.randperm(128, dtype=torch.int32)
    attention = model.model.layers[1].self_attn
    for name, order in [("q_proj", other), ("k_proj", shared), ("v_proj", shared)]:
        layer = getattr(attention, name)
        weight = dataclasses.replace(layer.packed.weight(), permutation=order)
        setattr(attention, name, opkiln.QuantizedLinear(weight, layer.bias, "float"))
    twin = dequantized_twin(original, model)
    decoder = fused(model.to(device))
    assert len(calls_of(decoder, "_concatenate")) == 3
    assert worst_error(decoder, twin, prompt=20) < 3e-3


def test_fusing_keeps_one_copy_and_leaves_the_model_working():
    model = tiny_model("llama2")
    opkiln.quantize_(model)
    tokens = torch.randint(203, (1, 9))
    before = model(tokens).logits
    first, second = (calls_of(decoder_of(model), "linear")[2].operands[3] for _ in range(2))
    own = model.model.layers[0].mlp.gate_proj.packed.codes
    assert own.data_ptr() == first.data_ptr() == second.data_ptr()
    assert torch.equal(model(tokens).logits, before)


class Doubled(torch.nn.Module):
    """A user's layer, whose op is not one of opkiln's."""

    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, x):
        return self.how(self.layer(x))


def test_a_users_op_joins_the_graph(sample):
    model, twin = with_twin(tiny_model())
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Doubled(mlp.down_proj, lambda y: sample.affine(y, factor=2))
    twin.model.layers[0].mlp.down_proj.weight.data *= 2
    decoder = decoder_of(model)
    assert len(calls_of(decoder, "affine")) == 1
    assert worst_error(decoder, twin, prompt=20, steps=4) < 3e-3


def doubling_by(how):
    def change(model):
        mlp = model.model.layers[0].mlp
        mlp.down_proj = Doubled(mlp.down_proj, how)

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (doubling_by(lambda y: y * 2), "Doubled calls more than declared ops"),
        (doubling_by(lambda y: torch.add(y, y)), "Doubled calls more than declared ops"),
        (lambda m: m.model.norm.register_forward_hook(lambda *io: -io[2]), "model.norm has a hook"),
        (lambda m: m.set_submodule("model.layers.1.mlp.act_fn", torch.nn.ReLU()), "is a ReLU"),
    ],
)
def test_a_changed_model_runs_its_own_forward_and_says_why(change, reason):
    model, _ = with_twin(tiny_model())
    change(model)
    decoder = decoder_of(model)
    assert reason in decoder.why_not_fused
    assert worst_error(decoder, model, prompt=20, steps=4) < 1e-4
