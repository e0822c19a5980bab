"""save_model, opkiln quantize, and the plug-ins for transformers and torchao."""

import copy
import json

import pytest
import torch
import transformers
from checkpoint_support import (
    DATA,
    edit_json,
    edit_tensors,
    ids_of,
    logits,
    tiny_model,
    tiny_tokenizer,
    weights_of,
)
from torch import nn
from transformers import AutoModelForCausalLM

import opkiln
from opkiln._cli import main
from support import run_python

OPENERS = [opkiln.load_model, AutoModelForCausalLM.from_pretrained]
RULES = {"layers.0.*": {"bits": 3, "symmetric": False, "activations": "float"}, "up_proj": None}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True}, RULES),
    "biased": ("qwen2", {}, {"embed_tokens": {"group_size": None}}),
    "conv1d": ("gpt2", {"n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}, None),
    "renamed": ("gpt_neox", {}, None),
    "experts": ("mixtral", {"num_local_experts": 2}, None),
}


def quantized(bits=4):
    model = tiny_model(tie_word_embeddings=True)
    opkiln.quantize_(model, bits)
    return model


def assert_same(model, other):
    own, others = weights_of(model), weights_of(other)
    assert own.keys() == others.keys()
    assert all(own[name]._equals(others[name]) for name in own)
    assert len(list(model.buffers())) == len(list(other.buffers()))  # Ties are kept.
    assert torch.equal(logits(model), logits(other))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", MODELS)
def test_every_way_to_quantize_save_and_open_agrees(name, tmp_path):
    kind, settings, rules = MODELS[name]
    model = tiny_model(kind, **settings)
    model.save_pretrained(tmp_path / "float")
    assert torch.equal(logits(opkiln.load_model(tmp_path / "float")), logits(model))
    opkiln.quantize_(model, bits=5, rules=rules)

    config = opkiln.TransformersConfig(bits=5, rules=rules)
    on_load = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    assert_same(on_load, model)
    opkiln.save_model(model, tmp_path / "ours")
    on_load.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    for folder in ("ours", "shards"):
        for opener in OPENERS:
            assert_same(opener(tmp_path / folder), model)


@pytest.mark.parametrize("opener", OPENERS)
def test_an_opened_model_copies_casts_and_saves_again(opener, tmp_path, device):
    model = quantized()
    opkiln.fuse_(model)  # It leaves layers holding views of one tensor.
    opkiln.save_model(model, tmp_path)
    opened = opener(tmp_path)
    assert_same(copy.deepcopy(opened), model)
    other = quantized()
    other.load_state_dict(opened.state_dict())
    assert_same(other, model)

    opened.half().to(device, torch.bfloat16)
    assert logits(opened).dtype == torch.bfloat16
    opkiln.save_model(opened, tmp_path)
    again = opener(tmp_path)
    assert again.dtype == torch.bfloat16
    assert all(weight._equals(weights_of(model)[n]) for n, weight in weights_of(again).items())


def test_ends_of_a_tie_that_differ_stay_apart(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert torch.equal(logits(opkiln.load_model(tmp_path)), logits(model))
    opkiln.quantize_(model, bits=8)
    config = opkiln.TransformersConfig(bits=8)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config), model)


def test_a_model_that_is_no_language_model(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 64}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    opkiln.quantize_(model)
    opkiln.save_model(model, tmp_path)
    assert_same(opkiln.load_model(tmp_path), model)
    assert_same(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("kind", ["MarianModel", "MarianMTModel"])
def test_a_resized_marian_opens(kind, bits, tmp_path):
    """The first leaves a tied layer's size stale in its config. The second stores no positions."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{key}": it for half in ("encoder", "decoder") for key, it in sizes.items()}
    config = transformers.MarianConfig(vocab_size=50, d_model=32, pad_token_id=0, **halves)
    model = getattr(transformers, kind)(config).eval()
    if bits:
        opkiln.quantize_(model, bits)
    model.resize_token_embeddings(55, mean_resizing=False)
    opkiln.save_model(model, tmp_path)
    ids = {"input_ids": torch.tensor([[3, 54]]), "decoder_input_ids": torch.tensor([[53, 4]])}
    for opener in (opkiln.load_model, type(model).from_pretrained):
        assert torch.equal(opener(tmp_path)(**ids)[0], model(**ids)[0])


def test_importing_opkiln_is_enough_for_transformers_and_does_not_import_it():
    code = """
        import sys, opkiln
        assert not {"transformers", "torchao", "gguf"} & sys.modules.keys()
        from transformers import AutoModelForCausalLM
        print(type(AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head).__name__)
    """
    assert run_python(code, DATA / "saved_v1") == "QuantizedLinear\n"


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (
            "config.json",
            lambda config: config["quantization_config"].update(format_version=3),
            r"config\.json: format_version is 3.*upgrade opkiln",
        ),
        (
            "config.json",
            lambda config: config.update(intermediate_size=96),
            r"model\.safetensors: .*_proj.* has shape .* config\.json calls for",
        ),
        (
            "model.safetensors",
            lambda tensors: tensors.pop("model.norm.weight"),
            r"model\.safetensors: model\.norm\.weight is missing",
        ),
        (
            "model.safetensors",
            lambda tensors: tensors.pop("model.embed_tokens.packed.scales"),
            r"model\.safetensors: .*packed\.scales is missing",
        ),
        (
            "model.safetensors",
            lambda tensors: tensors["model.embed_tokens.packed.format"][4].fill_(2),
            r"model\.safetensors: .*layout is version 2",
        ),
        (
            "model.safetensors",
            lambda tensors: tensors["model.embed_tokens.packed.format"][1].fill_(2**40),
            r"model\.safetensors: model\.embed_tokens: .*in_features",
        ),
    ],
)
def test_a_damaged_folder_is_refused(opener, file, change, message, tmp_path):
    opkiln.save_model(quantized(), tmp_path)
    (edit_json if file == "config.json" else edit_tensors)(tmp_path / file, change)
    with pytest.raises(ValueError, match=message):
        opener(tmp_path)


@pytest.mark.parametrize("part", ["model", "model.layers.1", "lm_head"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_model_that_was_quantized_in_part_opens(part, tied, tmp_path):
    model = tiny_model(tie_word_embeddings=tied)
    opkiln.quantize_(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    for opener in OPENERS:
        assert_same(opener(tmp_path), model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers.pop(1),
        lambda model: model.add_module("value_head", nn.Linear(64, 1)),
        lambda model: setattr(model, "lm_head", nn.Linear(64, 7)),
        lambda model: model.double(),
    ],
)
def test_a_model_that_would_not_open_is_not_saved(change, tmp_path):
    change(model := quantized())
    for save in (opkiln.save_model, type(model).save_pretrained):
        with pytest.raises(ValueError, match="would not open"):
            save(model, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize("settings", [{"temperature": 0.9, "top_k": 3}, {"pad_token_id": -1}])
def test_generation_settings_that_transformers_only_loads(settings, tmp_path):
    tiny_model().save_pretrained(tmp_path / "a")
    (tmp_path / "a" / "generation_config.json").write_text(json.dumps(settings))
    assert main(["quantize", str(tmp_path / "a"), "-o", str(tmp_path / "b")]) == 0
    for opener in OPENERS:
        assert opener(tmp_path / "b").generation_config.to_dict().items() >= settings.items()


def test_save_model_names_a_bad_argument(tmp_path):
    with pytest.raises(TypeError, match="model must be a transformers model"):
        opkiln.save_model(nn.Linear(2, 2), tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file is a file"):
        opkiln.save_model(quantized(), tmp_path / "file" / "model")


def test_the_command_quantizes_as_quantize_does(tmp_path, capsys):
    source, output = tmp_path / "float", tmp_path / "new" / "small"
    model = tiny_model(tie_word_embeddings=True).bfloat16()
    opkiln.save_model(model, source, tokenizer=tiny_tokenizer())
    rules = ["--rule", "layers.0.*=3, Asymmetric,group=row", "--rule", "down_proj=8"]
    assert main(["quantize", str(source), "-o", str(output), "--bits", "5", *rules]) == 0
    assert "quantized 16 of 16 layers" in capsys.readouterr().err
    first = {"bits": 3, "symmetric": False, "group_size": None}
    model = opkiln.load_model(source, dtype=torch.float32)
    opkiln.quantize_(model, bits=5, rules={"layers.0.*": first, "down_proj": {"bits": 8}})
    assert_same(opkiln.load_model(output), model)
    assert ids_of(output, "a b") == [3, 1, 4]

    before = contents(source)
    assert main(["quantize", str(source), "-o", str(source)]) == 1
    assert "would overwrite the model" in capsys.readouterr().err
    assert contents(source) == before


def test_torchao_quantizes_with_our_config():
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 8), nn.Linear(8, 8))
    ours = copy.deepcopy(model)
    quantize_(model, opkiln.TorchaoConfig(bits=3, symmetric=False), lambda _, n: n in ("0", "2"))
    opkiln.quantize_(ours, bits=3, symmetric=False, rules={"3": None})
    x = torch.randn(5, 64)
    assert weights_of(model).keys() == {"0", "2"}
    assert torch.equal(model(x), ours(x))
    quantize_(lone := nn.Linear(64, 8), opkiln.TorchaoConfig())
    assert isinstance(lone, opkiln.QuantizedLinear)


@pytest.mark.parametrize("name", ["TorchaoConfig", "TransformersConfig"])
def test_a_config_names_a_bad_setting(name):
    with pytest.raises(ValueError, match="bits must be from 1 to 8"):
        getattr(opkiln, name)(bits=9)
