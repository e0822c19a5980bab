"""Fused mixtures of experts against transformers, on the same dequantized weights."""

import pytest
import torch
from expert_support import MIXTURES, clearly_routed_tokens, tiny_mixture
from model_support import decoder_of, with_twin, worst_error

import opkiln
from opkiln._models.families import spec_of
from opkiln._models.fused import FusedDecoder
from support import needs_cuda, needs_executorch, run_runner


@pytest.mark.parametrize("kind", MIXTURES)
def test_logits_match_transformers_through_prefill_and_decode(kind, device):
    model, twin = with_twin(tiny_mixture(kind))
    decoder = FusedDecoder(spec_of(model.to(device)), 334)
    tokens = clearly_routed_tokens(twin, 334)
    assert worst_error(decoder, twin, tokens=tokens) < 3e-3  # The cache is float16.


@needs_cuda
@pytest.mark.parametrize("kind", MIXTURES)
def test_a_language_model_on_cuda_is_fused_in_bfloat16(kind):
    model, twin = with_twin(tiny_mixture(kind))
    language_model = opkiln.LanguageModel(model, device="cuda", context=128)
    assert language_model.why_not_fused is None
    tokens = torch.randint(203, (100,))
    found, expected = language_model.logits(tokens).cpu(), twin(tokens[None]).logits[0]
    # The median, since bfloat16 gives some tokens another expert.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


@needs_executorch
@pytest.mark.parametrize("kind", MIXTURES)
def test_an_exported_program_matches_transformers_and_runs_in_the_runner(kind, tmp_path):
    model, twin = with_twin(tiny_mixture(kind))
    language_model = opkiln.LanguageModel(model, context=334)
    language_model.export(path := tmp_path / "model.pte")
    tokens = clearly_routed_tokens(twin, 334)
    assert worst_error(decoder_of(path), twin, tokens=tokens) < 3e-3
    prompt = tokens[:270].tolist()
    expected = language_model.generate(prompt, 64, ignore_stop=True).tokens
    options = ("--tokens", ",".join(map(str, prompt)), "--ignore-stop", "--json")
    assert str(expected) in run_runner(path, *options).stdout


def test_shares_that_do_not_add_up_to_one():
    model, twin = with_twin(tiny_mixture("qwen3_moe", norm_topk_prob=False))
    tokens = clearly_routed_tokens(twin, 24)
    assert worst_error(decoder_of(model), twin, prompt=20, tokens=tokens) < 3e-3


def test_a_shared_expert_s_gate_may_be_quantized():
    model, twin = with_twin(tiny_mixture("qwen3_5_moe_text"))
    own, other = (it.model.layers[0].mlp for it in (model, twin))
    weight = opkiln.quantize_weight(own.shared_expert_gate.weight)
    own.shared_expert_gate = opkiln.QuantizedLinear(weight)
    other.shared_expert_gate.weight.data = weight.dequantize()
    assert (decoder := decoder_of(model)).why_not_fused is None
    assert worst_error(decoder, twin, prompt=20, tokens=clearly_routed_tokens(twin, 24)) < 3e-3


def test_float_experts_run_their_own_forward_and_say_why():
    model, twin = with_twin(tiny_mixture("mixtral"), rules={"layers.1.*.down_proj": None})
    decoder = decoder_of(model)
    assert "its experts are not all quantized" in decoder.why_not_fused
    assert worst_error(decoder, twin, prompt=20, steps=4) < 1e-4


@needs_cuda
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_batch_on_cuda_takes_the_tokens_that_transformers_ranks_first(kind):
    """Nine sequences are padded to a step of sixteen, which is grouped by expert."""
    model, twin = with_twin(tiny_mixture(kind))
    language_model = opkiln.LanguageModel(model, device="cuda", context=128, max_sequences=9)
    prompts = [torch.randint(3, 203, (length,)).tolist() for length in range(5, 50, 5)]
    agree = []
    for done in language_model.generate_batch(prompts, max_new_tokens=8, ignore_stop=True):
        best = twin(torch.tensor([done.prompt + done.tokens[:-1]])).logits[0, -8:].argmax(1)
        agree.append(best == torch.tensor(done.tokens))
    assert torch.cat(agree).float().mean() > 0.8  # bfloat16 tips the near ties.


def test_a_batch_gives_each_prompt_its_own_answer():
    language_model = opkiln.LanguageModel(tiny_mixture("gpt_oss"), activations="int8_per_token")
    prompts = [torch.randint(203, (length,)).tolist() for length in (50, 3, 17)]
    together = language_model.generate_batch(prompts, max_new_tokens=8, ignore_stop=True)
    alone = [language_model.generate(it, max_new_tokens=8, ignore_stop=True) for it in prompts]
    assert [it.tokens for it in together] == [it.tokens for it in alone]
