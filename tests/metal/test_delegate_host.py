"""A .pte for Metal, through opkiln's delegate and into the emulator."""

import ctypes
import re

import pytest
import torch
from model_support import tiny_model, with_twin
from test_families import Doubled
from transformers import BertConfig, BertModel

import opkiln
from emulate import EXECUTORCH_ADAPTER
from opkiln._cli import check
from opkiln._executorch.devices import left_on_cpu
from opkiln._executorch.needs import find_needs
from support import needs_executorch, relative_error

pytestmark = [needs_executorch, pytest.mark.filterwarnings("error:.*exported for Metal")]

SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 48}


def counting(program, *inputs):
    """Its outputs, how often it waited for the GPU, and how many buffers it made."""
    adapter = ctypes.CDLL(str(EXECUTORCH_ADAPTER))
    before = adapter.mock_gpu_submissions(), adapter.mock_gpu_wraps()
    outputs = program(*inputs)
    return outputs, adapter.mock_gpu_submissions() - before[0], adapter.mock_gpu_wraps() - before[1]


@pytest.mark.parametrize(
    ("family", "waits"), [("llama2", 1), ("gemma4", 1), ("mixtral", 1), ("qwen3_5", 1), ("lfm2", 2)]
)
def test_a_language_model_matches_transformers_and_waits_once_a_step(family, waits, tmp_path):
    rules = {"layers.1.self_attn.v_proj": None}
    model, twin = with_twin(tiny_model(family, **SMALL), rules=rules)
    for it in (model, twin) if waits == 2 else ():  # An op with no shader waits for its input.
        mlp = it.model.layers[0].feed_forward
        mlp.w2 = Doubled(mlp.w2, lambda y: torch.ops.opkiln._cumprod(y, -1))
    opkiln.LanguageModel(model, context=64).export(path := tmp_path / "model.pte", device="metal")
    program, tokens = opkiln.load_program(path), torch.randint(48, (1, 46))
    expected = twin.requires_grad_(False)(tokens).logits[0]
    for start, end in [(0, 43), (43, 44), (44, 45), (45, 46)]:
        (logits,), waited, wrapped = counting(program, tokens[:, start:end], torch.tensor([start]))
        assert relative_error(logits, expected[end - 1]) < 3e-3
        assert waited == waits
    assert wrapped == 0
    for ids, position, message in [([48], 0, "48"), ([1], 64, "don't fit the context")]:
        with pytest.raises(RuntimeError, match=message):
            program(torch.tensor([ids]), torch.tensor([position]))
    assert relative_error(program(tokens[:, :1], torch.tensor([0]))[0], expected[0]) < 3e-3


def test_an_encoders_layers_are_one_call(tmp_path):
    config = BertConfig(num_hidden_layers=2, num_attention_heads=2, **SMALL)
    encoder = BertModel(config).eval().encoder
    opkiln.quantize_(encoder, activations="float")
    shapes = ({1: torch.export.Dim("tokens", max=40)},)
    path = tmp_path / "encoder.pte"
    opkiln.export(encoder, torch.randn(1, 5, 64), path, shapes, device="metal")
    assert left_on_cpu(find_needs(path)) == {}
    (found,), waited, _ = counting(opkiln.load_program(path), x := torch.randn(1, 35, 64))
    assert relative_error(found, encoder(x)[0]) < 1e-4
    assert waited == 1


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = opkiln.QuantizedLinear(
            opkiln.quantize_weight(torch.randn(4, 64)), None, "float"
        )

    def forward(self, x):
        corners = self.layer(torch.erfinv(x)).abs().cumsum(1)
        return corners, opkiln.vision.nms(corners, x[:, 0], 0.3)


def test_what_stays_on_the_cpu_has_a_reason(tmp_path):
    model, x, path = Mixed(), torch.rand(9, 64), tmp_path / "mixed.pte"
    opkiln.export(model, x, path, partitioners=[], device="metal")
    reasons = left_on_cpu(find_needs(path))
    assert reasons["aten::cumsum.out"] == "it is no declared op"
    assert "computed as it runs" in reasons["opkiln::nms.out"]
    assert not {"opkiln::erfinv.out", "opkiln::linear.out"} & set(reasons)
    found, waited, _ = counting(opkiln.load_program(path), x)
    torch.testing.assert_close(found, list(model(x)), rtol=1e-4, atol=1e-4)
    assert waited == 1


def test_the_device_check_times_a_model_beside_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(check, "named_config", lambda _name: tiny_model(**SMALL).config)
    monkeypatch.setattr(check, "_PROMPT_TOKENS", 5)
    monkeypatch.setattr(check, "_NEW_TOKENS", 2)
    assert check._check_delegate()
    assert re.search(
        r"metal +prefill \d+, decode .*\ncpu +prefill .*\n.*%: ok", capsys.readouterr().out
    )
