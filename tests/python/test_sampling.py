"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from transformers import GenerationConfig

from opkiln._text.penalties import Penalties
from opkiln._text.sampling import Sampler, Sampling

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.9, "min_p": 0.3}],
    ids=str,
)
def test_tokens_are_drawn_in_the_proportions_that_transformers_leaves(settings):
    logits, settings = torch.randn(70) * 2, settings | {"temperature": 1.3}
    scores = logits[None]
    for name, warper in WARPERS.items():
        scores = warper(settings[name])(None, scores) if name in settings else scores
    expected = scores[0].softmax(0).numpy()
    sampler = Sampler(Sampling(**settings, seed=0), Penalties(), [1])
    shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=70) / 4000
    assert not shares[expected == 0].any()
    assert shares == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3, "suppress_tokens": [0, 99]},
        {"bad_words_ids": [[1], [2]], "begin_suppress_tokens": [0]},
        {"min_new_tokens": 7},
        {"min_length": 7},
    ],
    ids=str,
)
def test_penalties_are_those_of_transformers(settings):
    config = GenerationConfig(eos_token_id=2, pad_token_id=29, **settings)
    scores = torch.linspace(2, -2, 30) + 3 * (torch.arange(30) == 2) * ("min" in str(settings))
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1)
    )
    model.lm_head.register_forward_hook(lambda _, __, logits: scores.expand_as(logits))
    prompt = [5, 0, 1]
    expected = model.generate(torch.tensor([prompt]), config, max_new_tokens=12)[0, 3:].tolist()
    sampler = Sampler(Sampling(), Penalties.of_config(config, 30, [2]), prompt, [2])
    assert [sampler(scores) for _ in expected] == expected


def test_presence_and_frequency_count_only_the_answer():
    def answer(**penalties):
        sampler = Sampler(Sampling(), Penalties(**penalties), [0, 0])
        return [sampler(torch.tensor([2.5, 1.0, -9])) for _ in range(5)]

    assert answer(presence_penalty=2) == [0, 1, 0, 0, 0]
    assert answer(frequency_penalty=1) == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_bias": [[[1], 2.0]]},
        {"bad_words_ids": [[1, 2]]},
        {"repetition_penalty": "2"},
        {"suppress_tokens": [-1]},
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Penalties.of_config(GenerationConfig(**settings), 30, [2])


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(RuntimeError, match="NaN or infinity"):
        Sampler(Sampling(), Penalties(), [0])(torch.tensor([0, torch.nan]))


def test_greedy_takes_the_first_of_the_highest_and_refuses_nan(device):
    sampler = Sampler(Sampling(), Penalties(), [0])
    logits = torch.zeros(100_000, device=device)
    logits[[70_000, 90_001]] = 3
    assert sampler(logits) == 70_000
    logits[95_000] = torch.nan
    with pytest.raises(RuntimeError, match="hold NaN"):
        sampler(logits)
