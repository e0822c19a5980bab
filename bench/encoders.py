"""Times pretrained encoders from an 8-bit .pte beside their peers, with each one's error.

python bench/encoders.py FOLDER [--engines ...] [minilm] [vit] [whisper]

Exported files stay in FOLDER, and a later run reuses them. onnxruntime's engine needs the
packages onnx and onnxruntime.
"""

import argparse
import copy
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from sklearn.datasets import load_sample_image
from speech import SENTENCES, synthesize

import opkiln
from opkiln._bench.method import Pass, median_seconds
from opkiln._executorch.threads import set_executorch_threads

Inputs = tuple[torch.Tensor, ...]
Runner = Callable[..., Any]


class LastHiddenState(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


@dataclasses.dataclass
class Subject:
    model: torch.nn.Module
    cases: dict[str, Inputs]  # The last is the example for export.
    dynamic: bool = False  # Whether the batch and the length vary.

    def __post_init__(self) -> None:
        self.model = LastHiddenState(self.model).eval()
        self.example = [*self.cases.values()][-1]
        sizes = {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("tokens", max=128)}
        self.shapes = ((sizes,) * len(self.example),) if self.dynamic else None


def minilm() -> Subject:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def tokens(batch: int, length: int) -> Inputs:
        texts = [" ".join(SENTENCES[at:] + SENTENCES * 2) for at in range(batch)]
        encoded = tokenizer(texts, max_length=length, truncation=True, return_tensors="pt")
        return encoded.input_ids, encoded.attention_mask

    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return Subject(model, {"MiniLM, 1 x 9": tokens(1, 9), "MiniLM, 4 x 104": tokens(4, 104)}, True)


def vit() -> Subject:
    name = "google/vit-base-patch16-224"
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = prepare(load_sample_image("china.jpg").copy(), return_tensors="pt").pixel_values
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return Subject(model, {"ViT-base": (pixels,)})


def whisper() -> Subject:
    name = "openai/whisper-tiny"
    prepare = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = prepare(synthesize(" ".join(SENTENCES)), sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name).encoder
    return Subject(model, {"Whisper-tiny's encoder": (features.input_features,)})


def as_opkiln(subject: Subject, path: Path) -> Runner:
    if not path.exists():
        model = copy.deepcopy(subject.model)
        opkiln.quantize_(model, bits=8)
        opkiln.export(model, subject.example, path, subject.shapes)
    return opkiln.load_program(path)


def as_xnnpack(subject: Subject, path: Path, int8: bool = False) -> Runner:
    """ExecuTorch's own export. In int8, linear layers have its dynamic per-channel scheme."""
    if not path.exists():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from executorch.exir import to_edge_transform_and_lower
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        program = torch.export.export(subject.model, subject.example, dynamic_shapes=subject.shapes)
        if int8:
            scheme = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
            quantizer = xnnpack.XNNPACKQuantizer()
            quantizer.set_operator_type(torch.ops.aten.linear.default, scheme)
            observed = prepare_pt2e(program.module(), quantizer)
            observed(*subject.example)
            shapes = subject.shapes and subject.shapes[0]  # Its forward has no *inputs.
            program = torch.export.export(
                convert_pt2e(observed), subject.example, dynamic_shapes=shapes
            )
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(lowered.to_executorch().buffer)
    return opkiln.load_program(path)


def as_onnxruntime(subject: Subject, path: Path) -> Runner:
    """With its transformer fusions, then dynamic int8 for each channel of the linear layers."""
    import onnx
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    names = [f"input{index}" for index in range(len(subject.example))]
    if not path.exists():
        axes = {name: {0: "batch", 1: "tokens"} for name in names if subject.dynamic}
        plain = path.with_suffix(".fp32")
        torch.onnx.export(
            subject.model,
            subject.example,
            plain,
            input_names=names,
            dynamic_axes=axes,
            dynamo=False,
        )
        kind = {"vit": "vit", "whisper": "bart"}.get(subject.model.model.config.model_type, "bert")
        optimizer.optimize_model(str(plain), kind, opt_level=0).save_model_to_file(str(plain))
        # As onnxruntime advises: without VNNI, its sums of 8-bit weights would saturate.
        has_vnni = torch.cpu.get_capabilities().get("avx512_vnni", False)
        quantization.quantize_dynamic(
            plain,
            path,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=not has_vnni,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        plain.unlink()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would spin through the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda *inputs: session.run(
        None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)}
    )


SUBJECTS = {"minilm": minilm, "vit": vit, "whisper": whisper}
ENGINES: dict[str, Callable[[Subject, Path], Runner]] = {
    "opkiln": as_opkiln,
    "xnnpack-fp32": as_xnnpack,
    "xnnpack-int8": lambda subject, path: as_xnnpack(subject, path, int8=True),
    "onnxruntime-int8": as_onnxruntime,
}


def report(title: str, inputs: Inputs, runners: dict[str, Runner], rounds: int) -> None:
    results = [torch.as_tensor(run(*inputs)[0]) for run in runners.values()]
    repeats = 20 if results[0].numel() < 10_000 else 1

    def turn(run: Runner) -> Pass:
        return Pass(lambda: [run(*inputs) for _ in range(repeats)][-1], repeats)

    seconds = median_seconds([turn(run) for run in runners.values()], rounds)
    print(title)
    for name, result, time in zip(runners, results, seconds, strict=True):
        error = float((result - results[0]).norm() / results[0].norm())
        print(f"  {name:17}{time * 1e3:9.2f} ms{seconds[0] / time:7.2f}x eager   error {error:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("subjects", nargs="*", default=[*SUBJECTS])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=[*ENGINES])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=11, help="0 only exports")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    set_executorch_threads(options.threads)
    torch.set_grad_enabled(False)
    for name in options.subjects:
        subject = SUBJECTS[name]()
        runners: dict[str, Runner] = {"fp32 eager": lambda *x, model=subject.model: [model(*x)]}
        for engine in options.engines:
            runners[engine] = ENGINES[engine](subject, options.folder / f"{name}-{engine}")
        for title, inputs in subject.cases.items() if options.rounds else ():
            with torch.inference_mode():
                report(title, inputs, runners, options.rounds)


if __name__ == "__main__":
    main()
