"""Models that run transformers' own forward, a piece of the text at a time."""

import pytest
import torch
from model_support import SMALL_IDS, decoder_of, tiny_model, with_twin, worst_error

import opkiln
from support import needs_executorch, relative_error, run_runner

SWITCH = 300  # Past the first piece of a prompt.
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "original_max_position_embeddings": SWITCH,
}
KINDS = {
    "sliding window and soft caps": ("gemma2", {"sliding_window": 40, "head_dim": 32}),
    "dynamic RoPE": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "partial RoPE": ("gpt_neox", {}),
    "learned positions": ("opt", {"ffn_dim": 160, "word_embed_proj_dim": 128}),
    "positions from the padding": ("roberta", {"is_decoder": True}),
    "ALiBi": ("bloom", {}),
    "chunked attention": (
        "llama4_text",
        {"attention_chunk_size": 48, "floor_scale": 32, "no_rope_layers": [1, 0], "moe_layers": []}
        | {"head_dim": 32, "intermediate_size_mlp": 160},
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_pieces_give_the_logits_of_the_whole_text(name):
    kind, settings = KINDS[name]
    model, _ = with_twin(tiny_model(kind, **settings))
    decoder = decoder_of(model)
    assert "is not fused: " in decoder.why_not_fused
    assert worst_error(decoder, model, steps=4) < 1e-4


def longrope_model(layers=2):
    sizes = {"max_position_embeddings": 1200, "original_max_position_embeddings": SWITCH}
    sizes |= SMALL_IDS | {"num_hidden_layers": layers}
    return with_twin(tiny_model("phi3", rope_parameters=LONGROPE, **sizes))[0]


def test_longrope_computes_the_whole_text_again_on_crossing_the_original_context():
    model = longrope_model()
    language_model = opkiln.LanguageModel(model)
    tokens = torch.randint(3, 203, (1, SWITCH + 20))
    for length in (SWITCH - 3, SWITCH + 20, 9):
        prompt = tokens[:, :length]
        expected = model.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
        done = language_model.generate(prompt[0], 8, ignore_stop=True)
        assert done.tokens == expected[0, length:].tolist()
        assert done.cached_tokens >= SWITCH - 3 if length > SWITCH else done.cached_tokens == 0


def test_a_longrope_that_never_switches_is_fused():
    rope = LONGROPE | {"short_factor": [4.0] * 16}
    model, twin = with_twin(tiny_model("llama", rope_parameters=rope, max_position_embeddings=1200))
    decoder = decoder_of(model)
    assert decoder.why_not_fused is None
    assert worst_error(decoder, twin) < 3e-3


@needs_executorch
def test_a_program_holds_the_longrope_factors_of_its_context(tmp_path):
    model, tokens = longrope_model(layers=1), torch.randint(203, (SWITCH + 1,))
    with pytest.warns(UserWarning, match=f"long factors at every length.* over {SWITCH}"):
        opkiln.LanguageModel(model, context=400).export(tmp_path / "long.pte")
    found = opkiln.LanguageModel(tmp_path / "long.pte").logits(tokens[:5])
    assert relative_error(found, model(tokens[None]).logits[0, :5]) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"is_causal": False}),
        ("gpt_neox", {"is_causal": False}),
        ("bert", {"is_decoder": False}),
        ("gemma3", {"use_bidirectional_attention": True}),
    ],
)
def test_a_model_whose_tokens_see_later_ones_is_refused(family, settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}.* see later ones"):
        opkiln.LanguageModel(tiny_model(family, **settings))


def test_a_model_that_differs_in_pieces_is_refused():
    model = tiny_model("gpt_neox")
    model.gpt_neox.final_layer_norm.register_forward_hook(lambda _, __, y: y.cumsum(1))
    with pytest.raises(ValueError, match="other logits for a text in pieces"):
        opkiln.LanguageModel(model)


@needs_executorch
def test_another_architecture_exports(tmp_path):
    model, _ = with_twin(tiny_model("gpt2", num_hidden_layers=1, **SMALL_IDS))
    language_model, path = opkiln.LanguageModel(model, context=12), tmp_path / "gpt2.pte"
    language_model.export(path)
    assert decoder_of(path).why_not_fused == language_model.why_not_fused
    assert worst_error(decoder_of(path), model, prompt=9, steps=3) < 1e-4
    (expected,) = language_model.generate([5, 6, 7], 1, ignore_stop=True).tokens
    assert run_runner(path, "--tokens", "5,6,7", "-n", 1, "--ignore-stop").stdout == f"{expected}\n"
    assert "has no tokenizer" in run_runner(path, "a").stderr
