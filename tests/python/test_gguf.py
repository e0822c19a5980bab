"""GGUF files. tools/write_test_ggufs.py had llama.cpp quantize and run those in tests/data."""

import functools
import json
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoint_support import DATA, TOKENS, ids_of, logits, rewrite_gguf, stored_bytes, weights_of
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import opkiln
from opkiln._checkpoints.formats import gguf_file
from opkiln._checkpoints.formats.ggml_blocks import BLOCK_TYPES
from opkiln._cli import main
from support import needs_executorch, relative_error

LLAMA = DATA / "checkpoints" / "llama.gguf"
Kind = gguf.GGMLQuantizationType
rewrite = functools.partial(rewrite_gguf, LLAMA)


def test_every_block_type_has_the_values_that_the_gguf_package_gives_it():
    ours = gguf_file.read_file(LLAMA)[1]
    seen = set()
    for tensor in gguf.GGUFReader(LLAMA).tensors:
        if (kind := tensor.tensor_type.name) in BLOCK_TYPES:
            weight = ours[tensor.name].pack()
            expected = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
            assert relative_error(weight.dequantize(), expected) < 1e-7, kind
            assert weight.nbytes <= 1.2 * tensor.n_bytes, kind
            seen.add(kind)
    assert seen == {name for name, kind in BLOCK_TYPES.items() if kind.levels is None}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_logits_are_those_of_llama_cpp(architecture, device, tmp_path):
    path = LLAMA.with_stem(architecture)
    model = opkiln.load_model(path)
    assert stored_bytes(model) <= 1.2 * path.stat().st_size
    # The two round activations to 8 bits in different ways.
    expected = load_file(f"{path}.expected")["logits"]
    assert relative_error(logits(model.to(device)), expected) < 0.03

    opkiln.save_model(model, tmp_path)
    assert torch.equal(logits(opkiln.load_model(tmp_path).to(device)), logits(model))
    assert ids_of(tmp_path, "ab c") == [30, 2, 6]


def as_float(kind):
    def change(tensors):
        for name, (data, own) in tensors.items():
            if data.ndim == 2:
                tensors[name] = (gguf.quantize(gguf.dequantize(data, own), kind), kind)

    return change


@pytest.mark.parametrize("kind", [Kind.F32, Kind.F16, Kind.BF16])
def test_float_tensors(kind, tmp_path):
    path = rewrite(tmp_path / "a.gguf", change=as_float(kind))
    model = opkiln.load_model(path, dtype=torch.float32)
    assert not weights_of(model)
    expected = logits(opkiln.load_model(LLAMA, activations="float"))
    assert relative_error(logits(model), expected) < (1e-5 if kind == Kind.F32 else 1e-2)


@needs_executorch
@pytest.mark.parametrize("kind", [Kind.F32, Kind.F16, Kind.BF16])
def test_a_split_float_file_through_every_command(kind, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rewrite(tmp_path / "a.gguf", change=as_float(kind), split_max_tensors=16)
    source = "a-00002-of-00002.gguf"
    reference = opkiln.LanguageModel(opkiln.load_model(source, dtype=torch.float32))
    expected = reference.generate("ab c", 6, ignore_stop=True)
    assert (
        main(["quantize", source, "-o", "folder"]) == main(["export", source, "-o", "a.pte"]) == 0
    )
    for model in (source, "folder", "a.pte"):
        capsys.readouterr()
        assert main(["generate", model, "ab c", "-n", "6", "--ignore-stop", "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["prompt"], result["tokens"]) == ([30, 2, 6], expected.tokens), model


def random_blocks(kind):
    """For UP, a matrix of 32 by 256."""
    random = np.random.default_rng(0)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(40_000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(peaks > 0.01) & (peaks < 1)][: 32 * 256 // block].reshape(32, -1)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [Kind.IQ4_NL, Kind.IQ4_XS, Kind.MXFP4])
def test_a_type_with_a_table_keeps_its_values(kind, tmp_path):
    data = random_blocks(kind)
    data[0] = 0
    path = rewrite(tmp_path / "a.gguf", change=lambda tensors: tensors.update({UP: (data, kind)}))
    weight = opkiln.load_model(path).model.layers[1].mlp.up_proj.packed.weight()
    assert torch.equal(weight.dequantize(), torch.from_numpy(gguf.dequantize(data, kind)))
    assert weight.nbytes <= 1.1 * data.nbytes
    assert weight.scales.dtype in (torch.float16, torch.int8)  # As the fastest kernels need.


def test_nvfp4_has_its_global_scale_beside_it(tmp_path):
    data = np.random.default_rng(0).integers(128, size=(32, 4 * 36), dtype=np.uint8)

    def load(scale):
        added = {
            UP: (data, Kind.NVFP4),
            UP.replace("weight", "scale"): (np.float32(scale), Kind.F32),
            UP.replace("weight", "input_scale"): (np.float32([3]), Kind.F32),
        }
        path = rewrite(tmp_path / "a.gguf", change=lambda tensors: tensors.update(added))
        return opkiln.load_model(path).model.layers[1].mlp.up_proj.packed.weight()

    weight = load([0.003])
    expected = torch.from_numpy(gguf.dequantize(data, Kind.NVFP4)) * 0.003
    assert relative_error(weight.dequantize(), expected) < 1e-7
    assert weight.nbytes <= 1.2 * data.nbytes
    with pytest.raises(ValueError, match=r"a\.gguf: blk\.1\.ffn_up\.scale must be F32 of shape"):
        load([1, 2])


@pytest.mark.parametrize("name", gguf_file.REENCODED_TYPES)
def test_another_type_is_encoded_again_at_8_bits_with_a_message(name, tmp_path):
    data = random_blocks(kind := Kind[name])
    path = rewrite(tmp_path / "a.gguf", change=lambda tensors: tensors.update({UP: (data, kind)}))
    with pytest.warns(UserWarning, match=rf"a\.gguf: .* 8 bits.*: {name} in blk\.1\.ffn_up$"):
        layer = opkiln.load_model(path, dtype=torch.float32).model.layers[1].mlp.up_proj
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    assert relative_error(layer.packed.weight().dequantize(), expected) < 0.01


def test_a_bias_that_the_file_lacks_is_zero(tmp_path):
    def with_bias(value):
        def change(tensors):
            for name in ("blk.0.attn_q.bias", "blk.1.attn_output.bias"):
                data, kind = tensors.pop(name)
                if value is not None:
                    tensors[name] = (np.full_like(data, value), kind)

        return logits(opkiln.load_model(rewrite(tmp_path / "a.gguf", change=change)))

    assert torch.equal(with_bias(None), with_bias(0))


STEPS = np.linspace(1, 5, 8, dtype=np.float32)
YARN = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 32}


@pytest.mark.parametrize(
    ("keys", "stored", "divisors", "gain"),
    [
        ({"scale_linear": 4.0}, {}, 4, 1),
        ({"scaling.factor": 4.0}, {}, 4, 1),
        ({"scaling.type": "linear", "scaling.factor": 4.0, "scale_linear": 2.0}, {}, 4, 1),
        ({"scaling.type": "none", "scaling.factor": 4.0}, {}, 1, 1),
        ({"scaling.attn_factor": 1.25}, {}, 1, 1.25),
        ({"scaling.factor": 2.0}, {"rope_freqs": STEPS}, 2 * STEPS, 1),
        (
            {"scaling.type": "longrope", "scaling.attn_factor": 1.5},
            {"rope_factors_short": STEPS, "rope_factors_long": 3 * STEPS},
            STEPS,
            1.5,
        ),
        (
            {"scaling.type": "longrope", "scaling.original_context_length": 4},
            {"rope_factors_short": STEPS, "rope_factors_long": 3 * STEPS},
            3 * STEPS,
            1,
        ),
        # Pairs 0 to 3 blend from no scaling to all of it.
        (YARN, {}, [1, 4 / 3, 2, 4, 4, 4, 4, 4], 1 + 0.1 * np.log(4)),
    ],
)
def test_each_spelling_of_rope_scaling(keys, stored, divisors, gain, tmp_path):
    settings = {f"llama.rope.{key}": value for key, value in keys.items()}
    tensors = {f"{name}.weight": (values, Kind.F32) for name, values in stored.items()}
    model = opkiln.load_model(rewrite(tmp_path / "a.gguf", settings, lambda t: t.update(tensors)))
    _, sines = model.model.rotary_emb(torch.zeros(1), torch.arange(8)[None])
    angles = 7 * 100.0 ** -(np.arange(8) / 8) / divisors
    np.testing.assert_allclose(sines[0, 7, :8], gain * np.sin(angles), atol=1e-5)


def test_llama_3_rope_factors_become_its_scaling_again(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
    rope |= {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(head_dim=16, rope_parameters=rope)
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]
    factors = {"rope_freqs.weight": ((5e5 ** -(torch.arange(8) / 8) / scaled).numpy(), Kind.F32)}
    path = rewrite(tmp_path / "a.gguf", {"llama.rope.freq_base": 5e5}, lambda t: t.update(factors))
    torch.testing.assert_close(
        opkiln.load_model(path).model.rotary_emb.inv_freq, scaled, rtol=1e-5, atol=0
    )


def test_a_split_file_and_a_missing_part(tmp_path):
    rewrite(tmp_path / "a.gguf", split_max_tensors=16)
    assert torch.equal(logits(opkiln.load_model(tmp_path)), logits(opkiln.load_model(LLAMA)))
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    with pytest.raises(ValueError, match=r"a-00002-of-00002\.gguf: .* is missing"):
        opkiln.load_model(tmp_path)


@needs_executorch
def test_a_gguf_generates_from_a_program(tmp_path, capsys):
    program = str(tmp_path / "a.pte")
    assert main(["export", str(LLAMA), "-o", program, "--activations", "float"]) == 0
    capsys.readouterr()
    prompt = ["--tokens", ",".join(map(str, TOKENS[0].tolist())), "--max-new-tokens", "6"]
    assert main(["generate", program, *prompt, "--ignore-stop", "--json"]) == 0
    model = opkiln.load_model(LLAMA, activations="float")
    greedy = model.generate(TOKENS, max_new_tokens=6, eos_token_id=None, do_sample=False)
    assert json.loads(capsys.readouterr().out)["tokens"] == greedy[0, 8:].tolist()


UP = "blk.1.ffn_up.weight"


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"general.architecture": "mamba"}, len, "architecture is 'mamba'"),
        ({"llama.feed_forward_length": 2**30}, len, "has shape .* calls for"),
        ({"llama.block_count": 2**30}, len, "block_count is"),
        ({"llama.expert_count": 8}, len, "expert_used_count is missing"),
        ({"llama.attention.scale": 0.5}, len, "attention.scale is set"),
        ({"llama.attention.sliding_window": 4}, len, "sliding_window is set"),
        ({"llama.attention.causal": False}, len, "causal is False"),
        ({"llama.rope.dimension_count": 8}, len, "dimension_count is 8"),
        ({"llama.rope.scaling.type": "cubic"}, len, "type is 'cubic'"),
        ({"llama.rope.scaling.factor": -2.0}, len, "must be positive"),
        (
            {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_beta_fast": 8.0},
            len,
            "yarn_beta_fast is 8.0, and llama.cpp would run the model with 32.0",
        ),
        ({"adapter.type": "lora"}, len, "adapter.type is set"),
        (
            {},
            lambda t: t.update({"blk.0.ffn_up.scale": (STEPS, Kind.F32)}),
            "ffn_up.scale, a kind of tensor",
        ),
        ({}, lambda t: t.update({"rope_factors_long.weight": (STEPS, Kind.F32)}), "holds rope_f"),
        ({}, lambda t: t.pop(UP), r"layers\.1\.mlp\.up_proj\.weight is missing"),
        ({}, lambda t: t.update({UP: (np.zeros((32, 292), np.uint8), Kind.Q8_K)}), "is Q8_K"),
        ({}, lambda t: t.update({UP: (np.full((32, 144), 255, np.uint8), Kind.Q4_K)}), "NaN"),
    ],
)
def test_a_file_that_makes_no_model(settings, change, message, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.gguf: .*{message}"):
        opkiln.load_model(rewrite(tmp_path / "a.gguf", settings, change))


def huge_after(marker, skipped=0):
    def damage(data):
        at = data.index(marker) + len(marker) + skipped
        return data[:at] + struct.pack("<Q", 2**50) + data[at + 8 :]

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:300],
        lambda data: data[:-40],
        lambda data: data[:4] + b"\x09" + data[5:],  # A later version.
        huge_after(b"GGUF", 4),  # The number of tensors,
        huge_after(b"GGUF", 12),  # of keys,
        huge_after(b"GGUF", 20),  # of bytes in the first key,
        huge_after(b"tokenizer.ggml.tokens", 8),  # of tokens,
        huge_after(UP.encode(), 4),  # and of a tensor's columns.
    ],
)
def test_a_damaged_file(damage, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(damage(LLAMA.read_bytes()))
    with pytest.raises(ValueError, match=r"a\.gguf: it is truncated or not a GGUF file"):
        opkiln.load_model(path)
