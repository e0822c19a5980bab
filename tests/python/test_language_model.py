"""opkiln.LanguageModel, by its public names."""

import copy
import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from model_support import tiny_model
from test_generate import run_command
from text_support import trained_tokenizer

import opkiln
from support import needs_executorch

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SAMPLED = {"max_new_tokens": 30, "temperature": 1.0, "seed": 7, "ignore_stop": True}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained_tokenizer("llama3"), chat_template=CHAT, eos_token="</s>"
    )


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model(vocab_size=len(tokenizer), eos_token_id=2).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def program(folder, tmp_path_factory):
    pytest.importorskip("executorch")
    path = tmp_path_factory.mktemp("program") / "model.pte"
    opkiln.LanguageModel(folder).export(path)
    return path


@pytest.fixture(params=["folder", "program"])
def model(request):
    return opkiln.LanguageModel(request.getfixturevalue(request.param))


def test_every_source_gives_the_same_answer(folder, program, tmp_path):
    expected = opkiln.LanguageModel(folder).generate("Hello", **SAMPLED)
    assert len(set(expected.tokens)) > 10
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    before = copy.deepcopy(loaded.state_dict())
    assert run_command("quantize", folder, "-o", tmp_path / "saved").returncode == 0
    for source in (str(folder), program, loaded, tmp_path / "saved"):
        found = opkiln.LanguageModel(source).generate("Hello", **SAMPLED)
        assert (found.tokens, found.text) == (expected.tokens, expected.text), source
    torch.testing.assert_close(loaded.state_dict(), before, rtol=0, atol=0)


def test_a_second_turn_computes_only_its_new_tokens(model, tokenizer):
    messages = [{"role": "system", "content": "Be short."}, {"role": "user", "content": "Hello"}]
    first = model.generate(messages, **SAMPLED)
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert first.prompt == tokenizer.encode(rendered, add_special_tokens=False)
    assert first.cached_tokens == 0

    text = [*first.prompt, *first.tokens, 5, 6, 7]
    second = model.generate(text, 1)
    assert second.cached_tokens == len(text) - 4  # The last token of an answer is never fed.
    messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]
    assert model.generate(messages, 1).cached_tokens >= len(first.prompt)


def test_a_repeated_request_draws_the_same_tokens(model):
    first = model.generate("Hello, world!", **SAMPLED)
    again = model.generate("Hello, world!", **SAMPLED)
    assert (again.tokens, again.cached_tokens) == (first.tokens, len(first.prompt))


def test_a_stop_string_ends_the_text_and_is_left_out(model):
    whole = model.generate("Hello", **SAMPLED).text
    stop = whole[len(whole) // 2 :][:5]
    done = model.generate("Hello", stop=["never", stop], **SAMPLED)
    assert (done.text, done.stop_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(model.stream("Hello", stop=stop, **SAMPLED)) == done.text


def test_streams_batches_and_threads_take_turns(folder):
    model = opkiln.LanguageModel(folder)
    prompts = [list(range(first, first + 9)) for first in (10, 30, 50)]
    expected = [opkiln.LanguageModel(folder).generate(it, 8).text for it in prompts]
    assert [done.text for done in model.generate_batch(prompts, 8)] == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda it: model.generate(it, 8).text, prompts)) == expected
    paused = model.stream(prompts[0], 8)
    begun = next(paused)
    model.generate(prompts[1], 8)
    assert begun + "".join(paused) == expected[0]


@pytest.mark.parametrize("family", ["llama3", "gpt_neox"])
def test_answers_that_overlap_compute_each_token_once(family, monkeypatch):
    model, computed = opkiln.LanguageModel(tiny_model(family)), []
    prompts = [[7] * 20 + list(range(first, first + 9)) for first in (10, 30, 50)]
    expected = ["".join(model.stream(it, **SAMPLED)) for it in prompts]
    step = model._model.decoder.step

    def counted(batch, caches):
        computed.extend(batch.tokens)
        time.sleep(1e-4)  # Another thread may go on.
        return step(batch, caches)

    monkeypatch.setattr(model._model.decoder, "step", counted)
    pieces = zip(*(model.stream(it, **SAMPLED) for it in prompts), strict=True)
    assert ["".join(it) for it in zip(*pieces, strict=True)] == expected
    assert len(computed) <= 3 * (9 + 29)
    computed.clear()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda it: model.generate(it, **SAMPLED), prompts))
    assert len(computed) <= 3 * (9 + 29)


def test_numpy_s_numbers_are_taken(model):
    settings = {"temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25}
    expected = model.generate([5, 6], seed=1, **settings)
    as_numpy = {name: np.float32(value) for name, value in settings.items()}
    found = model.generate(list(np.array([5, 6])), seed=np.int64(1), **as_numpy)
    assert found.tokens == expected.tokens
    assert found.load_seconds > 0


@pytest.mark.parametrize("family", ["llama3", "gpt_neox"])
def test_autocast_changes_no_logit(family):
    source = tiny_model(family)
    outside = opkiln.LanguageModel(source)
    expected = outside.logits([5, 6, 7])
    with torch.autocast("cpu"):
        inside = opkiln.LanguageModel(source)
        assert torch.equal(outside.logits([5, 6, 7]), expected)
    assert torch.equal(inside.logits([5, 6, 7]), expected)


def test_a_model_in_training_is_fused_and_stays_in_training():
    source = tiny_model(attention_dropout=0.5).train()
    assert opkiln.LanguageModel(source).why_not_fused is None
    assert all(module.training for module in source.modules())


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}])
@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=needs_executorch)])
def test_a_checkpoint_s_penalties_are_those_of_transformers(settings, exports, tmp_path):
    source = tiny_model()
    opkiln.quantize_(source, activations="float")
    opkiln.fuse_(source)  # Their processors then see our very logits.
    prompt = torch.tensor([[5, 6, 7, 5]])
    greedy = {"max_new_tokens": 60, "do_sample": False, "eos_token_id": None}
    plain = source.generate(prompt, **greedy)[0, 4:].tolist()
    source.generation_config.update(**settings)
    expected = source.generate(prompt, **greedy)[0, 4:].tolist()
    assert expected != plain
    model = opkiln.LanguageModel(source)
    if exports:
        model.export(tmp_path / "model.pte")
        model = opkiln.LanguageModel(tmp_path / "model.pte")
    assert model.generate(prompt[0], 60, ignore_stop=True).tokens == expected


def test_control_tokens_in_a_raw_prompt_stay_text_unless_asked_for(model):
    assert 1 not in model.encode("a<s>", raw=True)
    assert model.encode("a<s>", special=True)[-1] == 1


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (None, {}, "prompt must be a string"),
        ([], {}, "the prompt is empty"),
        ([1.5], {}, "prompt must hold token ids"),
        ([torch.tensor(1.5)], {}, "prompt must hold token ids"),
        ([torch.tensor([1, 2])], {}, "prompt must hold token ids"),
        ("a", {"temperature": 10**400}, "temperature"),
        ([-1], {}, "token -1 is outside"),
        ([{"role": "user"}], {}, "content"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"seed": -1}, "seed"),
    ],
)
def test_a_bad_argument_is_named(folder, prompt, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opkiln.LanguageModel(folder).stream(prompt, **settings)


def test_chat_holds_a_conversation(folder, monkeypatch):
    model, messages, answers = opkiln.LanguageModel(folder), [], []
    messages.append({"role": "system", "content": "Be short."})
    for line in ("Hello", "More"):
        messages.append({"role": "user", "content": line})
        answers.append(model.generate(messages, 6).text)
        messages.append({"role": "assistant", "content": answers[-1]})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n \t\r\nMore\n")))
    result = run_command("chat", folder, "--system", "Be short.", "-n", 6)
    assert result.stdout == "".join(f"{answer}\n" for answer in answers), result.stderr


THEIR_RUNNER = """
import sys, opkiln
opkiln.load_program(sys.argv[2])
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
settings = GenerationConfig(echo=False, max_new_tokens=8, temperature=0)
for path in sys.argv[2:]:
    runner = TextLLMRunner(path, sys.argv[1])
    for prompt in ("Some other text", "Hello, world!"):
        pieces = []
        runner.reset()
        runner.generate(prompt, settings, pieces.append)
    open(path + ".answer", "w").write("".join(pieces))
"""


def test_executorch_s_own_text_runner_generates(tokenizer, tmp_path):
    pytest.importorskip("executorch")
    # That runner gives Python each token's bytes as text, so they must be whole characters.
    is_plain = [tokenizer.decode([it]).isascii() for it in range(len(tokenizer))]
    answers = {}
    for family in ("llama3", "qwen3_5"):
        source = tiny_model(family, vocab_size=len(tokenizer), eos_token_id=2)
        source.config.tie_word_embeddings = False
        source.lm_head.weight = torch.nn.Parameter(
            torch.randn_like(source.lm_head.weight) * torch.tensor(is_plain)[:, None]
        )
        model = opkiln.LanguageModel(source, tokenizer=tokenizer)
        model.export(path := tmp_path / f"{family}.pte")
        answers[path] = model.generate(model.encode("Hello, world!", raw=True), 8)
    tokenizer.save_pretrained(tmp_path)
    files = [tmp_path / "tokenizer.json", *answers]
    subprocess.run([sys.executable, "-c", THEIR_RUNNER, *files], check=True)
    for path, expected in answers.items():
        assert len(set(expected.tokens)) > 1
        assert path.with_suffix(".pte.answer").read_text() == expected.text
