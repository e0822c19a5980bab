"""Whisper and T5 generate from a .pte as they do in transformers."""

import pytest
import torch
import transformers

import opkiln
from support import needs_executorch, operators_in, relative_error

pytestmark = needs_executorch


def greedy(model, source, prompt, count, suppressed=()):
    tokens = list(prompt)
    for _ in range(count):
        logits = model(source, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
        logits[list(suppressed)] = -torch.inf
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def tiny_whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        max_source_positions=20,
        max_target_positions=16,
        init_std=0.3,
        vocab_size=64,
        d_model=32,
        num_mel_bins=8,
        begin_suppress_tokens=None,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


@torch.no_grad()
def test_whisper_detects_a_language_and_transcribes(tmp_path):
    model, path = tiny_whisper(), tmp_path / "whisper.pte"
    opkiln.quantize_(model, bits=8, activations="float")
    settings = model.generation_config
    settings.lang_to_id = {"a": 2, "b": 3, "c": 4}
    settings.task_to_id, settings.no_timestamps_token_id = {"transcribe": 5}, 6
    settings.suppress_tokens = list(range(32))
    opkiln.export_encoder_decoder(model, path)
    assert "opkiln::_sdpa" in operators_in(path)
    whisper = opkiln.EncoderDecoder(path)
    for features in torch.randn(3, 1, 8, 40) * 3:
        language = greedy(model, features, [1], 1, {*range(64)} - {2, 3, 4})
        expected = greedy(model, features, [1, *language, 5, 6], 12, range(32))
        assert whisper.generate(features) == expected
    assert whisper.generate(features, [1, 9], 3) == greedy(model, features, [1, 9], 3, range(32))

    with pytest.raises(ValueError, match="each of prompt must be from 0 to 63"):
        whisper.generate(features, [1, 64])
    with pytest.raises(ValueError, match="the length of ids must be from 1 to 16"):
        whisper.logits(features, [1] * 17)
    with pytest.raises(ValueError, match=r"source must have shape \[1, 8, 40\]"):
        whisper.generate(features[..., :30])
    with pytest.raises(ValueError, match="NaN"):
        whisper.generate(features * torch.nan)
    assert whisper.generate(features) == expected


@torch.no_grad()
def test_t5_takes_sources_of_any_length(tmp_path):
    sizes = {
        "vocab_size": 64,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_heads": 2,
        "num_layers": 1,
    }
    config = transformers.T5Config(
        **sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0
    )
    model, path = transformers.T5ForConditionalGeneration(config).eval(), tmp_path / "t5.pte"
    source = torch.randint(64, (1, 24))
    expected = greedy(model, source, [0], 6)
    model.generation_config.eos_token_id = expected[-1]
    opkiln.export_encoder_decoder(model, path, max_source=24, max_tokens=10)
    t5 = opkiln.EncoderDecoder(path)
    assert t5.generate(source) == expected[: expected.index(expected[-1])]
    ids = torch.randint(64, (1, 10))
    for length in (24, 3, 1, 17):
        logits = model(source[:, :length], decoder_input_ids=ids).logits[0]
        assert relative_error(t5.logits(source[:, :length], ids[0].tolist()), logits) < 1e-5
    with pytest.raises(ValueError, match="the length of source must be from 1 to 24"):
        t5.generate(torch.zeros(1, 25, dtype=torch.int64))


def test_what_is_refused(tmp_path):
    path = tmp_path / "model.pte"
    with pytest.raises(TypeError, match="encoder-decoder"):
        opkiln.export_encoder_decoder(tiny_whisper().model, path)
    with pytest.raises(ValueError, match="max_tokens must be from 2 to 16"):
        opkiln.export_encoder_decoder(tiny_whisper(), path, max_tokens=17)
    with pytest.raises(ValueError, match="max_source must be None"):
        opkiln.export_encoder_decoder(tiny_whisper(), path, max_source=5)
    assert not path.exists()
