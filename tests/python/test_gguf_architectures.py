"""Files from llama.cpp's converter, with its logits. tools/convert_test_ggufs.py wrote them."""

import pytest
import torch
from checkpoint_support import DATA, rewrite_gguf

import opkiln
from opkiln._bench.random_gguf import GgufShape
from opkiln._checkpoints.formats.gguf_file import read_file
from opkiln._models.shapes import random_model

FILES = {path.stem: path for path in sorted((DATA / "converted").glob("*.gguf"))}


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
