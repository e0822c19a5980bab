"""opkiln-run and opkiln/text.h answer as opkiln.LanguageModel does."""

import json
import shutil
import subprocess

import pytest
from chat_support import chat_model

import opkiln
from support import BUILD, RUNNER, needs_executorch, run_runner

pytestmark = needs_executorch
FACTS = ("prompt", "tokens", "text", "stop_reason")


@pytest.fixture(scope="module")
def opened():
    return chat_model()


@pytest.fixture(scope="module")
def model(opened):
    return opened[0]


@pytest.fixture(scope="module")
def program(model, tmp_path_factory):
    model.export(path := tmp_path_factory.mktemp("chat") / "model.pte")
    return path


def flags_of(settings):
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            yield flag if item is True else f"{flag}={item}"


def answers(program, *words, typed=b"", **settings):
    command = [RUNNER, program, "--json", *words, *flags_of(settings)]
    result = subprocess.run(command, input=typed, capture_output=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def same_answer(model, program, prompt, **settings):
    expected = model.generate(prompt, **settings)
    (found,) = answers(program, prompt, **settings)
    assert [found[name] for name in FACTS] == [getattr(expected, name) for name in FACTS]
    return expected


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.9, "top_k": 50, "min_p": 0.02},
        {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.01},
    ],
    ids=["plain", "filters", "penalties"],
)
def test_a_seed_gives_the_same_2000_tokens(model, program, settings):
    settings = settings | {"temperature": 0.9, "seed": 7, "ignore_stop": True}
    done = same_answer(model, program, "Hello", max_new_tokens=2000, **settings)
    assert len(done.tokens) == 2000 and len(set(done.tokens)) > 300


def test_stop_strings(model, program):
    settings = {"max_new_tokens": 60, "temperature": 1, "seed": 1, "ignore_stop": True}
    whole = model.generate("Hello", **settings).text.partition("\0")[0]
    assert len(whole) > 40
    for at in range(0, 36, 5):
        stops = [whole[at + 1 : at + 3], whole[at : at + 4], whole[:2] + "never"]
        done = same_answer(model, program, "Hello", stop=stops, **settings)
        assert done.stop_reason == "stop" and whole[: at + 1].startswith(done.text)
    # What might have begun a stop string is given out at the end.
    settings["max_new_tokens"] = 5
    short = model.generate("Hello", **settings).text
    assert same_answer(model, program, "Hello", stop=[short + "!"], **settings).text == short
    assert "each of 1 to 1024" in run_runner(program, "a", "--stop", "x" * 1025).stderr


def test_the_models_own_settings_travel_with_it(model, tmp_path):
    plain = model.generate("Hello", 40).tokens
    own = {
        "repetition_penalty": 1.5,
        "no_repeat_ngram_size": 2,
        "begin_suppress_tokens": plain[:1],
        "suppress_tokens": plain[1:4],
        "min_new_tokens": 30,
        "eos_token_id": list(range(300, 500)),
    }
    whole = chat_model(**own)[0].generate("Hello")
    assert whole.stop_reason == "stop" and len(whole.tokens) >= 30
    stopping, _ = chat_model(**own, stop_strings=[whole.text[-9:-5]])
    stopping.export(path := tmp_path / "own.pte")
    assert len(same_answer(stopping, path, "Hello").text) <= len(whole.text) - 9
    same_answer(stopping, path, "Hello", max_new_tokens=60, ignore_stop=True, repetition_penalty=1)


def test_a_conversation_computes_only_what_is_new(opened, program):
    model, tokenizer = opened
    typed = "\ufeffHello\r\n\r\nGröße?\r\nAnd then".encode()
    turns = answers(program, "--chat", typed=typed, system="Be brief.", max_new_tokens=6)
    messages, cached = [{"role": "system", "content": "Be brief."}], []
    for question, turn in zip(("Hello", "Größe?", "And then"), turns, strict=True):
        messages.append({"role": "user", "content": question})
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert turn["prompt"] == tokenizer.encode(text, add_special_tokens=False)
        assert turn["tokens"] == model.generate(messages, 6).tokens
        shared = [a == b for a, b in zip(cached, turn["prompt"], strict=False)]
        assert turn["cached_tokens"] == [*shared, False].index(False) >= len(cached) - 5
        messages.append({"role": "assistant", "content": turn["text"]})
        cached = turn["prompt"] + turn["tokens"][:-1]


def test_control_tokens_are_read_only_with_special(opened, program):
    model, tokenizer = opened
    for flag, count in (("raw", 0), ("special", 1)):
        (done,) = answers(program, "a</s>b", max_new_tokens=1, **{flag: True})
        assert done["prompt"] == model.encode("a</s>b", **{flag: True})
        assert done["prompt"].count(tokenizer.eos_token_id) == count


def test_a_prompt_file_is_utf8_with_or_without_a_mark(model, program):
    (done,) = answers(program, typed="Größe".encode("utf-8-sig"), max_new_tokens=1)
    assert done["prompt"] == model.encode("Größe")
    result = subprocess.run([RUNNER, program], input="Hi".encode("utf-16"), capture_output=True)
    assert result.returncode == 1 and b"not valid UTF-8" in result.stderr


def test_a_model_outlives_a_change_of_its_file(model, program, tmp_path):
    path = shutil.copy(program, tmp_path / "model.pte")
    expected = model.generate("Hello", 8).tokens
    assert opkiln.LanguageModel(path, mmap=True).generate("Hello", 8).tokens == expected
    loaded = opkiln.LanguageModel(path)
    command = [RUNNER, path, "--chat", "--json", "-n", "8", "Hello"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        assert json.loads(chat.stdout.readline())["tokens"] == expected
        path.write_bytes(b"")
        second = json.loads(chat.communicate(b"More\n")[0])
    assert second["tokens"] == loaded.generate(second["prompt"], 8).tokens
    assert second["tokens"] == model.generate(second["prompt"], 8).tokens


@pytest.mark.parametrize("flags", [[], ["--no-mmap"]], ids=["mapped", "read"])
def test_overwriting_the_file_during_an_answer_never_changes_the_text(program, tmp_path, flags):
    path = shutil.copy(program, tmp_path / "model.pte")
    command = [RUNNER, path, "Hello", "-n", "2000", "--ignore-stop", *flags]
    whole = subprocess.run(command, capture_output=True).stdout
    # The pipe is too small for the answer, so the run can't end before the write.
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as run:
        text = run.stdout.read(1)
        path.write_bytes(bytes(path.stat().st_size))
        text += run.stdout.readall()
    assert len(whole) > 4200 and whole.startswith(text)
    assert (run.returncode, text == whole) == ((0, True) if flags else (1, False))


def test_the_headers_stream_stop_reset_and_return_errors_in_silence(program):
    result = run_runner(program, runner=[BUILD / "tests" / "cpp" / "text_app"])
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
