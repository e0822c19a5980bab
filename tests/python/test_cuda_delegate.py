"""Programs for CUDA, on a GPU. test_delegate.py has their errors, and what runs without one."""

import functools
import json
import random
import subprocess

import pytest
import torch
from model_support import tiny_model

import opkiln
from opkiln._executorch.devices import left_on_cpu
from opkiln._executorch.needs import find_needs
from opkiln._graph.graph import Value
from opkiln._graph.recorder import record
from opkiln._ops import native
from opkiln._text.answer import Answer
from opkiln._text.generation import Generation, Request
from support import (
    ROOT,
    needs_cuda,
    needs_executorch,
    relative_error,
    run_runner,
    runner_outputs,
)

pytestmark = [needs_cuda, needs_executorch, pytest.mark.filterwarnings("error:.*runs on the CPU")]

# An op with no CUDA kernel, and one that no CUDA graph can hold.
OTHER_OPS = """
#include "opkiln/cuda.cuh"
#include "opkiln/op.h"
using namespace opkiln;
struct Args { TensorView x, total, y; };

OPKILN_OP(accumulate, Args) {
  op.doc("Adds x to total.");
  op.input(&Args::x, "x", "[N]", DType::kFloat32, "The terms.");
  op.mutated(&Args::total, "total", "[N]", DType::kFloat32, "The sums.");
  op.output(&Args::y, "y", "[N]", DType::kFloat32, "A copy of those.");
  op.kernel(Device::kCpu, [](const Args& args, Context&) {
    for (int64_t at = 0; at < args.x.numel(); ++at) {
      args.y.as<float>()[at] = args.total.as<float>()[at] += args.x.as<float>()[at];
    }
    return Status::success();
  });
}

OPKILN_OP(copy_and_wait, Args) {
  op.doc("Copies x.");
  op.input(&Args::x, "x", "[N]", DType::kFloat32, "The values.");
  op.output(&Args::y, "y", "[N]", DType::kFloat32, "Their copy.");
  op.kernel(Device::kCpu, [](const Args&, Context&) { return Status::error("it is for CUDA"); });
  op.kernel(Device::kCuda, [](const Args& args, Context& context) {
    const cudaStream_t stream = cuda::stream(context);
    cudaMemcpyAsync(args.y.data, args.x.data, 4 * args.x.numel(), cudaMemcpyDefault, stream);
    return cuda::check(cudaStreamSynchronize(stream), "wait");
  });
}
"""


def ids(count, seed):
    return random.Random(seed).choices(range(203), k=count)


def exported(family, folder, context, **options):
    """The model is on the CPU when it is exported."""
    model = tiny_model(family, max_position_embeddings=context)
    opkiln.quantize_(model, activations="float")
    on_cpu = opkiln.LanguageModel(model, context=context, **options)
    on_cpu.export(path := folder / "model.pte", "cuda")
    assert left_on_cpu(find_needs(path)) == {}
    return model, on_cpu, path


def in_runner(path, prompt, *flags):
    listed = ",".join(map(str, prompt))
    done = run_runner(path, "--tokens", listed, "-n", 40, "--ignore-stop", "--json", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["tokens"]


@pytest.mark.parametrize("family", ["llama3", "qwen3", "gemma3", "mixtral", "qwen3_5", "lfm2"])
def test_a_language_model_gives_pytorchs_tokens(family, tmp_path):
    model, _, path = exported(family, tmp_path, 512)
    on_gpu, program = opkiln.LanguageModel(model, "cuda"), opkiln.LanguageModel(path)
    for prompt in (ids(70, 0), ids(9, 1)):
        expected = on_gpu.generate(prompt, 40, ignore_stop=True).tokens
        assert program.generate(prompt, 40, ignore_stop=True).tokens == expected
        # Python cuts a longer prompt for a snapshot, which changes how a recurrence is rounded.
        if family != "qwen3_5" or len(prompt) == 9:
            assert in_runner(path, prompt) == expected


def test_a_seed_draws_pytorchs_tokens(tmp_path):
    """With an int8 cache. An answer that is scored needs its logits on the CPU."""
    model, _, path = exported("llama2", tmp_path, 64, cache_dtype="int8")
    settings = {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.3, "seed": 7}
    flags = [
        it for name, value in settings.items() for it in (f"--{name.replace('_', '-')}", value)
    ]
    prompt, program = ids(9, 0), opkiln.LanguageModel(path)
    expected, found = (
        it.generate(prompt, 40, ignore_stop=True, **settings).tokens
        for it in (opkiln.LanguageModel(model, "cuda", cache_dtype="int8"), program)
    )
    assert found == in_runner(path, prompt, *flags) == expected
    greedy = program.generate(prompt, 40, ignore_stop=True).tokens
    program._scheduler.run(
        [
            scored := Answer(
                Request(program._model, 40, ignore_stop=True), Generation(prompt), alternatives=1
            )
        ]
    )
    assert scored.result.tokens == greedy


def test_an_answer_that_stops_early_leaves_a_recurrent_state_right(tmp_path):
    """By then the next step has been launched."""
    path, prompt = exported("lfm2", tmp_path, 128)[2], ids(30, 0)
    model = opkiln.LanguageModel(path)
    generate = functools.partial(model.generate, repetition_penalty=9)  # So that no token repeats.
    whole = generate(prompt, 10, ignore_stop=True).tokens
    model._model.stop_tokens[:] = [whole[4]]
    assert generate(prompt, 10).tokens == whole[:4]
    later = generate(prompt + whole[:6], 4, ignore_stop=True)
    assert (later.cached_tokens, later.tokens) == (len(prompt) + 5, whole[6:])


def test_a_decode_step_is_one_launch_and_moves_no_weights(tmp_path):
    program = opkiln.load_program(exported("llama2", tmp_path, 64)[2])
    token = torch.tensor([[5]])
    direct = program(token, torch.tensor([0]))[0]
    program(token, torch.tensor([1]))
    with torch.profiler.profile() as profile:
        replayed = program(token, torch.tensor([0]))[0]
    assert replayed.equal(direct)
    names = [event.name for event in profile.events()]
    assert not any("LaunchKernel" in name for name in names), names
    assert sum("opkiln" in name for name in names) >= 10, names
    assert [sum(f"Memcpy {way}" in name for name in names) for way in ("HtoD", "DtoH")] == [2, 1]


@pytest.fixture(scope="module")
def text_app(tmp_path_factory):
    library, app = native.packaged_library("opkiln_text"), tmp_path_factory.mktemp("app") / "app"
    source = ROOT / "tests" / "cpp" / "support" / "text_app.cpp"
    options = ["-std=c++17", "-pthread", f"-I{ROOT / 'include'}", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["c++", *options, source, library, "-o", app], check=True)
    return app


@pytest.mark.parametrize(("family", "long"), [("qwen3_5", 20), ("ministral", 2400)])
def test_a_conversation_goes_back_to_a_snapshot(family, long, text_app, tmp_path):
    """A ring goes back 2,048 tokens, so only a longer answer puts its prompt out of reach."""
    _, on_cpu, path = exported(family, tmp_path, 4096)
    first = ids(200, 0)
    requests = [(long, first), (6, first[:-3] + ids(40, 1)), (6, first[:-3] + ids(9, 2))]
    model = opkiln.LanguageModel(path)
    runs = [model.generate(prompt, count, ignore_stop=True) for count, prompt in requests]
    lines = "".join(" ".join(map(str, [count, *prompt])) + "\n" for count, prompt in requests)
    printed = subprocess.check_output([text_app, path, "-"], input=lines, text=True)
    in_cpp = [list(map(int, line.split())) for line in printed.splitlines()]
    for answers in ([[it.cached_tokens, *it.tokens] for it in runs], in_cpp):
        assert answers[1][0] >= 128
        for (count, prompt), (_, *tokens) in zip(requests, answers, strict=True):
            logits = on_cpu.logits(prompt + tokens[:-1])[-count:]
            assert (logits.amax(1) - logits[range(count), tokens]).max() < 0.3


def test_an_encoders_layers_are_one_call(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    encoder = BertModel(BertConfig(num_hidden_layers=2, vocab_size=48, **sizes)).eval().encoder
    torch.manual_seed(0)
    for parameter in encoder.parameters():  # Large enough for attention to be sharp.
        torch.nn.init.normal_(parameter, *((0, 0.1) if parameter.dim() == 2 else (1, 0.2)))
    opkiln.quantize_(encoder, activations="float")
    x, path = torch.randn(1, 40, 128).bfloat16(), tmp_path / "encoder.pte"
    shapes = ({1: torch.export.Dim("tokens", max=40)},)
    opkiln.export(encoder.bfloat16(), x[:, :5], path, shapes, [], device="cuda")
    needs = find_needs(path)
    assert all(it.is_delegated or it.name == "OpkilnCuda" for it in needs)
    program = opkiln.load_program(path)
    # More shapes than it keeps CUDA graphs for, each run directly, recorded and replayed.
    for count in [*range(3, 40, 4), 3]:
        direct, *again = (program(x[:, :count])[0] for _ in range(3))
        assert relative_error(direct, encoder(x[:, :count])[0]) < 0.02
        assert all(map(direct.equal, again))
    assert left_on_cpu(needs) == {}


@pytest.fixture(scope="module")
def snake(tmp_path_factory):
    """The ops of examples/snake_ops and two more, with the path of their library."""
    files = (ROOT / "examples" / "snake_ops" / "ops").iterdir()
    sources = {it.name: it.read_text() for it in files if "metal" not in it.name}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKILN_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
        ops = opkiln.load(sources | {"others.cu": OTHER_OPS}, "delegated_ops")
    return ops, next(cache.glob("lib*"))


def test_a_users_op_runs_beside_the_built_in_ones(snake, tmp_path):
    class Codec(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = opkiln.QuantizedLinear(
                opkiln.quantize_weight(torch.randn(64, 64) / 8), None, "float"
            )
            self.alpha = torch.nn.Parameter(torch.rand(6), requires_grad=False)

        def forward(self, x):
            return self.layer(snake[0].snake(self.layer(x), self.alpha))

    model, x, path = Codec(), torch.randn(2, 6, 64), tmp_path / "codec.pte"
    opkiln.export(model, x, path, partitioners=[], device="cuda")
    needs = find_needs(path)
    assert {it.name for it in needs if it.is_delegated} == {
        "delegated_ops::snake.out",
        "opkiln::linear.out",
    }
    assert left_on_cpu(needs) == {}
    expected = model.cuda()(x.cuda()).cpu()
    assert opkiln.load_program(path)(x)[0].equal(expected)
    assert runner_outputs(path, [x], "--ops", snake[1], "--repeat", 3)[0].equal(expected)
    assert "missing operator delegated_ops::snake.out" in run_runner(path).stderr


@pytest.mark.parametrize("name", ["accumulate", "copy_and_wait"])
def test_an_op_that_no_cuda_graph_can_hold(snake, name, tmp_path):
    from opkiln._executorch.graph_writer import write_graph

    add, row = torch.ops.opkiln._add, Value((5,), torch.float32)

    def forward(x, total):
        middle = (
            snake[0].accumulate(add(x, x), total)
            if name == "accumulate"
            else snake[0].copy_and_wait(add(x, x))
        )
        return add(middle, torch.ones(5)), middle

    graph = record(forward, [row], [Value(row.shape, row.dtype)])
    write_graph(graph, path := tmp_path / "mixed.pte", {}, "cuda")
    program, total = opkiln.load_program(path), torch.zeros(5)
    for x in torch.randn(4, 5):
        total = total + 2 * x if name == "accumulate" else 2 * x
        torch.testing.assert_close(program(x), [total + 1, total])
    assert len(left_on_cpu(find_needs(path))) == (name == "accumulate")
