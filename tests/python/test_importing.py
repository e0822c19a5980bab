"""Other packages' checkpoints. tools/write_test_checkpoints.py had those packages write them."""

import codecs
import json
import shutil
import struct

import pytest
import torch
import transformers
from checkpoint_support import (
    DATA,
    TOKENS,
    assert_matches_record,
    copy_of,
    edit_json,
    edit_tensors,
    ids_of,
    logits,
    stored_bytes,
    tiny_model,
    tiny_tokenizer,
    weights_of,
)
from safetensors.torch import load_file, save_file

import opkiln
from opkiln._checkpoints.formats import gptq
from opkiln._cli import main
from support import relative_error

WRITTEN = [
    "auto_gptq_per_row",
    "awq",
    "bitsandbytes_fp4",
    "bitsandbytes_nf4",
    "compressed_tensors",
    "compressed_tensors_0_12",
    "compressed_tensors_fp4",
    "gptq_act_order",
    "gptq_v1_mixed",
    "gptq_v2_mixed",
    "mlx",
    "mlx_fp4",
    "modelopt",
]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def expected_of(name):
    return load_file(DATA / "checkpoints" / f"{name}.expected")


def assert_gives_logits_of(name, folder):
    model = opkiln.load_model(folder, dtype=torch.float32)
    assert relative_error(logits(model), expected_of(name)["logits"]) < 1e-5


def scheme(**settings):
    return lambda config: config["quantization_config"].update(settings)


@pytest.mark.parametrize("name", WRITTEN)
def test_values_and_logits_are_those_of_the_formats_own_package(name, device, tmp_path):
    folder = DATA / "checkpoints" / name
    model = opkiln.load_model(folder)
    assert stored_bytes(model) <= 1.2 * (folder / "model.safetensors").stat().st_size
    opkiln.save_model(model, tmp_path)
    model = opkiln.load_model(tmp_path, dtype=torch.float32).to(device)
    assert_matches_record(model, folder.with_suffix(".expected"))


def test_act_order_gptq_generates_through_the_fused_path(device, capsys):
    folder = DATA / "checkpoints" / "gptq_act_order"
    model = opkiln.load_model(folder, dtype=torch.float32)
    assert all(weight.permutation is not None for weight in weights_of(model).values())
    greedy = model.generate(TOKENS, max_new_tokens=8, min_new_tokens=8, do_sample=False)
    fused = opkiln.LanguageModel(model.to(device))
    assert fused.why_not_fused is None
    error = relative_error(fused.logits(TOKENS[0]), expected_of("gptq_act_order")["logits"][0])
    assert error < (3e-3 if device == "cpu" else 5e-2)  # A GPU runs it in bfloat16.

    prompt = ["--tokens", ",".join(map(str, TOKENS[0].tolist())), "--max-new-tokens", "8"]
    assert main(["generate", str(folder), *prompt, "--ignore-stop", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == greedy[0, 8:].tolist()


def test_the_command_imports_and_touches_float_layers_only_if_asked(tmp_path):
    source = DATA / "checkpoints" / "awq"
    assert main(["quantize", str(source), "-o", str(tmp_path)]) == 0
    assert_gives_logits_of("awq", tmp_path)
    assert main(["quantize", str(source), "-o", str(tmp_path), "--bits", "8"]) == 0
    before, after = (weights_of(opkiln.load_model(folder)) for folder in (source, tmp_path))
    assert all(weight._equals(after.pop(name)) for name, weight in before.items())
    assert {name: w.bits for name, w in after.items()} == {"model.embed_tokens": 8, "lm_head": 8}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_torchao_intx(bits, dynamic, tmp_path):
    from torchao import quantization as ao

    form = (getattr(torch, f"int{bits}"), ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    config = (ao.Int8DynamicActivationIntxWeightConfig if dynamic else ao.IntxWeightOnlyConfig)(
        *form
    )
    tiny_model().save_pretrained(tmp_path / "float")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=transformers.TorchAoConfig(config)
    )
    theirs.save_pretrained(tmp_path / "intx")
    model = opkiln.load_model(tmp_path / "intx")
    assert len(weights_of(model)) == 14
    for name, weight in weights_of(model).items():
        assert weight.bits == bits
        assert torch.equal(weight.dequantize(), theirs.get_submodule(name).weight.dequantize())
    # An activation at a tie may round either way.
    assert relative_error(logits(model), logits(theirs)) < (1e-2 if dynamic else 1e-5)


@pytest.mark.parametrize(
    ("books", "bits", "swapped"), [(2, 8, False), (2, 8, True), (1, 10, False)]
)
def test_aqlm(books, bits, swapped, tmp_path):
    aqlm = pytest.importorskip("aqlm")
    stored = tiny_model()
    dense = tiny_model()
    dense.load_state_dict(stored.state_dict())
    for name, layer in dense.named_modules():
        if name.endswith("_proj"):
            sizes = (layer.in_features, layer.out_features, 8, 1, books, bits)
            theirs = aqlm.QuantizedLinear(*sizes, bias=False).requires_grad_(False)
            theirs.codebooks.normal_(0, 0.1)
            theirs.scales.uniform_(0.5, 1)
            codes = torch.randint(2**bits, theirs.codes.shape)
            theirs.codes.data = aqlm.utils.pack_int_data(codes.clone(), bits)
            layer.weight.data = aqlm.utils._dequantize_weight(
                codes, theirs.codebooks, theirs.scales
            )
            if swapped:  # As its CPU kernel leaves them.
                theirs.codes.data = theirs.codes.transpose(0, 1).contiguous()
            stored.set_submodule(name, theirs)
    stored.config.quantization_config = transformers.AqlmConfig(8, 1, books, bits)
    stored.save_pretrained(tmp_path / "aqlm")

    model = opkiln.load_model(tmp_path / "aqlm")
    assert isinstance(model.get_submodule(Q_PROJ), opkiln.AqlmLinear)
    assert relative_error(logits(model), logits(dense)) < 1e-5
    opkiln.save_model(model, tmp_path / "ours")
    for opener in (opkiln.load_model, transformers.AutoModelForCausalLM.from_pretrained):
        assert torch.equal(logits(opener(tmp_path / "ours")), logits(model))


def test_a_zero_point_of_zero_borrows_from_the_next_field_in_gptq_v1():
    word = torch.tensor([[0x777776F7]], dtype=torch.int32)
    assert gptq._v1_zeros(word, 4, 8, False).tolist() == [[8, 0, 8, 8, 8, 8, 8, 8]]


def split_in_two(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {
        name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("name", ["gptq_v1_mixed", "awq", "compressed_tensors"])
def test_shards_and_configs_as_people_save_them(name, tmp_path):
    folder = split_in_two(copy_of(name, tmp_path))
    tiny_tokenizer().save_pretrained(folder)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        values = ("gptq", "awq", "gemm", "pack-quantized", "llama", "float16", "silu")
        for word in (*values, "bits", "hidden_size", "rope_parameters"):
            text = text.replace(f'"{word}"', f'"{word.upper()}"')
        path.unlink()
        path.with_name(path.name.title()).write_text(text, "utf-8-sig", newline="\r\n")
    assert_gives_logits_of(name, folder)
    assert ids_of(folder, "a b") == [3, 1, 4]


@pytest.mark.parametrize("kept", [None, {"quant_method": "gptq", "bits": 4}])
def test_gptq_settings_in_their_own_file(kept, tmp_path):
    folder = copy_of("gptq_v2_mixed", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=kept))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_gives_logits_of("gptq_v2_mixed", folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", scheme(quant_method="hqq"), r"config\.json: quant_method is 'hqq'"),
        ("awq", scheme(version="gemv"), r"config\.json: version is 'gemv'"),
        ("awq", scheme(group_size=64), r"model\.safetensors: .*scales has shape \[3, 64\]"),
        ("awq", scheme(bits="4"), r"config\.json: bits must be of type int"),
        ("awq", lambda c: c.pop("quantization_config"), r"model\.safetensors: .* is missing"),
        ("awq", lambda c: c.update(hidden_size=2**20), r"safetensors: .*config\.json calls for"),
        (
            "awq",
            lambda c: c.update(num_hidden_layers=2),
            r"safetensors: model\.layers\.1.* missing",
        ),
        ("awq", lambda c: c.update(num_hidden_layers=0), r"safetensors: .*model\.layers\.0"),
        ("awq", lambda c: c.update(num_hidden_layers=10**9), r"json: num_hidden_layers is 1000"),
        ("awq", lambda c: c.update(model_type="mine"), r"config\.json: model_type is 'mine'"),
        ("gptq_act_order", scheme(bits=8), r"model\.safetensors: .* contradict the bits"),
        ("gptq_act_order", scheme(checkpoint_format="gptq_v2"), r"config\.json: .*mislabelled"),
        ("gptq_act_order", scheme(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("compressed_tensors", scheme(format="float-quantized"), "format is 'float-q"),
        ("bitsandbytes_nf4", scheme(load_in_8bit=True), r"config\.json: load_in_8bit is set"),
        ("modelopt", scheme(quant_algo="FP8"), r"config\.json: quant_algo is 'fp8'"),
        ("modelopt", scheme(quant_algo="NVFP4"), "rounds its inputs to float4.* --activations"),
        ("mlx", lambda c: c["quantization"].update(mode="mxfp8"), r"config\.json: mode is 'mxfp8'"),
    ],
)
def test_a_config_that_contradicts_the_tensors(name, change, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", change)
    with pytest.raises(ValueError, match=message):
        opkiln.load_model(folder)


@pytest.mark.parametrize(
    "name",
    ["gptq_act_order", "awq", "compressed_tensors_0_12", "mlx", "bitsandbytes_nf4", "modelopt"],
)
def test_no_tensor_can_go_missing_unnoticed(name, tmp_path):
    path = copy_of(name, tmp_path) / "model.safetensors"
    original = shutil.copy(path, tmp_path / "original")
    for key in load_file(original):
        if key.startswith(("model.norm", "model.embed", "model.layers.0.self_attn.o_proj")):
            shutil.copy(original, path)
            edit_tensors(path, lambda tensors, key=key: tensors.pop(key))
            with pytest.raises(ValueError, match=r"model\.safetensors: .*(o_proj|norm|embed|head)"):
                opkiln.load_model(path.parent)


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [("scales", torch.nan, "must be finite"), ("g_idx", 7, "g_idx must put 32 columns")],
)
def test_values_that_make_no_sense(suffix, value, message, tmp_path):
    path = copy_of("gptq_act_order", tmp_path) / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors[f"{Q_PROJ}.{suffix}"][1].fill_(value))
    with pytest.raises(ValueError, match=rf"model\.safetensors: {Q_PROJ}: .*{message}"):
        opkiln.load_model(path.parent)


def huge_tensor(_data):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    return struct.pack("<Q", len(header)) + header.encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:99],
        lambda _: b"",
        lambda d: b"\x7f" * 8 + d,
        huge_tensor,
    ],
)
def test_a_damaged_file(damage, tmp_path):
    path = copy_of("awq", tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.safetensors: it is truncated or damaged"):
        opkiln.load_model(path.parent)


def test_a_damaged_config(tmp_path):
    path = copy_of("awq", tmp_path) / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes()[:50])
    with pytest.raises(ValueError, match=r"config\.json: it is not valid JSON"):
        opkiln.load_model(path.parent)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(has_index, tmp_path):
    folder = split_in_two(copy_of("awq", tmp_path))
    (folder / "model-00002-of-00002.safetensors").unlink()
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"model-00002-of-00002\.safetensors: .* is missing"):
        opkiln.load_model(folder)


@pytest.mark.parametrize("place", ["../{name}", "{parent}/{name}", "a/../../{name}"])
def test_an_index_cannot_point_outside_its_folder(place, tmp_path):
    folder = split_in_two(copy_of("awq", tmp_path))
    name = "model-00002-of-00002.safetensors"
    (folder / name).rename(tmp_path / name)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(name, place.format(name=name, parent=tmp_path)))
    with pytest.raises(ValueError, match=r"index\.json: .* must be inside the folder"):
        opkiln.load_model(folder)


def test_a_pickle_is_never_opened(tmp_path):
    folder = copy_of("awq", tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"pickled weights, such as \.bin, are never opened"):
        opkiln.load_model(folder)


def test_no_model_at_all(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no model at"):
        opkiln.load_model(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"neither a config\.json nor a \.gguf"):
        opkiln.load_model(tmp_path)
