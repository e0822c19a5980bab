"""The error in an encoder's outputs at 4 bits, rounded plainly and calibrated.

python bench/quality_encoders.py --work FOLDER [--models MiniLM ViT ViT-backbone]
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from quality_data import CALIBRATION, TESTS, photographs, text_file

import opkiln

WINDOW, WINDOWS = 128, 128
# A model, its batches for calibration and for each test, and the outputs that are compared.
Case = tuple[Any, dict[str, list[torch.Tensor]], Callable[[Any], dict[str, torch.Tensor]]]


def minilm(work: Path) -> Case:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(text: str) -> list[torch.Tensor]:
        """All of the calibration text, and the start of another."""
        content = text_file(text, work).read_text("utf-8")
        ids = torch.tensor(tokenizer.encode(content, add_special_tokens=False, verbose=False))
        rows = ids.unfold(0, WINDOW - 2, WINDOW - 2)[: None if text == CALIBRATION else WINDOWS]
        rows = F.pad(rows, (1, 0), value=tokenizer.cls_token_id)
        return list(F.pad(rows, (0, 1), value=tokenizer.sep_token_id).split(8))

    def outputs(result: Any) -> dict[str, torch.Tensor]:
        states = result.last_hidden_state
        return {"sentence vectors": F.normalize(states.mean(dim=1)), "hidden states": states}

    data = {text: batches(text) for text in (CALIBRATION, *TESTS)}
    return transformers.AutoModel.from_pretrained(name), data, outputs


def vit(work: Path) -> Case:
    name = "google/vit-base-patch16-224"
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def pixels(path: Path) -> torch.Tensor:
        return processor(Image.open(path).convert("RGB"), return_tensors="pt").pixel_values

    data = {kind: [pixels(it) for it in paths] for kind, paths in photographs(work).items()}
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, data, lambda result: {"logits": result.logits}


def vit_backbone(work: Path) -> Case:
    classifier, data, _ = vit(work)
    return classifier.vit, data, lambda result: {"hidden states": result.last_hidden_state}


@torch.no_grad()
def measure(name: str, case: Case) -> None:
    original, data, outputs = case
    plain, calibrated = copy.deepcopy(original), copy.deepcopy(original)
    opkiln.quantize_(plain)
    opkiln.quantize_(calibrated, calibration=data.pop(CALIBRATION))
    for test, batches in data.items():
        runs = [[outputs(model(it)) for it in batches] for model in (original, plain, calibrated)]
        for kind in runs[0][0]:
            wanted, *found = (torch.cat([it[kind] for it in run]) for run in runs)
            before, after = (float((it - wanted).norm() / wanted.norm()) for it in found)
            print(
                f"| {name}, {kind} | {test} | {before:.3f} | {after:.3f} | {after / before:.2f} |"
            )


def main() -> None:
    cases = {"MiniLM": minilm, "ViT": vit, "ViT-backbone": vit_backbone}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="for the texts and photographs")
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    print("| Output | Data | Plain | Calibrated | Ratio |\n|---|---|--:|--:|--:|")
    for name in options.models:
        measure(name, cases[name](options.work))


if __name__ == "__main__":
    main()
