"""Times `opkiln serve` with streaming clients, in turns with generate_batch on the same model.

The clients are the openai package's, in a process of their own on this machine. The model is a
shape with random weights, and has a vocabulary of numbers.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import openai


def stream_all(port: int, prompts: list[list[int]], count: int) -> float:
    """The seconds until the last answer has ended."""

    async def read(client: openai.AsyncOpenAI, prompt: list[int]) -> None:
        chunks = await client.completions.create(
            model="model",
            prompt=prompt,
            max_tokens=count,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        words = "".join([chunk.choices[0].text async for chunk in chunks]).split()
        if len(words) != count:
            raise RuntimeError(f"an answer has {len(words)} tokens")

    async def read_all() -> float:
        url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=direct) as client:
            start = time.perf_counter()
            await asyncio.gather(*(read(client, prompt) for prompt in prompts))
            return time.perf_counter() - start

    return asyncio.run(read_all())


def open_model(name: str) -> Any:
    import tokenizers
    import transformers

    import opkiln
    from opkiln._models.shapes import named_config, random_model

    model = random_model(config := named_config(name))
    words = {f"▁{token}": token for token in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "▁0"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    return opkiln.LanguageModel(model, tokenizer=wrapped)


def main() -> None:
    # Here, so that the clients' process imports no torch.
    from opkiln._base.shapes import SHAPES
    from opkiln._serve.access import Access
    from opkiln._serve.app import Limits
    from opkiln._serve.server import Server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="Llama-3.2-1B")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, access = open_model(options.model), Access("127.0.0.1", 0, None)

    def prompts() -> list[list[int]]:
        tokens = range(model.vocabulary_size)
        return [random.choices(tokens, k=options.prompt_tokens) for _ in range(options.clients)]

    def direct(count: int) -> float:
        start = time.perf_counter()
        model.generate_batch(prompts(), count, ignore_stop=True)
        return time.perf_counter() - start

    def served(count: int) -> float:
        server = Server(model, "model", access, Limits(options.clients, 2**20, None))
        with access.listen() as listener:
            seconds = clients.submit(stream_all, listener.getsockname()[1], prompts(), count)
            seconds.add_done_callback(server.stop)
            server.run(listener)
        return seconds.result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        served(2)
        count = options.new_tokens
        rounds = [(direct(count), served(count)) for _ in range(options.rounds)]
    for name, times in zip(("generate_batch", "served"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {options.clients * count / statistics.median(times):.1f} tokens/s")
    print("served's share in each round:", *(f"{first / second:.0%}" for first, second in rounds))


if __name__ == "__main__":
    main()
