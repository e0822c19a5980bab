"""Continuous batching, through LanguageModel."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from model_support import tiny_model

import opkiln
from opkiln._text import scheduler as scheduling
from opkiln._text.answer import Answer
from opkiln._text.generation import Generation, Request
from opkiln._text.language_model import parts_of

SAMPLED = {"temperature": 1.0, "seed": 7, "ignore_stop": True}


def prompt(length, seed):
    return torch.randint(3, 200, [length], generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.fixture(params=[False, True], ids=["in_step", "ahead"])
def ahead(request):
    """Whether the scheduler runs a step ahead, as it does on a GPU."""
    return request.param


def model_of(family="llama3", ahead=False, **options):
    torch.manual_seed(0)
    model = opkiln.LanguageModel(tiny_model(family, max_position_embeddings=2048), **options)
    parts_of(model)[1].pool.runs_ahead = ahead
    return model


def recording(model, before_step=lambda steps: None):
    """The list to which each step adds the lengths of its feeds."""
    pool, steps = parts_of(model)[1].pool, []
    step = pool.step

    def recorded(feeds, *rest):
        steps.append([len(feed.tokens) for feed in feeds])
        before_step(steps)
        return step(feeds, *rest)

    pool.step = recorded
    return steps


def is_empty(model):
    scheduler = parts_of(model)[1]
    return (*scheduler.counts(), scheduler.pool.used_tokens) == (0, 0, 0)


def answer(model, ids, *args, **settings):
    return Answer(Request(parts_of(model)[0], *args, **settings), Generation(ids))


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3_5", "gpt_neox"])
def test_each_answer_of_a_batch_is_what_it_would_be_alone(family):
    prompts = [prompt(length, length) for length in (2, 150, 9, 65, 40)]
    alone, model = model_of(family), model_of(family, max_sequences=3)
    expected = [alone.generate(it, 12, **SAMPLED).tokens for it in prompts]
    steps = recording(model)
    assert [done.tokens for done in model.generate_batch(prompts, 12, **SAMPLED)] == expected
    assert max(map(len, steps)) == 3
    assert is_empty(model)


def test_answers_join_and_leave_with_settings_of_their_own(ahead):
    alone, model = model_of(), model_of(ahead=ahead, max_sequences=2)
    settings = [(30, 0), (3, 1, 0.8), (4, 2, 1, 9, 0, 1.3), (5, 0.5)]
    answers = [
        answer(model, prompt(9, at), *it, seed=at, ignore_stop=True)
        for at, it in enumerate(settings)
    ]
    steps = recording(model)
    parts_of(model)[1].run(answers)
    assert len(steps) == 30
    for at, it in enumerate(settings):
        expected = alone.generate(prompt(9, at), *it, seed=at, ignore_stop=True)
        assert answers[at].result.tokens == expected.tokens


def test_a_long_prompt_stalls_neither_an_answer_nor_a_short_prompt():
    model = model_of()
    scheduler, steps = parts_of(model)[1], recording(model)
    going = answer(model, prompt(5, 0), 100, **SAMPLED)
    long, short = (answer(model, prompt(length, length), 1) for length in (1500, 20))
    with scheduler.serving([going]):
        scheduler.advance()
        with scheduler.serving([long]):
            scheduler.advance()
            scheduler.run([short])
            assert len(steps) == 3
            scheduler.wait(lambda: long.is_done)
    assert len(going.result.tokens) == len(steps)
    assert max(map(sum, steps)) <= 1 + 128 + 20


def test_a_common_start_is_computed_once():
    model, start = model_of(), prompt(300, 0)
    steps = recording(model)
    done = model.generate_batch([start + prompt(9, at) for at in range(1, 6)], 1)
    assert [it.cached_tokens for it in done] == [0, 300, 300, 300, 300]
    assert sum(map(sum, steps)) == 300 + 5 * 9


@pytest.mark.parametrize("family", ["llama3", "gemma3", "lfm2"])
def test_answers_wait_for_pages_and_none_is_cut_short(family, ahead):
    prompts = [prompt(110 + at, at) for at in range(6)]
    expected = model_of(family).generate_batch(prompts, 40, **SAMPLED)
    model = model_of(family, ahead, cache_tokens=512)
    scheduler, used = parts_of(model)[1], []
    recording(model, lambda _: used.append(scheduler.pool.used_tokens))
    found = model.generate_batch(prompts, 40, **SAMPLED)
    assert [it.tokens for it in found] == [it.tokens for it in expected]
    assert (max(used), scheduler.preemptions > 0, is_empty(model)) == (512, True, True)
    assert model.generate(prompt(500, 0), 40, **SAMPLED).stop_reason == "context"
    with pytest.raises(ValueError, match="cache_tokens"):
        model_of(cache_tokens=512, context=600)


@pytest.mark.parametrize("family", ["llama3", "lfm2"])
def test_running_ahead_changes_no_answer_that_stops_or_is_guided(family):
    class Cycle:
        """Bans the last token's parity."""

        last = 0

        def apply(self, logits):
            logits[self.last % 2 :: 2] = -torch.inf

        def accept(self, token):
            self.last = token
            return token % 13 == 0

    def answers_of(model):
        request = Request(parts_of(model)[0], 30, 1, seed=1, frequency_penalty=0.5)
        request.stop_tokens = frozenset(range(0, 203, 17))
        guides = [[Cycle()] * (at % 2) for at in range(8)]
        first = [Answer(request, Generation(prompt(9, at)), guides[at], 2) for at in range(8)]
        parts_of(model)[1].run(first)
        turns = [[*it.text, 0, 5] for it in first]
        again = [it.tokens for it in model.generate_batch(turns, 3, **SAMPLED)]
        assert {it.result.stop_reason for it in first} >= {"stop"}
        return [(it.result.tokens, it.scores) for it in first], again

    assert answers_of(model_of(family, ahead=True)) == answers_of(model_of(family))


@pytest.mark.parametrize("family", ["llama3", "lfm2"])
def test_answers_wait_when_the_device_is_out_of_memory(family, ahead):
    prompts = [prompt(120 + at, at) for at in range(5)]
    expected = model_of(family).generate_batch(prompts, 12, **SAMPLED)
    model = model_of(family, ahead)
    state = (decoder := parts_of(model)[0].decoder).state
    limit = sum(it.nbytes for it in decoder.empty_state(128)) * 5
    state._has_room = lambda more: sum(it.nbytes for it in state.tensors) + more <= limit * 1.5
    found = model.generate_batch(prompts, 12, **SAMPLED)
    assert [it.tokens for it in found] == [it.tokens for it in expected]
    assert (parts_of(model)[1].preemptions > 0, is_empty(model)) == (True, True)
    with pytest.raises(torch.OutOfMemoryError, match="cpu is out of memory for more than"):
        model.generate(prompt(1500, 0), 1)
    assert model.generate(prompts[0], 12, **SAMPLED).tokens == expected[0].tokens


def test_threads_share_steps():
    alone, model = model_of(), model_of()
    expected = [alone.generate(prompt(9, at), 20, **SAMPLED).tokens for at in range(6)]

    def wait_for_all(steps):
        while len(steps) == 1 and sum(parts_of(model)[1].counts()) < 6:
            time.sleep(0.001)

    steps = recording(model, wait_for_all)
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda at: model.generate(prompt(9, at), 20, **SAMPLED).tokens, range(6))
        assert list(found) == expected
    assert len(steps) <= 21


def test_an_abandoned_stream_frees_its_pages():
    model = model_of()
    for _ in model.stream(prompt(9, 0), 500, **SAMPLED):
        assert not is_empty(model)
        break
    assert is_empty(model)
    circle = [model.stream(prompt(9, 0), 500, **SAMPLED)]
    circle += [next(circle[0]), circle]
    del circle
    recording(model, lambda steps: len(steps) == 2 and gc.collect())  # Within another's step.
    model.generate(prompt(9, 1), 3, **SAMPLED)
    assert is_empty(model)


@pytest.mark.parametrize("options", [{"max_sequences": 1}, {"cache_tokens": 128}], ids=str)
def test_a_stream_that_is_not_read_makes_way(options, ahead):
    model = model_of(ahead=ahead, **options)
    expected = "".join(model.stream(prompt(9, 0), 100, **SAMPLED))
    stream, steps = model.stream(prompt(9, 0), 100, **SAMPLED), recording(model)
    first = next(stream)
    assert len(model.generate(prompt(9, 1), 5, **SAMPLED).tokens) == 5
    assert len(steps) < 50
    assert first + "".join(stream) == expected


def test_on_text_may_call_the_model():
    model, inner = model_of(), []
    model.generate([5], 3, on_text=lambda _: inner.append(model.generate([6], 2).tokens), **SAMPLED)
    assert inner == [model.generate([6], 2).tokens] * 3


@pytest.mark.parametrize("after_sampling", [False, True])
def test_ctrl_c_stops_its_own_call_and_no_other(after_sampling, ahead, monkeypatch):
    model, calls = model_of(ahead=ahead), []
    expected = "".join(model.stream(prompt(9, 0), 30, **SAMPLED))
    stream = model.stream(prompt(9, 0), 30, **SAMPLED)
    first = next(stream)
    owner, name = (
        (scheduling, "pick_tokens") if after_sampling else (parts_of(model)[1].pool, "step")
    )
    work = getattr(owner, name)

    def interrupted(*arguments):
        calls.append(work(*arguments))
        if len(calls) == 5:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate(prompt(9, 1), 30, **SAMPLED)
    rest = []
    thread = threading.Thread(target=lambda: rest.extend(stream))
    thread.start()
    thread.join()
    assert (first + "".join(rest), is_empty(model)) == (expected, True)


def test_bad_logits_fail_only_their_own_answer(ahead):
    class Spoiler:
        def apply(self, logits):
            logits[0] = torch.nan

    model = model_of(ahead=ahead)
    request = Request(parts_of(model)[0], 4, **SAMPLED)
    good, bad = Answer(request, Generation([5])), Answer(request, Generation([6]), [Spoiler()])
    with pytest.raises(RuntimeError, match="NaN"):
        parts_of(model)[1].run([good, bad])
    assert (len(good.result.tokens), is_empty(model)) == (4, True)
