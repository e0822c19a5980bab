"""Times Whisper from an 8-bit .pte beside CTranslate2's int8, and checks each one's words.

python bench/transcribe.py FOLDER [--model openai/whisper-tiny]

It needs espeak-ng and the package ctranslate2. Converted models stay in FOLDER for a later run.
Each engine starts from the same features and prompt, and decodes greedily.
"""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2
import torch
import transformers
from speech import SENTENCES, synthesize

import opkiln
from opkiln._bench.method import each_of, median_seconds
from opkiln._executorch.threads import set_executorch_threads

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
CASES = {"One sentence": SENTENCES, "All in one recording": [" ".join(SENTENCES)]}

Engine = Callable[[torch.Tensor], list[int]]


def engines(name: str, folder: Path, prompt: list[int], threads: int) -> dict[str, Engine]:
    load = transformers.WhisperForConditionalGeneration.from_pretrained
    program, converted = (folder / f"{Path(name).name}{end}" for end in (".pte", "-ctranslate2"))
    if not program.exists():
        opkiln.quantize_(quantized := load(name), bits=8)
        opkiln.export_encoder_decoder(quantized, program)
    if not converted.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(converted), None, "int8")
    model, ours = load(name), opkiln.EncoderDecoder(program)
    peer = ctranslate2.models.Whisper(str(converted), compute_type="int8", intra_threads=threads)

    def with_peer(features: torch.Tensor) -> list[int]:
        view = ctranslate2.StorageView.from_array(features.numpy())
        return peer.generate(view, [prompt], beam_size=1)[0].sequences_ids[0]

    return {
        "float": lambda x: model.generate(x, language="en", task="transcribe")[0].tolist(),
        "opkiln": lambda x: ours.generate(x, prompt),
        "ctranslate2-int8": with_peer,
    }


def report(
    title: str, texts: list[str], processor: Any, found: dict[str, Engine], rounds: int
) -> None:
    def words(ids: list[int]) -> str:
        return " ".join(
            re.findall(r"[\w']+", processor.decode(ids, skip_special_tokens=True).lower())
        )

    clips = [
        processor(synthesize(it), sampling_rate=16000, return_tensors="pt").input_features
        for it in texts
    ]
    heard = {name: [words(run(clip)) for clip in clips] for name, run in found.items()}
    expected = heard.pop("float")
    seconds = median_seconds([each_of(clips, found[name]) for name in heard], rounds)
    print(f"{title}: {expected[0]}")
    for name, time in zip(heard, seconds, strict=True):
        wrong = [f"{a} (float: {b})" for a, b in zip(heard[name], expected, strict=True) if a != b]
        same = f"{len(texts) - len(wrong)} of {len(texts)} have the float model's words"
        print(f"  {name:17}{time * 1e3:7.0f} ms   {same}", *wrong, sep="\n    ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="0 only converts")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    set_executorch_threads(options.threads)
    transformers.logging.set_verbosity_error()
    processor = transformers.WhisperProcessor.from_pretrained(options.model)
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    found = engines(options.model, options.folder, prompt, options.threads)
    for title, texts in CASES.items() if options.rounds else ():
        report(title, texts, processor, found, options.rounds)


if __name__ == "__main__":
    main()
