"""Files from llama.cpp's converter, with its logits. tools/convert_test_ggufs.py wrote them."""

import gguf
import pytest
import torch
from checkpoint_support import DATA, rewrite_gguf, weights_of
from safetensors.torch import load_file

import opkiln
from opkiln._bench.random_gguf import GgufShape
from opkiln._checkpoints.formats.gguf_file import read_file
from opkiln._models.shapes import random_model
from support import relative_error

FILES = {path.stem: path for path in sorted((DATA / "converted").glob("*.gguf"))}


@torch.no_grad()
def logits_of(path, tokens):
    model = opkiln.load_model(path, dtype=torch.float32, activations="float")
    return model(tokens[None]).logits[0]


def to_float(tensors):
    for name, (data, kind) in tensors.items():
        if kind.name == "Q8_0":
            tensors[name] = (gguf.dequantize(data, kind), gguf.GGMLQuantizationType.F32)


def to_8_bits(tensors):
    for name, (data, kind) in tensors.items():
        if kind.name == "F16" and data.shape[-1] % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            tensors[name] = (gguf.quantize(data.astype("float32"), kind), kind)


@pytest.mark.parametrize("name", FILES)
def test_logits_are_those_of_llama_cpp(name, tmp_path):
    record = load_file(f"{FILES[name]}.expected")
    tokens = record["tokens"]
    # llama.cpp rounds its activations and its cache to float16.
    assert relative_error(logits_of(FILES[name], tokens), record["logits"]) < 0.004
    packed = rewrite_gguf(FILES[name], tmp_path / "a.gguf", change=to_8_bits)
    expected = logits_of(rewrite_gguf(packed, tmp_path / "b.gguf", change=to_float), tokens)
    model = opkiln.load_model(packed)
    assert weights_of(model)
    opkiln.save_model(model, tmp_path / "folder")
    for source in (packed, tmp_path / "folder"):
        assert relative_error(logits_of(source, tokens), expected) < 1e-4


@pytest.mark.parametrize("name", FILES)
def test_the_benchmark_s_file_and_model_have_the_same_shapes(name, tmp_path):
    config = opkiln.load_model(FILES[name]).config
    GgufShape.of(config).write(path := tmp_path / "a.gguf", "Q4_0")
    written, converted = (
        {name: it.shape for name, it in read_file(file)[1].items() if "rope_f" not in name}
        for file in (path, FILES[name])
    )
    assert written == converted
    for model in (opkiln.load_model(path), random_model(config)):
        logits = model(torch.tensor([[3, 4, 5]])).logits
        assert logits.isfinite().all()
        assert logits.std() > 0


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("smollm3", {"attention.rope_pattern": [False, True, True, True]}, "every fourth layer"),
        ("granite", {"rope.scaling.finetuned": False}, "finetuned is False"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping is set"),
        ("gemma4", {"attention.shared_kv_layers": 1}, "also before the shared ones"),
        ("gemma4", {"feed_forward_length": [32, 64]}, "must hold 4 values of type int"),
        ("phi3", {"rope.dimension_count": 18}, "dimension_count is 18"),
    ],
)
def test_a_key_that_opkiln_cannot_apply(name, settings, message, tmp_path):
    settings = {f"{name}.{key}": value for key, value in settings.items()}
    with pytest.raises(ValueError, match=rf"a\.gguf: .*{message}"):
        opkiln.load_model(rewrite_gguf(FILES[name], tmp_path / "a.gguf", settings))
