"""quantize_weight, pack_weight and quantize_."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn

import opkiln
from support import FLOATS, relative_error


def min_max(w, bits, symmetric):
    """Rounding to the grid that spans each group of 32."""
    groups = w.unflatten(1, (-1, 32))
    if symmetric:
        half = 2 ** (bits - 1)
        scale = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -half
        return ((groups / scale).round().clamp(-half, half - 1) * scale).flatten(1)
    low, high = groups.aminmax(dim=2, keepdim=True)
    scale = (high - low) / (2**bits - 1)
    return (((groups - low) / scale).round() * scale + low).flatten(1)


def tiny_llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes, **settings)
    return LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("group_size", [16, 32, 96, None])
@pytest.mark.parametrize("dtype", FLOATS)
def test_pack_weight_follows_its_formula(bits, group_size, dtype):
    codes = torch.randint(2**bits, (21, 200), dtype=torch.uint8)
    width = group_size or 200
    scales, offsets = torch.randn(2, 21, -(-200 // width)).to(dtype)
    packed = opkiln.pack_weight(codes, scales, offsets, bits, group_size)

    def spread(values):
        return values.double().repeat_interleave(width, dim=1)[:, :200]

    expected = spread(scales) * (codes.double() - 2 ** (bits - 1)) + spread(offsets)
    assert torch.equal(packed.dequantize(), expected.float())
    assert packed.scales.dtype == packed.offsets.dtype == dtype


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_beats_min_max(bits, symmetric):
    w = torch.randn(64, 512)
    searched = opkiln.quantize_weight(w, bits, 32, symmetric).dequantize()
    assert relative_error(searched, w) < 0.98 * relative_error(min_max(w, bits, symmetric), w)


def test_one_symmetric_bit_is_plus_or_minus_the_mean_magnitude():
    w = torch.randn(5, 32)
    expected = w.sign() * w.abs().mean(dim=1, keepdim=True)
    assert relative_error(opkiln.quantize_weight(w, bits=1).dequantize(), expected) < 1e-3


@pytest.mark.parametrize(
    ("size", "stored"),
    [(1, torch.float16), (1e-9, torch.float32), (1e9, torch.float32), (1e30, torch.float32)],
)
@pytest.mark.parametrize("symmetric", [True, False])
def test_scales_are_float16_where_that_fits(size, stored, symmetric):
    w = torch.randn(20, 64) * size
    packed = opkiln.quantize_weight(w, symmetric=symmetric)
    assert packed.scales.dtype == stored
    assert relative_error(packed.dequantize(), w) < 0.1


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (1, 1), (3, 33)])
@pytest.mark.parametrize("value", [0.0, -1.0])
def test_constant_and_empty_weights_are_exact(shape, value, symmetric):
    w = torch.full(shape, value)
    assert torch.equal(opkiln.quantize_weight(w, symmetric=symmetric).dequantize(), w)


def test_strides_and_threads_change_nothing():
    w = torch.randn(96, 70).T
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    alone = opkiln.quantize_weight(w.contiguous())
    torch.set_num_threads(threads)
    assert torch.equal(opkiln.quantize_weight(w).dequantize(), alone.dequantize())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": torch.ones(4, 32, dtype=torch.int32)}, TypeError, "w must be"),
        ({"w": [[1.0]]}, TypeError, "w must be a tensor"),
        ({"w": torch.ones(32)}, ValueError, "w must be dense with 2 dimensions"),
        ({"w": torch.ones(4, 32, device="meta")}, ValueError, "w must hold data"),
        ({"w": torch.tensor([[1.0, torch.nan]])}, ValueError, "w must be finite"),
        ({"w": torch.tensor([[1.0, -torch.inf]])}, ValueError, "w must be finite"),
        ({"bits": 0}, ValueError, "bits must be from 1 to 8"),
        ({"bits": 9}, ValueError, "bits must be from 1 to 8"),
        ({"bits": 4.0}, TypeError, "bits must be an integer"),
        ({"group_size": 48}, ValueError, "group_size must be"),
        ({"symmetric": "no"}, TypeError, "symmetric must be"),
    ],
)
def test_quantize_weight_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        opkiln.quantize_weight(**{"w": torch.ones(4, 32)} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": torch.zeros(4, 64)}, TypeError, "codes must be torch.uint8"),
        ({"codes": torch.full((4, 64), 16).byte()}, ValueError, "codes must be from 0 to 15"),
        ({"scales": torch.ones(4, 1)}, ValueError, r"scales must have shape .* \[4, 2\]"),
        ({"scales": torch.ones(4, 2).double()}, TypeError, "scales must be"),
        ({"scales": torch.ones(4, 2, device="meta")}, ValueError, "scales must be on cpu"),
        ({"offsets": torch.full((4, 2), torch.nan)}, ValueError, "offsets must be finite"),
        ({"bits": 12}, ValueError, "bits must be from 1 to 8"),
    ],
)
def test_pack_weight_names_a_bad_argument(change, error, message):
    arguments = {"codes": torch.zeros(4, 64, dtype=torch.uint8), "scales": torch.ones(4, 2)}
    with pytest.raises(error, match=message):
        opkiln.pack_weight(**arguments | change)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"layout": 2}, "layout"), ({"in_features": 128}, "codes"), ({"out_features": 17}, "codes")],
)
def test_a_weight_that_contradicts_its_tensors_is_refused(change, named):
    packed = dataclasses.replace(opkiln.quantize_weight(torch.randn(16, 64)), **change)
    with pytest.raises(RuntimeError, match=named):
        packed.dequantize()


def test_a_group_size_that_does_not_divide_the_row():
    layer = nn.Linear(288, 288, bias=False)
    nn.init.ones_(layer.weight)
    assert opkiln.quantize_(layer, group_size=256)[0].quantized
    torch.testing.assert_close(layer(torch.ones(288)), torch.full((288,), 288.0))


def test_a_lone_layer_keeps_its_bias_and_its_hooks():
    layer = nn.Linear(32, 3)
    layer.bias.data = torch.tensor([1.0, 2.0, 3.0])
    seen = []
    layer.register_forward_hook(lambda _module, _inputs, output: seen.append(output.tolist()))
    opkiln.quantize_(layer)
    layer(torch.zeros(32))
    assert isinstance(layer, opkiln.QuantizedLinear)
    assert seen == [[1, 2, 3]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_layers_keep_their_dtype(dtype):
    model = nn.Sequential(nn.Embedding(7, 32), nn.Linear(32, 10)).to(dtype)
    expected = model(torch.arange(7))
    opkiln.quantize_(model, bits=8)
    assert model(torch.arange(7)).dtype == dtype
    assert relative_error(model(torch.arange(7)), expected) < 0.02


def test_a_saved_weight_has_the_same_values_on_every_device(device, tmp_path):
    packed = opkiln.quantize_weight(torch.randn(40, 100), bits=3, symmetric=False)
    torch.save(packed, tmp_path / "weight.pt")
    loaded = torch.load(tmp_path / "weight.pt", map_location=device)
    assert loaded.device.type == device
    assert torch.equal(loaded.dequantize().cpu(), packed.dequantize())


def test_the_report_accounts_for_every_layer():
    model = nn.ModuleDict(
        {
            "up": nn.Linear(64, 32),
            "kept": nn.Linear(64, 32),
            "conv": nn.Conv2d(3, 4, 3),
            "wide": nn.Linear(8, 8).double(),
            "norm": nn.LayerNorm(8),
        }
    )
    report = opkiln.quantize_(model, rules={"kept": None})
    assert [(layer.name, layer.quantized, layer.detail) for layer in report] == [
        ("up", True, "4 bits, groups of 32, symmetric, int8 activations"),
        ("kept", False, "left: the rule 'kept' keeps it in float"),
        ("conv", False, "left: only Linear and Embedding layers have low-bit kernels"),
        ("wide", False, "left: the kernels don't take torch.float64"),
    ]
    assert (report[0].bytes_before, report[0].bytes_after) == (64 * 32 * 4, 64 * 18)
    assert "quantized 1 of 4 layers" in str(report)
    assert opkiln.quantize_(model)[0].detail == "left: it is already quantized"


def test_the_first_matching_rule_wins():
    model = tiny_llama()
    rules = {"layers.0.*": {"bits": 8}, "down_proj": {"bits": 5, "symmetric": False}}
    opkiln.quantize_(model, bits=3, rules=rules)
    first, second = (layer.mlp for layer in model.model.layers)
    layers = (first.down_proj, second.down_proj, second.up_proj, model.lm_head)
    assert [layer.weight.bits for layer in layers] == [8, 5, 3, 6]
    assert second.down_proj.weight.offsets is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rules": {"typo": None}}, "'typo' matches no layer"),
        ({"rules": {"0": {"bit": 3}}}, r"rules\['0'\] must be"),
        ({"rules": {"0": {"bits": 11}}}, r"rules\['0'\]: bits must be"),
        ({"activations": "int4"}, "activations must be"),
        ({}, "the weight of 1 holds NaN"),
    ],
)
def test_a_refusal_changes_no_layer(arguments, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=message):
        opkiln.quantize_(model, **arguments)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear]


def test_tied_layers_share_one_weight_through_copies_and_casts():
    model = tiny_llama(tie_word_embeddings=True)
    report = opkiln.quantize_(model)
    assert (report[-1].name, report[-1].bytes_after) == ("lm_head", 0)
    expected = model.lm_head.weight.dequantize()
    for other in (copy.deepcopy(model).bfloat16(), pickle.loads(pickle.dumps(model))):
        assert other.lm_head.weight.codes is other.model.embed_tokens.weight.codes
        assert other.lm_head.weight.codes is not model.lm_head.weight.codes
        assert torch.equal(other.lm_head.weight.dequantize(), expected)
        assert other(torch.tensor([[1, 2]])).logits.dtype == other.model.norm.weight.dtype


def test_a_state_dict_loads_only_into_the_same_format():
    saved, same, other = (nn.Linear(64, 16) for _ in range(3))
    opkiln.quantize_(saved)
    opkiln.quantize_(same)
    opkiln.quantize_(other, group_size=64)
    same.load_state_dict(saved.state_dict())
    x = torch.randn(64)
    assert torch.equal(same(x), saved(x))
    with pytest.raises(RuntimeError, match="group_size is 32 in the state dict, but 64"):
        other.load_state_dict(saved.state_dict())


def test_gpt2_conv1d_layers():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=64, n_layer=1, n_head=4)).eval()
    tokens = torch.randint(100, (2, 9))
    expected = model(tokens).logits
    assert all(layer.quantized for layer in opkiln.quantize_(model, bits=8))
    assert model.transformer.h[0].attn.c_attn.weight.shape == (192, 64)
    assert relative_error(model(tokens).logits, expected) < 0.02


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder_leaves_its_fused_path(padded):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    x = torch.randn(2, 5, 64)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=mask)
        report = opkiln.quantize_(model, bits=8)
        actual = model(x, src_key_padding_mask=mask)
    assert sum(layer.quantized for layer in report) == 12
    assert relative_error(actual[:, :3], expected[:, :3]) < 0.02
