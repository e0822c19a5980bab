"""Weights with a table of 16 levels, from one matrix to a whole model."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from checkpoint_support import TOKENS, edit_tensors, logits, tiny_model, weights_of
from expert_support import tiny_mixture

import opkiln
from opkiln._checkpoints.formats import fp4
from opkiln._cli import main
from opkiln._quant.levels import TABLES
from opkiln._quant.weight import join_rows
from support import needs_executorch, relative_error

UNORDERED = [3, -7.5, 0.1, 2, -1, 9, 5, -4, 0.7, -0.3, 1.2, -2.2, 6, -9, 4, -5.5]


def table_of(levels):
    return torch.tensor(TABLES[levels] if isinstance(levels, str) else levels)


def tables_in(model):
    return {
        name: w.levels is not None and w.levels.tolist() for name, w in weights_of(model).items()
    }


@pytest.mark.parametrize("levels", [*TABLES, UNORDERED])
@pytest.mark.parametrize("group_size", [16, 64])
def test_a_weight_is_its_scale_times_its_level(levels, group_size):
    codes = torch.randint(16, (37, 200), dtype=torch.uint8)
    scales = torch.randn(37, -(-200 // group_size)).half()
    qw = opkiln.pack_weight(codes, scales, group_size=group_size, levels=levels)
    w = table_of(levels)[codes.long()] * scales.float().repeat_interleave(group_size, 1)[:, :200]
    assert torch.equal(qw.dequantize(), w)
    assert torch.equal(qw.narrow(1, 96, 64).narrow(0, 16, 21).dequantize(), w[16:, 96:160])
    for tokens in (1, 3, 40):
        x = torch.randn(tokens, 200, requires_grad=True)
        y = opkiln.linear(x, qw)
        assert relative_error(y, x @ w.T) < 1e-5
        assert relative_error(torch.autograd.grad(y, x, y)[0], y @ w) < 1e-5
        for mode in ("int8", "int8_per_token"):
            assert relative_error(opkiln.linear(x, qw, activations=mode), y) < 0.015


@pytest.mark.parametrize("levels", [*TABLES, UNORDERED])
def test_the_search_beats_scaling_by_the_peak_and_recovers_exact_weights(levels):
    table, w = table_of(levels), torch.randn(64, 256)
    groups = w.view(64, -1, 32, 1)
    grid = table * groups.abs().amax(2, keepdim=True) / table.abs().max()
    by_peak = (grid - groups).abs().amin(3).norm()
    assert (opkiln.quantize_weight(w, levels=levels).dequantize() - w).norm() < 0.97 * by_peak

    codes = torch.randint(16, (20, 64))
    codes[:, ::32] = table.abs().argmax()
    exact = table[codes] / 4
    exact[3] = 0
    assert torch.equal(opkiln.quantize_weight(exact, levels=table).dequantize(), exact)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"levels": "nf3"}, "levels must be 'nf4', 'iq4', 'fp4' or 16 numbers"),
        ({"levels": range(15)}, "or 16 numbers"),
        ({"levels": 4}, "or 16 numbers"),
        ({"levels": ["a"] * 16}, "each of levels must be a number"),
        ({"levels": [torch.nan, *range(15)]}, "levels must be finite"),
        ({"levels": [1] * 16}, "levels must span"),
        ({"levels": "nf4", "bits": 3}, "levels are for codes of 4 bits"),
        ({"levels": "nf4", "symmetric": False}, "levels take no offsets"),
    ],
)
def test_bad_levels(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opkiln.quantize_weight(torch.ones(2, 32), **settings)
    with pytest.raises((TypeError, ValueError), match=message):
        opkiln.quantize_(torch.nn.Linear(32, 2), **settings)


def test_weights_with_other_levels_are_never_joined():
    parts = [opkiln.quantize_weight(torch.randn(16, 32), levels=it) for it in ("nf4", "iq4")]
    with pytest.raises(ValueError, match="the same levels"):
        join_rows(parts)


def test_the_extreme_scales_of_mxfp4():
    ones = torch.full((1, 48), 0x22, dtype=torch.uint8).__getitem__
    weight = fp4.pack_mxfp4(ones, torch.tensor([[0, 1, 254]], dtype=torch.uint8))
    assert weight.dequantize()[0, ::32].tolist() == [2.0**-127, 2.0**-126, 2.0**127]
    with pytest.raises(ValueError, match="scales must be finite"):
        fp4.pack_mxfp4(ones, torch.tensor([[0, 255, 1]], dtype=torch.uint8))


def test_nvfp4_experts_keep_their_own_global_scales(tmp_path):
    """As older exports are: the scheme is only in hf_quant_config.json, and inputs are FP4 too."""
    tiny_mixture("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "float")
    packed = shutil.copytree(tmp_path / "float", tmp_path / "packed")
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            codes = torch.randint(16, tensors[name].shape, dtype=torch.uint8)
            scales = (torch.rand(len(codes), codes.shape[1] // 16) * 400).to(torch.float8_e4m3fn)
            factor = torch.rand(()) / 4000
            steps = (scales.float() * factor).repeat_interleave(16, dim=1)
            values[name] = table_of("fp4")[codes.long()] * steps
            tensors[name] = codes[:, ::2] | codes[:, 1::2] << 4
            tensors[f"{name}_scale"], tensors[f"{name}_scale_2"] = scales, factor
            tensors[name.replace(".weight", ".input_scale")] = torch.ones(())

    edit_tensors(packed / "model.safetensors", quantize)
    edit_tensors(tmp_path / "float" / "model.safetensors", lambda tensors: tensors.update(values))
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: it rounds its inputs"):
        opkiln.load_model(packed)
    model = opkiln.load_model(packed, activations="float")
    assert relative_error(logits(model), logits(opkiln.load_model(tmp_path / "float"))) < 1e-5


@pytest.fixture
def mixed():
    """Neighbours with one table, with another, and with none."""
    rules = {"k_proj": {"levels": "iq4"}, "v_proj": {"levels": None}, "down_proj": {"bits": 5}}
    model = tiny_model()
    report = opkiln.quantize_(model, levels="nf4", activations="float", rules=rules)
    assert "4 bits, groups of 32, nf4 levels" in str(report)
    return model


def test_rules_and_the_output_layer(mixed):
    tables = {name.rpartition(".")[2]: table for name, table in tables_in(mixed).items()}
    assert tables["q_proj"] == tables["embed_tokens"] == list(TABLES["nf4"])
    assert tables["k_proj"] == list(TABLES["iq4"])
    assert tables["v_proj"] is tables["down_proj"] is tables["lm_head"] is False
    assert "levels=iq4" in repr(mixed)


def test_saving_copying_and_resizing_keep_the_tables(mixed, tmp_path):
    opkiln.save_model(mixed, tmp_path)
    # An earlier opkiln would read the codes as an even grid, so it has to refuse the model.
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 2
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (opkiln.load_model(tmp_path), opened, copy.deepcopy(mixed).half().float()):
        assert tables_in(other) == tables_in(mixed)
    assert torch.equal(logits(opened), logits(mixed))
    before = mixed.model.embed_tokens.weight.dequantize()
    mixed.resize_token_embeddings(70, mean_resizing=False)
    assert torch.equal(mixed.model.embed_tokens.weight.dequantize()[:50], before)


@needs_executorch
def test_the_fused_decoder_and_its_program(mixed, tmp_path):
    expected = logits(mixed)[0]
    fused = opkiln.LanguageModel(mixed)
    assert fused.why_not_fused is None
    assert relative_error(fused.logits(TOKENS[0]), expected) < 3e-3
    fused.export(tmp_path / "a.pte")
    assert (
        relative_error(opkiln.LanguageModel(tmp_path / "a.pte").logits(TOKENS[0]), expected) < 1e-2
    )


def test_a_lora_adapter_trains_and_merges(mixed):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(mixed, config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(it.grad.norm() > 0 for it in model.parameters() if it.requires_grad)
    expected = logits(model)
    assert relative_error(logits(model.merge_and_unload()), expected) < 0.05


@pytest.mark.parametrize(("levels", "group_size"), [("nf4", 32), ("fp4", 16), (UNORDERED, 128)])
def test_calibration_rounds_to_the_table(levels, group_size, device):
    x = (torch.randn(512, 12) @ torch.randn(12, 128) + 0.1 * torch.randn(512, 128)).to(device)
    layer = torch.nn.Linear(128, 48, bias=False, device=device)
    errors = []
    for calibration in (None, x[:384]):
        own = copy.deepcopy(layer)
        opkiln.quantize_(own, 4, group_size, "float", levels=levels, calibration=calibration)
        assert torch.equal(own.weight.levels.cpu(), table_of(levels))
        errors.append(relative_error(own(x[384:]), layer(x[384:])))
    assert errors[1] < 0.5 * errors[0]


def test_the_command_and_the_config_of_transformers(tmp_path):
    tiny_model().save_pretrained(source := tmp_path / "float")
    numbers = ",".join(map(str, UNORDERED))
    flags = [f"--levels={numbers}", "--rule", "up_proj=fp4,group=16"]
    assert main(["quantize", str(source), "-o", str(tmp_path / "small"), *flags]) == 0
    rules = {"up_proj": {"levels": "fp4", "group_size": 16}}
    config = opkiln.TransformersConfig(levels=torch.tensor(UNORDERED), rules=rules)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    assert theirs.model.layers[0].mlp.up_proj.weight.levels[7] == 6
    for name, weight in weights_of(opkiln.load_model(tmp_path / "small")).items():
        assert weight._equals(weights_of(theirs)[name])
