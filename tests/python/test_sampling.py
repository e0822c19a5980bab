"""The sampler against transformers' logits processors."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers
from transformers import GenerationConfig

from opkiln._text.penalties import Penalties
from opkiln._text.sampling import Sampler, Sampling, pick_tokens
from support import needs_cuda

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def pick(sampler, logits):
    ((token, draws),) = pick_tokens([sampler], logits[None]).tolist()
    sampler.accept(token, draws)
    return token


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.9, "min_p": 0.3}],
    ids=str,
)
def test_tokens_are_drawn_in_the_proportions_that_transformers_leaves(settings):
    logits, settings = torch.randn(200) * 2, settings | {"temperature": 1.3}
    scores = logits[None]
    for name, warper in WARPERS.items():
        scores = warper(settings[name])(None, scores) if name in settings else scores
    expected = scores[0].softmax(0).numpy()
    sampler = Sampler(Sampling(**settings, seed=0), Penalties(), [1])
    shares = np.bincount([pick(sampler, logits) for _ in range(4000)], minlength=200) / 4000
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
    assert [pick(sampler, scores) for _ in expected] == expected


def test_presence_and_frequency_count_only_the_answer():
    def answer(**penalties):
        sampler = Sampler(Sampling(), Penalties(**penalties), [0, 0])
        return [pick(sampler, torch.tensor([2.5, 1.0, -9])) for _ in range(5)]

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
        pick(Sampler(Sampling(), Penalties(), [0]), torch.tensor([0, torch.nan]))


def test_greedy_takes_the_first_of_the_highest_and_refuses_nan(device):
    sampler = Sampler(Sampling(), Penalties(), [0])
    logits = torch.zeros(100_000, device=device)
    logits[[70_000, 90_001]] = 3
    assert pick(sampler, logits) == 70_000
    logits[95_000] = torch.nan
    with pytest.raises(RuntimeError, match="hold NaN"):
        pick(sampler, logits)


def test_each_row_of_a_batch_gets_the_token_that_it_would_alone():
    logits, history = torch.randn(5, 1000) * 3, [3, 4, 3]
    logits[:, 3], logits[2, 500] = 9, torch.nan
    samplings = [Sampling(row % 3, 0.9, 50 * row, 0.001, seed=row) for row in range(5)]
    banned = [(), (3, 7), (), (), (3,)]
    samplers = [
        Sampler(sampling, Penalties(1 + row % 2, suppress_tokens=banned[row]), history)
        for row, sampling in enumerate(samplings)
    ]
    found = pick_tokens(samplers, logits).tolist()
    assert found[2][0] == -1
    for row in (0, 1, 3, 4):
        settings = dataclasses.astuple(samplings[row])
        more = {"history": torch.tensor(history), "repetition_penalty": 1 + row % 2}
        more["suppressed"] = torch.tensor(banned[row], dtype=torch.int64)
        assert found[row] == torch.ops.opkiln._sample(logits[row], *settings, **more).tolist()


def random_sampler(chance, vocabulary):
    sampling = Sampling(
        chance.choice([0, 1e-320, 0.05, 0.7, 1, 1, 3, 1e300]),
        chance.choice([1, 1, 0.95, 0.5, 1e-3]),
        chance.choice([0, 0, 1, 40, 1000, 5000, 2**31 - 1]),
        chance.choice([0, 0, 0.01, 1]),
        chance.getrandbits(32),
    )
    common = chance.choices(range(vocabulary), k=chance.choice([3, 50]))
    penalties = Penalties(
        *(chance.choice(it) for it in ([1, 1.3], [0, 0.3], [0, -0.1, 0.07], [0, 1, 3])),
        suppress_tokens=tuple(common[: chance.randrange(3)]),
    )
    prompt = chance.choices(common, k=chance.choice([1, 2000]))
    sampler = Sampler(sampling, chance.choice([penalties, Penalties()]), prompt)
    draws = chance.choice([0, 113, 311, 312, chance.randrange(5000)])
    for token in chance.choices(common, k=chance.choice([0, 30])):
        sampler.accept(token, draws)
    return sampler


@needs_cuda
@pytest.mark.parametrize("vocabulary", [1, 63, 203, 4097, 50257, 262144])
def test_cuda_picks_the_tokens_that_the_cpu_picks(vocabulary):
    chance = random.Random(vocabulary)
    for scale in (0, 0.3, 2, 8):
        logits = torch.randn(64, vocabulary) * scale
        logits[::2] = logits[::2].bfloat16()  # These have ties.
        logits[::5].masked_fill_(torch.rand(vocabulary) < 0.9, -torch.inf)
        logits[7, -1], logits[8, 0] = torch.nan, torch.inf
        samplers = [random_sampler(chance, vocabulary) for _ in logits]
        expected = pick_tokens(samplers, logits).tolist()
        assert pick_tokens(samplers, logits.cuda()).tolist() == expected


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [(0, -1, "temperature"), (7, 0.5, "whole number"), (11, 3, "fewer"), (12, 2, "suppressed")],
)
def test_bad_settings_of_a_row_are_refused(column, value, message, device):
    settings = torch.tensor([[0, 1, 0, 1] + [0] * 9] * 2, dtype=torch.float64)
    settings[1, column] = value
    given = [it.to(device) for it in (torch.eye(2, 9), settings, torch.tensor([1, 9]))]
    if device == "cuda":
        assert torch.ops.opkiln._sample_rows(*given)[:, 0].tolist() == [0, -1]
        return
    with pytest.raises(RuntimeError, match=message):
        torch.ops.opkiln._sample_rows(*given)


def test_picked_tokens_fill_their_places(device):
    tokens = torch.tensor([-2, 5, -1, -3, -4, 0], device=device)
    torch.ops.opkiln._fill_tokens(tokens, torch.tensor([[7, 1], [8, 2], [-1, 3]], device=device))
    assert tokens.tolist() == [8, 5, 7, 0, 0, 0]


@pytest.mark.parametrize("temperature", [1e-320, 1e300])
def test_no_temperature_draws_a_banned_token(temperature):
    logits = torch.full([130], -torch.inf)
    logits[[64, 129]] = torch.tensor([1.0, -3e38])
    sampler = Sampler(Sampling(temperature, seed=0), Penalties(), [0])
    assert {pick(sampler, logits) for _ in range(20)} <= {64, 129}
