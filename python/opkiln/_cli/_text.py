"""What the commands that open a language model share."""

import argparse
import dataclasses
import functools
import json
import resource
import sys
from typing import Any

from opkiln._cli._common import apply_threads, find_device
from opkiln._cli._scheme import scheme_of
from opkiln._executorch.threads import set_executorch_threads
from opkiln._ops import native
from opkiln._text.generation import Generation
from opkiln._text.language_model import LanguageModel, Prompt, is_program
from opkiln._text.sampling import Sampling

_SETTINGS = ("max_new_tokens", "stop", "ignore_stop")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def open_language_model(options: argparse.Namespace, **limits: Any) -> LanguageModel:
    apply_threads(options)
    # On Linux, loading a program fits the pool to the machine.
    if is_program(options.model) and (options.threads or sys.platform != "linux"):
        set_executorch_threads(options.threads or native.detect_cpus().thread_limit)
    device = find_device(getattr(options, "device", "cpu"))
    model = LanguageModel(
        options.model,
        device,
        options.context,
        adapter=options.adapter,
        cache_dtype=options.cache_dtype,
        **limits,
        **scheme_of(options),
    )
    if model.report is not None:
        print(model.report.summary(), file=sys.stderr)
    if model.why_not_fused is not None and is_program(options.model):  # Others have warned.
        print(f"opkiln: {model.why_not_fused}", file=sys.stderr)
    return model


def system_messages(options: argparse.Namespace) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


class Answerer:
    """Prints answers as the options say."""

    def __init__(self, options: argparse.Namespace) -> None:
        filters = {name: getattr(options, name) for name in ("top_p", "top_k", "min_p")}
        given = {name: value for name, value in filters.items() if value is not None}
        temperature = float(bool(given)) if options.temperature is None else options.temperature
        sampling = Sampling(temperature, seed=options.seed, **given)
        self._settings = dataclasses.asdict(sampling)
        self._settings |= {name: getattr(options, name) for name in (*_SETTINGS, *_PENALTIES)}
        self._as_json = options.json
        self.model = open_language_model(options)

    def __call__(self, prompt: Prompt) -> Generation:
        write = None if self._as_json else functools.partial(print, end="", flush=True)
        result = self.model.generate(prompt, **self._settings, on_text=write)
        if self._as_json:
            print(json.dumps(dataclasses.asdict(result) | self._process_facts()), flush=True)
            return result
        print(flush=True)
        if result.stop_reason == "context":
            print(f"stopped at the context limit of {self.model.context} tokens", file=sys.stderr)
        print(result.summary(), file=sys.stderr)
        return result

    def _process_facts(self) -> dict[str, Any]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        return {"peak_rss_bytes": peak}
