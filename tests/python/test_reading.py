"""Nothing in a model's folder is ignored."""

import json

import pytest
import torch
import transformers
from checkpoint_support import DATA, TOKENS, copy_of, edit_json, edit_tensors, logits, tiny_model
from transformers import AutoModelForCausalLM

import opkiln
from opkiln._checkpoints import snapshot
from opkiln._cli import main
from support import relative_error

FOLDERS = sorted(path.name for path in (DATA / "checkpoints").iterdir() if path.is_dir())
YARN = {"factor": 4.0, "original_max_position_embeddings": 8}


def generated(model, capsys, *flags):
    prompt = ["--tokens", ",".join(map(str, TOKENS[0].tolist())), "-n", "4", "--ignore-stop"]
    capsys.readouterr()
    assert main(["generate", str(model), *prompt, "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["tokens"]


def greedy(model):
    return model.generate(TOKENS, max_new_tokens=4, eos_token_id=None)[0, 8:].tolist()


@pytest.mark.parametrize("name", FOLDERS)
def test_each_format_through_the_commands(name, tmp_path, capsys):
    source = DATA / "checkpoints" / name
    expected = greedy(opkiln.load_model(source, dtype=torch.float32))
    assert main(["quantize", str(source), "-o", str(tmp_path / "ours")]) == 0
    assert main(["export", str(source), "-o", str(tmp_path / "m.pte")]) == 0
    for model in (source, tmp_path / "ours", tmp_path / "m.pte"):
        assert generated(model, capsys) == expected


@pytest.mark.parametrize(
    "key", ["model.layers.0.mlp.gate.weight", "v_head.weight", "model.layers.0.mlp.up_proj.bias"]
)
def test_a_tensor_with_no_place_is_refused(key, tmp_path):
    path = copy_of("awq", tmp_path) / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors.update({key: torch.ones(64)}))
    with pytest.raises(ValueError, match=f"it holds {key}"):
        opkiln.load_model(path.parent)


@pytest.mark.parametrize(
    ("inputs", "more", "tensor", "message"),
    [
        ({"dynamic": True}, {}, None, None),
        ({"dynamic": False}, {}, "q_proj.input_scale", "group_0 has static scales"),
        ({"dynamic": True, "num_bits": 4}, {}, None, "rounds its inputs to int4"),
        (None, {"kv_cache_scheme": {"type": "float"}}, "k_scale", "kv_cache_scheme"),
        (None, {}, "v_scale", r"model\.safetensors: it holds .*v_scale"),
    ],
)
def test_calibrated_activations_are_refused_unless_replaced(
    inputs, more, tensor, message, tmp_path
):
    def change(config):
        config["quantization_config"] |= more
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs

    folder = copy_of("compressed_tensors", tmp_path)
    expected = logits(opkiln.load_model(folder))
    edit_json(folder / "config.json", change)
    added = {f"model.layers.0.self_attn.{tensor}": torch.ones(1)} if tensor else {}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(added))
    assert torch.equal(logits(opkiln.load_model(folder, activations="float")), expected)
    if message is None:
        assert opkiln.load_model(folder).model.layers[0].self_attn.q_proj.activations == "int8"
        return
    with pytest.raises(ValueError, match=f"{message}.*--activations"):
        opkiln.load_model(folder)


def test_constants_that_old_checkpoints_hold_are_no_error(tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path)
    stored = {"model.layers.0.self_attn.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update(stored))
    assert torch.equal(logits(opkiln.load_model(tmp_path)), logits(model))


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_scaling": {"type": "yarn", **YARN}, "rope_theta": 100.0},
        {"rope_scaling": {"rope_type": "yarn", **YARN}, "rope_theta": 100},
        {"Rope_Scaling": {"TYPE": "YaRN", "Factor": 4.0} | YARN, "ROPE_THETA": 100.0},
        {"rope_parameters": {"type": "yarn", "Rope_Theta": 100.0, **YARN}},
    ],
)
def test_each_spelling_of_rope_scaling(spelling, tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 100.0, **YARN}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=32)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda it: (it.pop("rope_parameters"), it.update(spelling)))
    assert torch.equal(logits(opkiln.load_model(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("config.json", {"rope_traditional": True}, "rope_traditional is set"),
        ("config.json", {"rope_scaling": {"factor": 2.0}}, "no rope_type"),
        ("config.json", {"rope_scaling": {"type": "mine", "factor": 2.0}}, "mine"),
        ("generation_config.json", {"EOS_token_id": ["14"]}, "eos_token_id must be a token id"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(file, values, message, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    edit_json(tmp_path / file, lambda it: (it.pop("eos_token_id"), it.update(values)))
    with pytest.raises(ValueError, match=f"{file}: .*{message}"):
        opkiln.load_model(tmp_path)


def test_the_class_is_that_of_the_auto_classes(tmp_path):
    """AutoConfig takes a Mistral with types of layers for a Ministral."""
    tiny_model("mistral", sliding_window=2, head_dim=16).save_pretrained(tmp_path)
    kinds = ["full_attention", "sliding_attention"]
    edit_json(tmp_path / "config.json", lambda config: config.update(layer_types=kinds))
    ours, theirs = opkiln.load_model(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(ours) is type(theirs) is transformers.MinistralForCausalLM
    assert torch.equal(logits(ours), logits(theirs))


def test_generation_settings_in_the_config_count(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", lambda config: config.update(repetition_penalty=1.5))
    assert opkiln.load_model(tmp_path).generation_config.repetition_penalty == 1.5


def test_the_weights_that_the_config_names(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (model := tiny_model()).save_pretrained(tmp_path, variant="new")
    named = {"transformers_weights": "model.new.safetensors"}
    edit_json(tmp_path / "config.json", lambda config: config.update(named))
    assert torch.equal(logits(opkiln.load_model(tmp_path)), logits(model))


def test_awq_scales_on_an_activation(tmp_path, capsys):
    folder = copy_of("awq", tmp_path)
    model = opkiln.load_model(folder, dtype=torch.float32)
    mlp = model.model.layers[0].mlp
    scales = torch.randn(mlp.intermediate_size).exp().half()
    mlp.act_fn.register_forward_hook(lambda _module, _inputs, y: y / scales)
    stored = {"model.layers.0.mlp.act_fn.scales": scales}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(stored))
    opkiln.save_model(opkiln.load_model(folder, dtype=torch.float32), tmp_path / "ours")
    for opener in (opkiln.load_model, AutoModelForCausalLM.from_pretrained):
        assert relative_error(logits(opener(tmp_path / "ours")), logits(model)) < 1e-5
    assert generated(folder, capsys) == greedy(model)


def test_each_file_is_opened_once(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    opened, own = [], snapshot.OpenFile.__init__
    monkeypatch.setattr(
        snapshot.OpenFile, "__init__", lambda file, path: opened.append(path) or own(file, path)
    )
    opkiln.load_model(tmp_path)
    assert sorted(opened) == sorted(tmp_path.iterdir())
