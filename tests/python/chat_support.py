"""A tiny model that holds conversations. As a script, it exports one to the path it is given."""

import sys

import torch
import transformers
from text_support import trained_tokenizer

import opkiln

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def chat_parts():
    """A transformers model and its tokenizer."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=720,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained_tokenizer("llama3"), chat_template=TEMPLATE, eos_token="</s>"
    )
    return model, tokenizer


def chat_model(max_sequences=None, cache_tokens=None, **generation):
    """The LanguageModel and its tokenizer. `generation` are the model's own settings."""
    model, tokenizer = chat_parts()
    model.generation_config.update(**generation)
    limits = {"max_sequences": max_sequences, "cache_tokens": cache_tokens}
    return opkiln.LanguageModel(model, tokenizer=tokenizer, **limits), tokenizer


if __name__ == "__main__":
    chat_model()[0].export(sys.argv[1])
