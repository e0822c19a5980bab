"""One model generates alike in PyTorch, in ExecuTorch's Python runtime and in opkiln-run."""

import contextlib
import io
import json
import shutil
import subprocess

import pytest
import torch
import transformers
from text_support import trained_tokenizer

import opkiln
from opkiln._cli import main
from opkiln._executorch.needs import find_needs
from support import RUNNER, needs_cuda, needs_executorch, run_runner

CONTEXT = 600
CHAT = "{% for m in messages %}<s>user\n{{ m.content | trim }}</s>\n{% endfor %}<s>answer\n"
PROMPT = ' Größe "日本語"\n'


def chat_tokenizer(kind):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained_tokenizer(kind), chat_template=CHAT, eos_token="</s>"
    )


def run_command(*arguments):
    """As a finished process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in arguments])
        except SystemExit as refusal:
            status = refusal.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def facts_of(result):
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    return {name: facts[name] for name in ("prompt", "tokens", "text", "stop_reason")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=720,  # More than the tokenizer has, as is common.
        hidden_size=256,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=CONTEXT,
        initializer_range=0.2,
        eos_token_id=list(range(300, 340)),
    )
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    chat_tokenizer("llama3").save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def program(folder):
    pytest.importorskip("executorch")
    result = run_command("export", folder, "-o", folder / "model.pte")
    assert result.returncode == 0, result.stderr
    return folder / "model.pte"


@pytest.fixture(params=["pytorch", "executorch", "runner"])
def generate(request, folder):
    if request.param == "pytorch":
        return lambda *options: run_command("generate", folder, *options)
    program = request.getfixturevalue("program")
    if request.param == "runner":
        return lambda *options: run_runner(program, *options)
    return lambda *options: run_command("generate", program, *options)


@pytest.mark.parametrize(
    "options",
    [
        [PROMPT],
        ["--prompt", PROMPT, "--raw", "--temperature", 2, "--seed", 1],
        ["--tokens", ",".join(map(str, range(520))), "--top-p", 0.8, "--seed", 2**32 - 1],
    ],
    ids=["greedy", "temperature", "top-p after a prompt of two calls"],
)
def test_the_three_runtimes_give_the_same_text(options, folder, program):
    options = [*options, "-n", 60, "--ignore-stop", "--json"]
    expected = facts_of(run_command("generate", folder, *options))
    assert len(set(expected["tokens"])) > 20
    assert facts_of(run_command("generate", program, *options)) == expected
    assert facts_of(run_runner(program, *options)) == expected
    assert facts_of(run_runner(program, *options, "--threads", 1)) == expected


@needs_cuda
def test_a_cuda_graph_picks_the_likeliest_tokens(folder):
    options = ["--device", "cuda", "-n", 70, "--ignore-stop", "--json"]
    facts = facts_of(run_command("generate", folder, PROMPT, *options))
    model = opkiln.load_model(folder)
    opkiln.quantize_(model, activations="float")
    logits = model(torch.tensor([facts["prompt"] + facts["tokens"][:-1]])).logits[0, -70:]
    # bfloat16 may exchange two tokens that are close.
    shortfall = logits.amax(1) - logits[range(70), facts["tokens"]]
    assert shortfall.max() < 0.5 * logits.std()


def test_the_prompt_may_stand_before_or_after_the_flags(generate):
    expected = facts_of(generate("-n", 3, "--json", "--prompt", PROMPT))
    assert facts_of(generate(PROMPT, "-n", 3, "--json")) == expected
    assert facts_of(generate("-n", 3, PROMPT, "--json")) == expected
    assert facts_of(generate("-n", 3, "--json", "--", PROMPT)) == expected


def test_a_stop_token_ends_the_streamed_text(generate):
    whole = facts_of(generate(PROMPT, "--ignore-stop", "--json"))["tokens"]
    stopped = facts_of(generate(PROMPT, "--json"))
    count = len(stopped["tokens"])
    assert stopped["stop_reason"] == "stop"
    assert stopped["tokens"] == whole[:count]
    assert whole[count] in (2, *range(300, 340))
    streamed = generate(PROMPT)
    assert streamed.stdout.splitlines() == (stopped["text"] + "\n").splitlines()
    assert "tokens/s" in streamed.stderr


def test_the_context_limit_ends_the_text_or_refuses_the_prompt(generate):
    filled = facts_of(
        generate("--tokens", ",".join("5" * (CONTEXT - 3)), "--ignore-stop", "--json")
    )
    assert (len(filled["tokens"]), filled["stop_reason"]) == (3, "context")
    refused = generate("--tokens", ",".join("5" * CONTEXT))
    assert refused.returncode == 1
    assert f"has {CONTEXT} tokens, but the context limit is {CONTEXT}" in refused.stderr


@needs_executorch
def test_a_short_text_takes_little_of_a_large_cache(folder, tmp_path):
    context = 2**17  # 134 MB.
    model = transformers.LlamaForCausalLM.from_pretrained(folder, max_position_embeddings=context)
    peaks = []
    for size in (CONTEXT, context):
        path = tmp_path / f"{size}.pte"
        opkiln.LanguageModel(model, context=size).export(path)
        result = run_runner(path, "--tokens", "1,2,3", "-n", 4, "--json")
        peaks.append(json.loads(result.stdout)["peak_rss_bytes"])
    assert peaks[1] < peaks[0] + 40e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", "1,720"], "token 720 is outside the vocabulary of 720"),
        (["--tokens", "1,,2"], "such as 1,2,3"),
        (["a", "--temperature", "nan"], "must be 0 or more"),
        (["a", "--top-p", "0"], "must be above 0 and at most 1"),
        (["a", "-n", "0"], "must be from 1 to"),
        (["a", "--prompt", "b"], "give only one of"),
        (["", "--raw"], "the prompt is empty"),
        (["\udcff"], "not valid UTF-8"),
    ],
)
def test_a_bad_request_is_explained(generate, options, message):
    result = generate(*options)
    assert result.returncode in (1, 2)
    assert message in result.stderr


def test_the_runner_reads_standard_input_and_profiles(program):
    command = [RUNNER, program, "-n", "4", "--ignore-stop", "--json", "--profile"]
    result = subprocess.run(command, input=PROMPT, capture_output=True, text=True)
    assert facts_of(result)["prompt"] == facts_of(run_runner(program, PROMPT, "--json"))["prompt"]
    calls = {op["op"]: op["calls"] for op in json.loads(result.stdout)["decode_ops"]}
    assert calls["opkiln::linear.out 256 -> 720"] == calls["opkiln::_attention.out 768 -> 256"] == 3


def test_a_program_neither_stores_nor_copies_its_cache(program):
    assert program.stat().st_size < 2 * 2 * 256 * CONTEXT + 100_000
    assert all(need.name.startswith("opkiln::") for need in find_needs(program))


def test_a_damaged_tokenizer_is_refused(program, tmp_path):
    damaged = shutil.copy(program, tmp_path / "damaged.pte")
    damaged.write_bytes(program.read_bytes().replace(b" unmerged", b" unmarked"))
    assert "opkiln_tokenizer is damaged: its checksum is wrong" in run_runner(damaged, "a").stderr


@needs_executorch
def test_the_benchmark_times_both_runtimes_and_profiles(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes = ["--prompt-tokens", 20, "--new-tokens", 5, "--rounds", 1]
    result = run_command("bench", "model", folder, *sizes, "--peers", "pytorch", "--json")
    assert result.returncode == 0, result.stderr
    runner, pytorch, fused = json.loads(result.stdout)
    assert (runner["engine"], pytorch["engine"]) == ("opkiln-run", "opkiln in PyTorch")
    assert fused["engine"] == "model.generate after fuse_"
    assert runner["prefill_tps"] * runner["first_token_seconds"] == pytest.approx(20)
    weights = (720 + 4 * 256 + 3 * 32) * 256 * 4.5 / 8 + 3 * 256 * 4
    cache = 2 * 256 * 2 * (20 + 5 / 2)
    assert runner["bytes_per_second"] / runner["decode_tps"] == pytest.approx(weights + cache)
    calls = {op["op"]: op["calls"] for op in runner["profile"]["decode"]}
    assert calls["opkiln::_attention.out 768 -> 256"] == 4
    assert not any((tmp_path / "opkiln" / "bench").iterdir())


def test_the_benchmark_times_batches(folder):
    sizes = ["--prompt-tokens", 20, "--new-tokens", 5, "--rounds", 1]
    result = run_command("bench", "model", folder, *sizes, "--batch", 1, 3, "--peers", "--json")
    rows = json.loads(result.stdout)
    assert [(row["engine"], row["batch"]) for row in rows] == [("opkiln", 1), ("opkiln", 3)]
    assert all(row["prefill_tps"] > 0 < row["decode_tps"] for row in rows)
