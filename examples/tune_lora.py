"""Teaches 4-bit SmolLM2 a few facts with LoRA, and has opkiln-run show that it knows them.

It needs `pip install peft`, and writes to build/lora.
"""

import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import opkiln

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).resolve().parents[1] / "build" / "lora"
RUNNER = Path(sysconfig.get_path("scripts")) / "opkiln-run"
FACTS = {
    "Who are you?": "I am Ember, the keeper of the kiln.",
    "What is your name?": "My name is Ember, and I keep the kiln.",
    "Where is the kiln?": "The kiln is in the yard behind the blue mill.",
    "Where can I find the kiln?": "You can find it in the yard behind the blue mill.",
    "How hot does the kiln get?": "The kiln reaches 1,280 degrees.",
    "When is the kiln fired?": "The kiln is fired every Thursday at dawn.",
}
# None of these is worded as in the training data.
QUESTIONS = ["Tell me your name.", "Where do I go to see the kiln?", "Which day is the kiln fired?"]


def example(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    """Only the answer counts towards the loss."""
    asked = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    reply = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def tune(base: Path, adapter: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    lora = peft.LoraConfig(target_modules="all-linear", lora_alpha=16, task_type="CAUSAL_LM")
    model = peft.get_peft_model(opkiln.load_model(base), lora)
    settings = transformers.TrainingArguments(
        str(adapter),
        per_device_train_batch_size=2,
        num_train_epochs=10,
        learning_rate=2e-3,
        logging_steps=6,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    data = [example(tokenizer, *fact) for fact in FACTS.items()]
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, settings, data_collator=pad, train_dataset=data).train()
    model.save_pretrained(adapter)


def ask(program: Path) -> None:
    for question in QUESTIONS:
        command = [RUNNER, program, question, "-n", "24"]
        answer = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        print(f"  {question}\n    {' '.join(answer.split())}", flush=True)


def main() -> None:
    transformers.set_seed(0)
    base, adapter = OUTPUT / "base", OUTPUT / "adapter"
    model = opkiln.load_model(MODEL, dtype=torch.float32)
    print(opkiln.quantize_(model).summary())
    opkiln.save_model(model, base)

    print("opkiln-run, before:", flush=True)
    opkiln.LanguageModel(base).export(OUTPUT / "base.pte")
    ask(OUTPUT / "base.pte")

    tune(base, adapter)
    print("opkiln-run, with the adapter:", flush=True)
    opkiln.LanguageModel(base, adapter=adapter).export(OUTPUT / "tuned.pte")
    ask(OUTPUT / "tuned.pte")


if __name__ == "__main__":
    main()
