"""A program whose state can't go back far, in Python and in C++."""

import random
import subprocess

import pytest
import torch
from model_support import decoder_of, tiny_model, with_twin

import opkiln
from opkiln._models.decoder import Batch, Cache
from opkiln._text import methods
from support import BUILD, needs_executorch, run_runner

pytestmark = needs_executorch


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2", "ministral"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    model, twin = with_twin(tiny_model(request.param))
    path = tmp_path_factory.mktemp("going_back") / "model.pte"
    opkiln.LanguageModel(model, context=2000).export(path)
    return path, twin


@pytest.fixture(params=["python", "c++"])
def ask(request, exported):
    """Gives the answer and the count of cached tokens, once it has checked the answer."""
    path, twin = exported
    model = opkiln.LanguageModel(path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    app = subprocess.Popen([BUILD / "tests" / "cpp" / "text_app", path, "-"], **pipes)

    def answer(prompt, count=6):
        if request.param == "python":
            done = model.generate(prompt, max_new_tokens=count, ignore_stop=True)
            cached, tokens = done.cached_tokens, done.tokens
        else:
            print(count, *prompt, file=app.stdin, flush=True)
            cached, *tokens = map(int, app.stdout.readline().split())
        with torch.no_grad():
            logits = twin(torch.tensor([prompt + tokens[:-1]])).logits[0, -count:]
        assert (logits.amax(1) - logits[range(count), tokens]).max() < 0.02
        return tokens, cached

    with app:
        yield answer


def ids(count, seed):
    return random.Random(seed).choices(range(203), k=count)


def test_a_conversation_reuses_its_prefix(ask, exported):
    # A ring goes back 512 tokens, so only a longer answer puts its prompt out of reach.
    long = 700 if exported[1].config.model_type == "ministral" else 20
    system, opening = ids(150, 0), [7, 8, 9, 10]
    first = system + ids(60, 1) + opening
    answer, cached = ask(first, long)
    assert cached == 0
    again, cached = ask(first, long)
    assert again == answer
    assert cached >= len(first) - 16

    rewritten = first[:-3] + answer + ids(40, 2) + opening
    answer, cached = ask(rewritten)
    assert cached >= len(first) - 16
    kept = rewritten + answer + ids(3, 3)
    assert ask(kept, long)[1] == len(rewritten) + len(answer) - 1

    ask(system + ids(60, 4), long)
    assert ask(system + ids(60, 5))[1] >= 128
    assert ask([5, *system])[1] == 0


def test_any_edit_of_the_text_gives_the_right_answer(ask):
    chance, text = random.Random(0), []
    for seed in range(12):
        kept = len(text) - chance.choice([0, 1, 5, 17, 40, 150, 600])
        text = text[: min(max(kept, 0), 900)] + ids(chance.choice([1, 2, 20, 70, 640]), seed)
        text += ask(text, chance.choice([1, 2, 9]))[0]


def test_a_step_out_of_reach_is_refused(exported):
    decoder, caches = decoder_of(exported[0]), [Cache()]
    decoder.step(Batch.of(ids(700, 0), 0), caches)
    with pytest.raises(ValueError, match="can't go on from position 100"):
        decoder.step(Batch.of([1], 100), caches)


def test_a_snapshot_larger_than_the_state_is_damage(tmp_path, monkeypatch):
    from opkiln._executorch import graph_writer

    write = graph_writer.write_graph
    wrong = {methods.FLEETING_BYTES: 2**30}
    monkeypatch.setattr(graph_writer, "write_graph", lambda *it: write(*it[:2], it[2] | wrong))
    opkiln.LanguageModel(tiny_model("lfm2"), context=64).export(path := tmp_path / "a.pte")
    with pytest.raises(ValueError, match=r"a\.pte is damaged"):
        opkiln.LanguageModel(path)
    assert "opkiln_fleeting_bytes is damaged" in run_runner(path, "--tokens", "1").stderr
