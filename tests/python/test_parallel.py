"""Cutting packed weights, and running a model across two processes."""

import os

import pytest
import torch
from checkpoint_support import DATA
from torch import nn

import opkiln
from support import ROOT, run_python

CHECKPOINTS = DATA / "checkpoints"


def imported(name, layer="self_attn.q_proj"):
    return opkiln.load_model(CHECKPOINTS / name).model.layers[0].get_submodule(layer).weight


WEIGHTS = {
    "ragged": lambda: opkiln.quantize_weight(torch.randn(40, 200), 3, 64, symmetric=False),
    "one group": lambda: opkiln.quantize_weight(torch.randn(33, 96), 5, None),
    "groups of 16": lambda: opkiln.quantize_weight(torch.randn(16, 70), 8, 16),
    "zero points": lambda: imported("awq"),
    "Q4_K": lambda: imported("llama.gguf"),
    "Q6_K": lambda: imported("llama.gguf", "mlp.up_proj"),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_every_cut_keeps_its_values(name):
    weight = WEIGHTS[name]()
    whole = weight.dequantize()
    for dim, unit in enumerate((16, 32)):
        cuts = [*range(0, whole.shape[dim], unit), whole.shape[dim]]
        for start, length in ((a, b - a) for a in cuts for b in cuts if a < b):
            part = weight.narrow(dim, start, length)
            assert torch.equal(part.dequantize(), whole.narrow(dim, start, length))


def test_cuts_that_would_need_repacking_are_refused():
    with pytest.raises(ValueError, match="must cut dim 0 at multiples of 16"):
        WEIGHTS["ragged"]().narrow(0, 8, 16)
    with pytest.raises(ValueError, match="act-order"):
        imported("gptq_act_order").holder.weight().narrow(1, 0, 32)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        opkiln.tensor_parallel_(nn.Linear(2, 2))


def test_two_processes_give_the_logits_of_one(tmp_path):
    code = """
        import datetime, os, sys, pytest, torch, torch.distributed as dist, opkiln
        from checkpoint_support import DATA, logits, stored_bytes, tiny_model
        from support import relative_error

        torch.set_num_threads(1)
        models = [tiny_model("qwen2"), tiny_model(tie_word_embeddings=True, mlp_bias=True)]
        opkiln.quantize_(models[0], bits=3, group_size=None, activations="float")
        opkiln.quantize_(models[1], rules={"up_proj": None})
        act_order = opkiln.load_model(DATA / "checkpoints" / "gptq_act_order", dtype=torch.float32)

        child = os.fork()  # Cheaper than importing all this again.
        patience = datetime.timedelta(seconds=120)
        store = dist.FileStore(sys.argv[1] + "/store", 2)
        dist.init_process_group(
            "gloo", store=store, rank=int(child == 0), world_size=2, timeout=patience
        )
        with pytest.raises(ValueError, match="down_proj can't be split: its 96 columns"):
            opkiln.tensor_parallel_(act_order)
        attention = {"[qkv]_proj": "colwise", "o_proj": "rowwise"}
        alone = {"up_proj": "colwise_gather_output", "gate_proj": "rowwise_split_input"}
        cases = [(act_order, attention | alone), *((model, None) for model in models)]
        for model, plan in cases:
            expected, size = logits(model), stored_bytes(model.model.layers)
            assert len(opkiln.tensor_parallel_(model, plan)) >= 6
            assert relative_error(logits(model), expected) < 1e-5
            assert stored_bytes(model.model.layers) < 0.7 * size
        with pytest.raises(ValueError, match="holds one process's shard"):
            opkiln.save_model(model, f"{sys.argv[1]}/saved{child}")
        dist.destroy_process_group()
        if child != 0:
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    environment = {"PYTHONPATH": str(ROOT / "tests" / "python"), "GLOO_SOCKET_IFNAME": loopback}
    assert run_python(code, tmp_path, **environment).splitlines()[-1] == "0"
