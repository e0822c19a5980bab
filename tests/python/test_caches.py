"""Sequences that share a pool of caches give the logits that each gives alone."""

import random

import pytest
import torch
from model_support import logits_after, tiny_model, with_twin

import opkiln
from opkiln._models.build import build_decoder
from opkiln._models.caches import Pool
from support import needs_executorch, relative_error


def ids(count, seed=0):
    return random.Random(seed).choices(range(203), k=count)


def quantized(family, **scheme):
    model = tiny_model(family)
    opkiln.quantize_(model, **scheme)
    return model


def ask(pool, text):
    sequence = pool.open(text)
    logits = logits_after(pool, sequence, text)
    pool.close(sequence)
    return logits[0], sequence.cached_tokens


def answer_together(pool, prompts, steps, chance):
    """Each prompt's logits over `steps` given tokens. They join, and are cut, at random."""
    waiting, running, found = list(enumerate(prompts)), {}, [[] for _ in prompts]
    while waiting or running:
        while waiting and (not running or chance.random() < 0.5):
            index, prompt = waiting.pop(chance.randrange(len(waiting)))
            running[index] = pool.open(prompt), list(prompt)
        feeds = {
            index: pool.feed(*it, most=chance.choice([1, 70, 200, None]))
            for index, it in running.items()
        }
        ready = [index for index, feed in feeds.items() if feed.last]
        for index, row in zip(ready, pool.step(list(feeds.values())), strict=True):
            found[index].append(row)
            running[index][1].append((7 * index + len(found[index])) % 203)
            if len(found[index]) == steps:
                pool.close(running.pop(index)[0])
    return [torch.stack(rows) for rows in found]


def continued(prompt, index, steps):
    return prompt + [(7 * index + step) % 203 for step in range(1, steps)]


PROMPTS = [ids(1), ids(129, 1), ids(513, 2), *(ids(300, 3) + ids(n, n) for n in (2, 85, 250))]
PROMPTS += [PROMPTS[3], *(ids(5, seed) for seed in range(4, 9))]


@pytest.mark.parametrize("kind", ["llama3", "gemma3", "gpt_neox"])
def test_a_batch_matches_transformers(kind, device):
    model, twin = with_twin(tiny_model(kind))
    decoder = build_decoder(model.to(device))
    prompts = [it for it in PROMPTS if len(it) + 5 < decoder.context]
    pool = Pool(decoder)
    for index, found in enumerate(answer_together(pool, prompts, 5, random.Random(0))):
        with torch.no_grad():
            expected = twin(torch.tensor([continued(prompts[index], index, 5)])).logits[0, -5:]
        assert relative_error(found, expected) < 3e-3
    assert pool.used_tokens == 0
    pool.forget()
    assert not decoder.has_pages or not any(decoder.state.pages_in_use.values())


@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma3"])
def test_a_batch_changes_no_bit(family):
    decoder = build_decoder(quantized(family))
    together = answer_together(Pool(decoder), PROMPTS, 4, random.Random(1))
    for index, (prompt, found) in enumerate(zip(PROMPTS, together, strict=True)):
        pool, text = Pool(decoder), continued(prompt, index, 4)
        sequence = pool.open(prompt)
        alone = [logits_after(pool, sequence, text[: len(prompt) + step]) for step in range(4)]
        assert torch.equal(found, torch.cat(alone)), index


def test_sequences_share_the_pages_of_a_prefix():
    pool = Pool(decoder := build_decoder(quantized("llama3")))
    for seed in range(1, 9):
        text = ids(520) + [seed] * 9
        sequence = pool.open(text)
        logits_after(pool, sequence, text)
        assert sequence.cached_tokens == (520 if seed > 1 else 0)
    assert decoder.state.pages_in_use == {None: 4 + 8}
    assert pool.used_tokens == (4 + 8) * 128


def test_a_window_layer_keeps_only_its_window():
    pool = Pool(decoder := build_decoder(quantized("ministral")))
    sequence = pool.open(text := ids(30))
    for token in ids(700, 1):
        logits_after(pool, sequence, text)
        text.append(token)
    pool.forget()
    assert decoder.state.pages_in_use == {40: 2, None: 6}


def test_a_conversation_reuses_its_prompt_after_a_long_answer():
    model, twin = with_twin(tiny_model("ministral"))
    pool = Pool(build_decoder(model))
    sequence = pool.open(text := ids(300))
    for token in ids(400, 1):
        logits_after(pool, sequence, text)
        text.append(token)
    pool.close(sequence)
    for shared, cached in [(697, 697), (296, 296), (200, 0), (201, 200)]:
        turn = text[:shared] + [(text[shared] + 1) % 203] * 20
        logits, found = ask(pool, turn)
        assert found == cached
        assert relative_error(logits, twin(torch.tensor([turn])).logits[0, -1]) < 3e-3


def test_room_is_refused_until_a_sequence_ends():
    pool = Pool(decoder := build_decoder(quantized("llama3")), max_tokens=500)
    first, second = pool.open(ids(200)), pool.open(ids(200, 1))
    assert pool.reserve(first, 300)
    logits_after(pool, first, ids(200))
    assert not pool.reserve(second, 200)
    with pytest.raises(RuntimeError, match="cache of 512 tokens is full"):
        logits_after(pool, second, ids(200, 1))
    pool.close(first)
    assert pool.reserve(second, 512)
    assert decoder.state.pages_in_use == {None: 0}


def test_ended_sequences_hold_a_bounded_number_of_pages():
    pool = Pool(decoder := build_decoder(quantized("llama3")))
    for seed in range(30):
        ask(pool, ids(250, seed))
    pool.open([0])
    assert decoder.state.pages_in_use[None] <= 2 + 16
    assert ask(pool, ids(250, 29))[1] == 250


@pytest.mark.parametrize("family", ["llama3", "gemma4"])
def test_an_int8_cache_is_smaller_and_close_in_a_batch(family, device):
    model, twin = with_twin(tiny_model(family))
    decoder = build_decoder(model.to(device), cache_dtype=torch.int8)
    sizes = [
        sum(it.nbytes for it in own.empty_state(128)) for own in (decoder, build_decoder(model))
    ]
    assert sizes[0] < 0.63 * sizes[1]
    prompts = PROMPTS[3:6]
    for index, found in enumerate(answer_together(Pool(decoder), prompts, 5, random.Random(0))):
        expected = twin(torch.tensor([continued(prompts[index], index, 5)])).logits[0, -5:]
        assert 1e-3 < relative_error(found, expected) < 5e-2


@needs_executorch
def test_an_export_keeps_an_int8_cache(tmp_path):
    model = opkiln.LanguageModel(tiny_model(), cache_dtype="int8")
    model.export(path := tmp_path / "model.pte")
    program = opkiln.LanguageModel(path)
    assert program.generate(ids(40), 20).tokens == model.generate(ids(40), 20).tokens
    with pytest.raises(ValueError, match="Metal has no kernel for an int8 cache"):
        model.export(path, device="metal")
    with pytest.raises(ValueError, match="quantization of its export"):
        opkiln.LanguageModel(path, cache_dtype="int8")


def test_an_int8_cache_is_refused_off_the_fused_path():
    with pytest.raises(ValueError, match="needs the fused path, but GPTNeoXForCausalLM is not"):
        opkiln.LanguageModel(tiny_model("gpt_neox"), cache_dtype="int8")
    with pytest.raises(ValueError, match="cache_dtype must be 'float16' or 'int8', got 'fp8'"):
        opkiln.LanguageModel(tiny_model(), cache_dtype="fp8")
