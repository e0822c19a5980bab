"""Models that run transformers' own forward, a piece of the text at a time."""

import pytest
import torch
import transformers
from model_support import SMALL_IDS, decoder_of, tiny_model, with_twin, worst_error

import opkiln
from opkiln._cli import main
from opkiln._models.decoder import Batch, Cache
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
    "sliding window and soft caps": ("vaultgemma", {"sliding_window": 40, "head_dim": 32}),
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


# The first is fused, and the second is not.
ACTIVATIONS = pytest.mark.parametrize("activation", ["silu", "relu"])


def longrope_model(activation, layers=2):
    sizes = {"max_position_embeddings": 1200, "original_max_position_embeddings": SWITCH}
    sizes |= SMALL_IDS | {"num_hidden_layers": layers, "hidden_act": activation}
    return with_twin(tiny_model("phi3", rope_parameters=LONGROPE, **sizes))[0]


@ACTIVATIONS
def test_longrope_computes_the_whole_text_again_on_crossing_the_original_context(activation):
    model = longrope_model(activation)
    language_model = opkiln.LanguageModel(model)
    assert (language_model.why_not_fused is None) == (activation == "silu")
    tokens = torch.randint(3, 203, (1, SWITCH + 20))
    for length in (SWITCH - 3, SWITCH + 20, 9):
        prompt = tokens[:, :length]
        expected = model.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
        done = language_model.generate(prompt[0], 8, ignore_stop=True)
        assert done.tokens == expected[0, length:].tolist()
        assert done.cached_tokens >= SWITCH - 3 if length > SWITCH else done.cached_tokens == 0


@pytest.mark.filterwarnings("error:opkiln")
@pytest.mark.parametrize("length", [SWITCH - 3, SWITCH + 2])
def test_generate_after_fuse_stays_fused_past_the_original_context(length, device, monkeypatch):
    model, prompt = longrope_model("silu").to(device), torch.randint(3, 203, (1, length)).to(device)
    settings = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    opkiln.fuse_(model)
    with monkeypatch.context() as patch:
        patch.setattr(type(model.model), "forward", None)
        found = model.generate(prompt, return_dict_in_generate=True, output_logits=True, **settings)
    for at, logits in enumerate(found.logits, length):
        assert relative_error(logits, model(found.sequences[:, :at]).logits[:, -1]) < 3e-3


def test_a_scheduler_that_runs_ahead_crosses_the_original_context():
    model = opkiln.LanguageModel(longrope_model("silu"))
    prompts = [torch.randint(3, 203, [length]) for length in (SWITCH - 3, SWITCH + 2, 9)]
    expected = [it.tokens for it in model.generate_batch(prompts, 8, ignore_stop=True)]
    model._scheduler.pool.forget()
    model._scheduler.pool.runs_ahead = True
    assert [it.tokens for it in model.generate_batch(prompts, 8, ignore_stop=True)] == expected


def test_one_fused_step_of_a_long_text_and_a_short_one():
    decoder = decoder_of(model := longrope_model("silu"))
    assert worst_error(decoder, model, prompt=SWITCH + 1) < 3e-3
    long, short = torch.randint(203, (SWITCH + 1,)), torch.randint(203, (SWITCH,))
    positions, sequences = [*range(len(long)), *range(SWITCH)], [0] * len(long) + [1] * SWITCH
    batch = Batch([*long.tolist(), *short.tolist()], positions, sequences, [SWITCH, 2 * SWITCH])
    expected = torch.stack([model(it[None]).logits[0, -1] for it in (long, short)])
    assert relative_error(decoder.step(batch, [Cache(), Cache()]), expected) < 3e-3


def test_a_longrope_that_never_switches_is_fused():
    rope = LONGROPE | {"short_factor": [4.0] * 16}
    model, twin = with_twin(tiny_model("llama", rope_parameters=rope, max_position_embeddings=1200))
    decoder = decoder_of(model)
    assert decoder.why_not_fused is None
    assert worst_error(decoder, twin) < 3e-3


@needs_executorch
@pytest.mark.parametrize(("activation", "limit"), [("silu", 3e-3), ("relu", 1e-4)])
def test_a_program_holds_the_longrope_factors_of_its_context(activation, limit, tmp_path):
    model, tokens = longrope_model(activation, layers=1), torch.randint(203, (SWITCH + 1,))
    with pytest.warns(UserWarning, match=f"long factors at every length.* over {SWITCH}"):
        opkiln.LanguageModel(model, context=400).export(tmp_path / "long.pte")
    found = opkiln.LanguageModel(tmp_path / "long.pte").logits(tokens[:5])
    assert relative_error(found, model(tokens[None]).logits[0, :5]) < limit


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


MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
STATEFUL = {
    "mamba": {"initializer_range": 0.3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 256},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 8},
    "rwkv": {"rescale_every": 0},
    "openai-gpt": {},  # It has no cache at all.
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_any_cache_that_transformers_can_run(kind, tmp_path):
    model, _ = with_twin(tiny_model(kind, **STATEFUL[kind]))
    language_model = opkiln.LanguageModel(model, context=64)
    assert worst_error(decoder_of(model), model, prompt=20, steps=4) < 1e-4
    text = torch.randint(203, (12,)).tolist()
    for turn in range(3):  # The second goes on from the first, and the last goes back.
        done = language_model.generate(text, 4, ignore_stop=True)
        text += done.tokens
        assert done.tokens == model(torch.tensor([text])).logits[0, -5:-1].argmax(1).tolist()
        assert turn != 1 or done.cached_tokens == 15
        text = text[: None if turn == 0 else 7] + torch.randint(203, (5,)).tolist()
    assert relative_error(language_model.logits(text), model(torch.tensor([text])).logits[0]) < 1e-4
    with pytest.raises((ImportError, ValueError), match=r"only in PyTorch|executorch"):
        language_model.export(tmp_path / "model.pte")


def config_alone(folder, kind, **settings):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    return folder


def test_what_cannot_be_done_is_said_before_the_weights_are_read(tmp_path):
    with pytest.raises(ValueError, match="T5ForConditionalGeneration: it is no causal language"):
        opkiln.LanguageModel(
            config_alone(tmp_path, "t5", architectures=["T5ForConditionalGeneration"])
        )
    for kind, settings, reason in [
        ("gpt2", {}, "GPT2LMHeadModel is not fused: no family is registered for it."),
        ("llama", {"hidden_act": "relu"}, "LlamaForCausalLM is not fused: its activation is ReLU."),
    ]:
        with (
            pytest.warns(UserWarning, match=reason),
            pytest.raises(ValueError, match="safetensors"),
        ):
            opkiln.LanguageModel(config_alone(tmp_path, kind, **settings))


@needs_executorch
def test_the_export_command_refuses_a_recurrent_cache_at_once(tmp_path, capsys):
    assert (
        main(["export", str(config_alone(tmp_path / "a", "mamba")), "-o", f"{tmp_path}/a.pte"]) == 1
    )
    assert "it generates only in PyTorch" in capsys.readouterr().err
