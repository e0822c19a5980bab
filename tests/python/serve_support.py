"""Servers of the tests' own, on loopback, and ways to talk to them."""

import contextlib
import http.client
import json
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from opkiln._serve.access import Access
from opkiln._serve.app import Limits
from opkiln._serve.server import Server

NAME = "tiny/model"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Client:
    def __init__(self, port, key="none"):
        self.port = port
        self.api = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # No proxy.
        )

    def chat(self, content="Hello", **settings):
        messages = [{"role": "user", "content": content}]
        return self.api.chat.completions.create(**{"model": NAME, "messages": messages} | settings)

    def complete(self, prompt="Hello", **settings):
        return self.api.completions.create(model=NAME, prompt=prompt, **settings)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, path, body=None, **headers):
        """The status and the text of the response."""
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {"".join([it.name, *it.labels.values()]): it.value for it in samples}

    def wait_for(self, **wanted):
        """Until those of opkiln's metrics have those values."""
        for _ in range(6000):
            metrics = self.metrics()
            found = {name: metrics[f"opkiln_{name}"] for name in wanted}
            if found == wanted:
                return
            time.sleep(0.01)
        raise AssertionError(f"{found} never became {wanted}")

    def wait_until_idle(self):
        self.wait_for(answers_running=0, answers_waiting=0, answers_held=0, cache_tokens=0)


@contextlib.contextmanager
def serving(model, key=None, max_queue=64, max_body_bytes=2**20, max_new_tokens=None):
    access = Access("127.0.0.1", 0, key)
    server = Server(model, NAME, access, Limits(max_queue, max_body_bytes, max_new_tokens))
    with access.listen() as listener:
        client = Client(listener.getsockname()[1], key or "none")
        thread = threading.Thread(target=server.run, args=[listener])
        thread.start()
        try:
            yield client
        finally:
            client.api.close()
            server.stop()
            server.stop()
            thread.join()
