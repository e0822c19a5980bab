"""Quantizing, saving, importing and calibrating mixtures of experts."""

import copy
import io
import re

import pytest
import torch
from checkpoint_support import TOKENS, edit_json, edit_tensors, logits
from expert_support import MIXTURES, tiny_mixture
from model_support import dequantized_twin, with_twin
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import opkiln
from opkiln._checkpoints.loading import build_model, open_to_quantize
from opkiln._modules import QuantizedExpertLinear
from support import relative_error

SMALLEST = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


def expert_layers(model):
    return {name: it for name, it in model.named_modules() if isinstance(it, QuantizedExpertLinear)}


@pytest.mark.parametrize("kind", MIXTURES)
def test_quantized_experts_match_transformers_with_and_without_gradients(kind, device):
    model, twin = with_twin(tiny_mixture(kind))
    assert expert_layers(model)
    assert not [name for name, _ in model.named_parameters() if name.endswith("_proj")]
    assert relative_error(logits(model.to(device)), logits(twin)) < 1e-4
    for each in (model, twin):
        each(TOKENS.to(each.device)).logits.square().sum().backward()
    found, expected = (it.model.layers[0].input_layernorm.weight.grad for it in (model, twin))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("activations", ["int8", "int8_per_token"])
def test_a_tokens_result_does_not_depend_on_the_batch(activations):
    """AMX, which many tokens take unless they are rounded per token, rounds the weights."""
    tokens = 4 if activations == "int8" else 200
    model = tiny_mixture("mixtral", num_hidden_layers=1)
    opkiln.quantize_(model, activations=activations)
    layer = model.model.layers[0].mlp.experts.gate_up_proj
    x, chosen = torch.randn(tokens, 128), torch.randint(4, (tokens, 2))
    whole = layer(x, chosen)
    for count in (1, 3, 20):
        assert torch.equal(layer(x[:count], chosen[:count]), whole[:count])


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("rules", [{"experts": {"bits": 3}}, {"down_proj": None}])
def test_every_way_to_quantize_save_and_open_agrees(kind, rules, tmp_path):
    original = tiny_mixture(kind)
    original.save_pretrained(tmp_path / "float")
    assert torch.equal(logits(opkiln.load_model(tmp_path / "float")), logits(original))
    model, twin = with_twin(original, rules=rules)
    assert relative_error(logits(model), logits(twin)) < 1e-4
    widths = [it.packed.weight().bits for it in expert_layers(model).values()]
    assert widths == ([3] * 4 if "experts" in rules else [4] * 2)

    scheme = {"rules": rules, "activations": "float"}
    contents, policy = open_to_quantize(tmp_path / "float", scheme)
    config = opkiln.TransformersConfig(**scheme)
    opkiln.save_model(model, tmp_path / "ours")
    torch.save(model, pickled := io.BytesIO())
    for other in (
        build_model(contents, None, policy)[0],
        AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config),
        opkiln.load_model(tmp_path / "ours"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "ours"),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
    ):
        assert other.state_dict().keys() == model.state_dict().keys()
        assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "gemma4_text"])
def test_a_16_bit_checkpoint_streams_in_and_runs_in_float32(kind, tmp_path):
    (original := tiny_mixture(kind).bfloat16()).save_pretrained(tmp_path)
    contents, policy = open_to_quantize(tmp_path, {"bits": 4})
    model, report = build_model(contents, None, policy)
    assert model.dtype == torch.float32
    # Had transformers read them, they would have been in float32.
    found = {layer.name: layer.bytes_before for layer in report if ".experts." in layer.name}
    assert found == {name: original.get_parameter(name).nbytes for name in expert_layers(model)}
    assert {it.detail for it in report if not it.quantized} == {"left: it routes tokens to experts"}


def test_what_is_left_in_float_is_left_as_it_was():
    model = tiny_mixture("mixtral")
    experts = model.model.layers[0].mlp.experts
    kind, weight = type(experts), experts.down_proj
    with pytest.raises(ValueError, match="matches no layer"):
        opkiln.quantize_(model, rules={"w1": None})
    opkiln.quantize_(model, rules={"layers.0.mlp.experts": None})
    assert (type(experts), experts.down_proj) == (kind, weight)
    report = opkiln.quantize_(tiny_mixture("mixtral", intermediate_size=36))
    assert "each expert's 72 rows are no multiple of 16" in str(report)


def write_gptq(folder, original, act_order):
    """Each expert's matrices as GPTQ's tensors. `original` gets the values that they stand for."""
    original.save_pretrained(folder)
    orders = {}

    def words(codes):
        shifted = codes.unflatten(0, (-1, 8)) << 4 * torch.arange(8)[:, None]
        return shifted.sum(1).int()

    def quantize(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            rows, columns = tensors.pop(key).shape
            name = key.removesuffix(".weight")
            layer, expert, part = re.search(r"layers\.(\d).*\.(\d)\.(\w+)$", name).groups()
            is_down = part in ("w2", "down_proj")
            order = torch.randperm(columns) if act_order else torch.arange(columns)
            groups = orders.setdefault((layer, expert, is_down), order) // 32
            codes = torch.randint(16, (columns, rows))
            zeros = torch.randint(7, 8 if expert == "0" else 10, (columns // 32, rows))
            scales = (torch.rand(zeros.shape) / 30).half()
            tensors[f"{name}.qweight"] = words(codes)
            tensors[f"{name}.qzeros"] = words(zeros.T).T.contiguous()
            tensors[f"{name}.scales"], tensors[f"{name}.g_idx"] = scales, groups.int()
            tensors[f"{name}.bias"] = torch.zeros(rows)
            own = original.model.layers[int(layer)].mlp.experts
            whole = (own.down_proj if is_down else own.gate_up_proj).data[int(expert)]
            place = whole[-rows:] if part in ("w3", "up_proj") else whole[:rows]
            place.copy_(((codes - zeros[groups]) * scales[groups].float()).T)

    edit_tensors(folder / "model.safetensors", quantize)
    scheme = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 32}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=scheme))


@pytest.mark.parametrize(("kind", "act_order"), [("mixtral", True), ("qwen3_moe", False)])
def test_a_gptq_checkpoint_imports_exactly(kind, act_order, tmp_path, device):
    original = tiny_mixture(kind)
    write_gptq(tmp_path / "gptq", original, act_order)
    model = opkiln.load_model(tmp_path / "gptq")
    assert len(expert_layers(model)) == 4
    for name, layer in expert_layers(model).items():
        assert torch.equal(layer.dequantize(), original.get_parameter(name))
        assert (layer.permutations is not None) == act_order
    opkiln.save_model(model, tmp_path / "ours")
    for opener in (opkiln.load_model, AutoModelForCausalLM.from_pretrained):
        assert relative_error(logits(opener(tmp_path / "ours").to(device)), logits(original)) < 1e-4


def test_gpt_oss_s_mxfp4_imports_as_transformers_dequantizes_it(tmp_path):
    (original := tiny_mixture("gpt_oss")).save_pretrained(tmp_path)

    def quantize(tensors):
        for name in [name for name, it in tensors.items() if it.dim() == 3]:
            count, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = blocks, scales
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            original.get_parameter(name).data = values

    edit_tensors(tmp_path / "model.safetensors", quantize)
    scheme = {"quantization_config": {"quant_method": "mxfp4"}}
    edit_json(tmp_path / "config.json", lambda config: config.update(scheme))
    model = opkiln.load_model(tmp_path)
    assert len(expert_layers(model)) == 4
    for name, layer in expert_layers(model).items():
        assert torch.equal(layer.dequantize(), original.get_parameter(name))
        assert layer.packed.weight().nbytes < 0.57 * original.get_parameter(name).numel()
    assert relative_error(logits(model), logits(original)) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it, key: it.pop(key.format(2)), "up_proj of expert 2 is missing"),
        (lambda it, key: it.update({key.format(4): it[key.format(0)] + 1}), "4 has no place"),
        (lambda it, key: it.update({key.format(1): torch.ones(16, 128)}), r"shape \[16, 128\]"),
        (lambda it, key: it.update({key.format(1): it[key.format(1)].int()}), "is torch.int32"),
    ],
)
def test_a_faulty_expert_is_named(change, message, tmp_path):
    tiny_mixture("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    key = "model.layers.0.block_sparse_moe.experts.{}.w3.weight"
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: change(tensors, key))
    with pytest.raises(ValueError, match=f"safetensors: .*experts.gate_up_proj: .*{message}"):
        opkiln.load_model(tmp_path)


def test_calibration_lowers_each_experts_error():
    original = tiny_mixture("gpt_oss", layer_types=["full_attention"], **SMALLEST)
    # A few strong features, which are what calibration can exploit.
    original.model.layers[0].post_attention_layernorm.weight.data[::8] *= 6
    tokens = torch.randint(203, (9, 96))
    errors = []
    for calibration in (None, tokens[:8]):
        model = copy.deepcopy(original)
        rules = {"experts": {"bits": 3}, "*": None}
        report = opkiln.quantize_(model, rules=rules, calibration=calibration)
        errors.append(relative_error(model(tokens[8:]).logits, original(tokens[8:]).logits))
    assert [", calibrated" in it.detail for it in report if it.quantized] == [True] * 2
    assert errors[1] < 0.6 * errors[0]


def test_a_size_is_met_with_experts():
    original = tiny_mixture("mixtral", **SMALLEST)
    model = copy.deepcopy(original)
    report = opkiln.quantize_(model, size_mb=0.06, calibration=torch.randint(203, (2, 32)))
    assert 0.05e6 < sum(layer.bytes_after for layer in report) <= 0.06e6
    assert all("width chosen" in it.detail for it in report if ".experts." in it.name)
    assert relative_error(logits(model), logits(dequantized_twin(original, model))) < 0.5
