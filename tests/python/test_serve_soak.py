"""Mixed requests, disconnects and bad bodies, against a cache that is too small for them."""

import gc
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

from chat_support import chat_model
from serve_support import CHAT, NAME, serving

from opkiln._text.language_model import parts_of

REQUESTS = 2000 if os.environ.get("OPKILN_LARGE_TESTS") else 120
ROUNDS, CLIENTS, PROMPTS = 4, 12, 12
BAD_BODIES = [(b"{", 400), (b"[1]", 400), ({"model": NAME, "tools": [1]}, 400), (b" " * 9000, 413)]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, "two"]}}}


def test_no_answer_is_lost_and_nothing_leaks():
    words = random.Random(0).choices(["Hello", "world", "ещё", "3.14", "café"], k=200)
    texts = [" ".join(words[at % 3 :][: 6 * at + 1]) for at in range(PROMPTS)]
    alone, model = chat_model()[0], chat_model(cache_tokens=512, max_sequences=6)[0]
    expected = [
        alone.generate(text, 24, temperature=1, seed=at).text for at, text in enumerate(texts)
    ]

    def request(number):
        chance = random.Random(number)
        at, kind = chance.randrange(PROMPTS), chance.randrange(8)
        settings = {"max_tokens": 24, "seed": at}
        if kind < 2:
            found = client.chat(texts[at], **settings, n=1 + kind, logprobs=bool(kind))
            assert found.choices[0].message.content == expected[at]
        elif kind < 4:
            chunks = client.chat(texts[at], **settings, stream=True)
            assert "".join(it.choices[0].delta.content for it in chunks) == expected[at]
        elif kind == 4:
            found = client.chat(f"{number} {texts[at]}", response_format=SCHEMA)
            assert json.loads(found.choices[0].message.content) in (1, "two")
        elif kind == 5:
            body, status = chance.choice(BAD_BODIES)
            assert client.send(CHAT, body)[0] == status
        elif kind == 6:
            with client.chat(f"{number} {texts[at]}", n=2, stream=True) as chunks:
                next(chunks)
        else:
            messages = [{"role": "user", "content": texts[at]}]
            body = json.dumps({"model": NAME, "messages": messages})
            with client.connect() as connection:  # It leaves within its body, or after it.
                sent = body[: chance.choice([9, None])]
                connection.request("POST", CHAT, sent, {"Content-Length": str(len(body))})

    sizes = []
    with serving(model, max_queue=256, max_body_bytes=8000) as client:
        with ThreadPoolExecutor(CLIENTS) as pool:
            for first in range(ROUNDS):
                list(pool.map(request, range(first, REQUESTS, ROUNDS)))
                client.wait_until_idle()
                gc.collect()
                sizes.append(client.metrics().get("process_resident_memory_bytes", 0) / 2**20)
        metrics = client.metrics()
    totals = {name: value for name, value in metrics.items() if "_total" in name}
    print(f"{REQUESTS} requests; MiB after each round: {sizes}; {totals}")
    assert metrics["opkiln_preemptions_total"] > 0
    assert not {"opkiln_requests_total500", "opkiln_requests_total429"} & metrics.keys()
    assert sizes[-1] < sizes[1] + 16
    text_model, scheduler = parts_of(model)
    scheduler.pool.forget()
    assert text_model.decoder.state.pages_in_use == {None: 0}
