"""The bodies of requests. A field that is not here is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import Field

from opkiln._serve.errors import ApiError

MAX_CHOICES = 128
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Tokens = Annotated[int, Field(ge=1)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    # Fields of OpenAI's that are not served, each with the values that ask for nothing.
    idle: ClassVar[dict[str, list[Any]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        """Null stands for the default."""
        if not isinstance(given, dict):
            raise pydantic_core.PydanticCustomError("object", "must be an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name not in known and value not in [None, *cls.idle.get(name, [])]:
                raise pydantic_core.PydanticCustomError(
                    "unsupported", "is not supported", {"field": name[:80]}
                )
        return {name: value for name, value in given.items() if name in known and value is not None}


class _StreamOptions(_Object):
    idle: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False


class _JsonSchema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Object):
    idle: ClassVar = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True), pydantic.BeforeValidator(_as_parts)]

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class Body(_Object):
    model: str
    max_tokens: _Tokens | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: Any = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=1024)] = {}
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    user: str = ""  # A label, which changes no answer.
    # Beyond OpenAI's, under the names that vLLM and llama.cpp's server share.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    ignore_eos: bool = False


class ChatBody(Body):
    idle: ClassVar = {
        "functions": [[]],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "store": [False],
        "tool_choice": ["none"],
        "tools": [[]],
    }
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: _Tokens | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0


class CompletionBody(Body):
    idle: ClassVar = {"best_of": [1], "suffix": [""]}
    prompt: Any
    echo: bool = False
    logprobs: _Alternatives | None = None


_Body = TypeVar("_Body", bound=Body)


def parse(kind: type[_Body], data: bytes) -> _Body:
    try:
        given = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as errors:
        first = errors.errors(include_input=False)[0]
    is_unsupported = first["type"] == "unsupported"
    path = [*first["loc"], first["ctx"]["field"]] if is_unsupported else first["loc"]
    name = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in path)[1:]
    if is_unsupported:
        raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
    raise ApiError(400, f"{name or 'the body'}: {first['msg']}", name or None)
