"""Continuous batching on a GPU, where a batch may change how logits are rounded."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expert_support import MIXTURES, clearly_routed_tokens, tiny_mixture
from model_support import FAMILIES, RECURRENT, logits_after, tiny_model, with_twin
from torch.profiler import ProfilerActivity, profile

import opkiln
from opkiln._graph.replay import CudaGraphs
from opkiln._models.build import build_decoder
from opkiln._models.caches import Pool
from opkiln._text.language_model import parts_of
from support import needs_cuda, relative_error

pytestmark = needs_cuda


def prompts_of(*lengths):
    return [random.Random(at).choices(range(3, 200), k=it) for at, it in enumerate(lengths)]


def on_gpu(family="llama3", changes=None, **options):
    """A LanguageModel, and its twin."""
    model, twin = with_twin(tiny_model(family, max_position_embeddings=2048, **changes or {}))
    opened = opkiln.LanguageModel(model.half(), "cuda", **options)
    assert opened.why_not_fused is None
    return opened, twin


def assert_likeliest(twin, answers, count):
    for done in answers:
        assert len(done.tokens) == count
        with torch.no_grad():
            logits = twin(torch.tensor([done.prompt + done.tokens[:-1]])).logits[0, -count:]
        # Rounding may exchange two tokens that are close.
        assert (logits.amax(1) - logits[range(count), done.tokens]).max() < 0.05 * logits.std()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("others", [2, 32, 140])
def test_logits_agree_within_rounding_whatever_else_is_in_the_batch(others, dtype):
    decoder = build_decoder(with_twin(tiny_model())[0].to("cuda", dtype))
    text, *rest = prompts_of(140, *(3 + 37 * at % 200 for at in range(others)))
    alone = Pool(decoder)
    sequence = alone.open(text[:125])
    expected = [logits_after(alone, sequence, text[:length]) for length in range(125, 141)]
    pool, texts = Pool(decoder), [*rest[:1], text[:125], *rest[1:]]
    sequences = [pool.open(it) for it in texts]
    for step, wanted in enumerate(expected):
        found = pool.step([pool.feed(*it) for it in zip(sequences, texts, strict=True)])[1]
        assert relative_error(found, wanted[0]) < max(4 * torch.finfo(dtype).eps, 1e-3)
        texts = [it + text[125 + step :][:1] for it in texts]


def test_running_ahead_draws_the_same_tokens():
    found = []
    for runs_ahead in (False, True):
        torch.manual_seed(0)
        model = on_gpu()[0]
        parts_of(model)[1].pool.runs_ahead = runs_ahead
        settings = {"top_p": 0.9, "seed": 3, "repetition_penalty": 1.3, "ignore_stop": True}
        done = model.generate_batch(prompts_of(5, 120, 60), 150, 0.8, **settings)
        found.append([it.tokens for it in done])
    assert found[0] == found[1]


def test_a_decode_step_is_one_graph_and_no_logits_cross():
    model, prompts = on_gpu()[0], prompts_of(5, 6, 7)
    model.generate_batch(prompts, 4, ignore_stop=True)
    parts_of(model)[1].pool.forget()
    with profile(activities=[ProfilerActivity.CUDA, ProfilerActivity.CPU]) as seen:
        model.generate_batch(prompts, 21, 0.8, ignore_stop=True)
    names = [event.name for event in seen.events()]
    assert sum("cudaGraphLaunch" in it for it in names) == 20
    assert sum("Memcpy DtoH" in it for it in names) == 21


def test_threads_with_streams_of_their_own_share_a_model():
    model, twin = on_gpu()

    def answer(prompt):
        with torch.cuda.stream(torch.cuda.Stream()):
            return model.generate(prompt, 40, ignore_stop=True, on_text=lambda _: None)

    with ThreadPoolExecutor(6) as threads:
        assert_likeliest(twin, threads.map(answer, prompts_of(*range(100, 400, 25))), 40)


@contextlib.contextmanager
def memory_left(nbytes):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + nbytes
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_capture_finds_memory_that_the_allocator_has_cached():
    count = torch.zeros((), device="cuda")
    run = CudaGraphs(count.device).replaying(lambda: [count.add_(1).repeat(15_000_000)[:1].clone()])
    with memory_left(100e6):
        assert run()[0].item() == 1
        assert [run()[0].item() for _ in range(2)] == [2, 3]


def test_answers_wait_when_the_gpu_is_full():
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    model, twin = on_gpu(changes=heads)  # A page takes 4 MB.
    opened, scheduler = parts_of(model)
    with memory_left(opened.decoder.state._headroom + 90e6):
        answers = model.generate_batch(prompts_of(*[120] * 12), 12, ignore_stop=True)
        with pytest.raises(torch.OutOfMemoryError, match="out of memory for more than"):
            model.generate(prompts_of(2040)[0], 1)
        answers.append(model.generate([5], 12, ignore_stop=True))
    assert (scheduler.preemptions > 0, scheduler.pool.used_tokens) == (True, 0)
    assert_likeliest(twin, answers, 12)


@pytest.mark.parametrize("family", FAMILIES | RECURRENT)
def test_each_family_answers_a_batch(family):
    model, twin = on_gpu(family, max_sequences=11)
    prompts = prompts_of(1, 300, 120, *range(2, 12))
    prompts.append(prompts[1][:200] + prompts[2])
    assert_likeliest(twin, model.generate_batch(prompts, 14, ignore_stop=True), 14)


@pytest.mark.parametrize("kind", MIXTURES)
def test_each_mixture_decodes_a_padded_batch(kind):
    model, twin = with_twin(tiny_mixture(kind))
    pool, texts = (
        Pool(build_decoder(model.cuda())),
        [clearly_routed_tokens(twin, 9) for _ in range(3)],
    )
    expected = twin(torch.stack(texts)).logits
    sequences = [pool.open(text[:5].tolist()) for text in texts]
    for length in range(5, 10):
        pairs = zip(sequences, texts, strict=True)
        found = pool.step([pool.feed(it, text[:length].tolist()) for it, text in pairs])
        assert relative_error(found, expected[:, length - 1]) < 3e-3
