"""The client of a hosted model: an OpenAI-compatible endpoint that answers a row's messages with text."""

import os
from typing import Any, NamedTuple

import pydantic

from verl_like.chat.constraints import request_fields
from verl_like.chat.messages import Messages
from verl_like.config import Config
from verl_like.config.secrets import register_secret
from verl_like.errors import ConfigError
from verl_like.evaluation.eval_model import EvalModel
from verl_like.rpc.http import ServiceClient, ServiceError, build_endpoint_url


class Reply(NamedTuple):
    """A hosted model's response."""

    text: str
    is_truncated: bool
    num_tokens: int | None  # By the endpoint's own count, if it gives one.


class _ContentPart(pydantic.BaseModel):
    type: str
    text: str = ""


class _Message(pydantic.BaseModel):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        """The answer, without any parts that hold reasoning."""
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or self.refusal or ""


class _Choice(pydantic.BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(pydantic.BaseModel):
    completion_tokens: int | None = None


class _ChatCompletion(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    usage: _Usage | None = None


class HostedModel:
    """Asks an endpoint for chat completions, with the sampling settings of a config from `build_eval_config`."""

    def __init__(self, eval_config: Config, model: EvalModel) -> None:
        assert model.endpoint
        self._key, self._settings = model.key, model.endpoint
        self._service = ServiceClient(
            build_endpoint_url(str(self._settings.url), "/chat/completions"),
            self._settings.max_concurrent,
            max_retries=self._settings.max_retries,
            timeout=self._settings.timeout,
            api_key=self._read_api_key(),
        )
        sampling = eval_config.rollout.val_kwargs
        self._fields: dict[str, Any] = {
            "model": self._settings.model,
            "max_tokens": eval_config.data.max_response_length,
            "temperature": sampling.temperature,
            # Each of these only where it is set, since an endpoint may refuse a field that it does not know.
            "top_p": sampling.top_p if sampling.top_p < 1 else None,
            "top_k": sampling.top_k if sampling.top_k > 0 else None,
            "min_p": sampling.min_p or None,
            "stop": None if model.constraint else list(eval_config.rollout.stop) or None,  # As our engines do.
            **(request_fields(model.constraint) if model.constraint else {}),
        }

    def _read_api_key(self) -> str:
        if not (variable := self._settings.api_key_env):
            return ""
        api_key = os.environ.get(variable, "").strip()
        if not (api_key and api_key.isascii() and api_key.isprintable()):
            raise ConfigError(f"{self._key}.api_key_env={variable} holds no API key. Export the key under that name.")
        register_secret(api_key)
        return api_key

    async def check(self) -> None:
        """Send one request, so that a wrong address, name, key or field is refused before any model loads."""
        try:
            await self.ask([{"role": "user", "content": "Say hello."}], seed=0)
        except ServiceError as error:
            remedy = f"Check its url, its model and its api_key_env. {self._key}.request changes a field of the "
            raise ConfigError(
                f"{self._key} failed a first request: {error}. {remedy}request, or with null leaves it out."
            ) from None

    async def ask(self, messages: Messages, seed: int) -> Reply:
        """Return the model's response. Raises ServiceError if it gave none, after the retries."""
        body = self._fields | {"messages": messages, "seed": seed} | self._settings.request
        answer = await self._service.post({name: value for name, value in body.items() if value is not None})
        try:
            completion = _ChatCompletion.model_validate(answer)
        except pydantic.ValidationError:
            raise ServiceError(f"{self._service.url} answered with no chat completion: {answer!r:.200}") from None
        [choice, *_] = completion.choices
        text, is_truncated = choice.message.text, choice.finish_reason == "length"
        if choice.finish_reason in ("content_filter", "error", "abort") or not (text or choice.finish_reason):
            raise ServiceError(f"{self._service.url} gave no answer, with finish_reason={choice.finish_reason!s:.40}")
        return Reply(text, is_truncated, completion.usage.completion_tokens if completion.usage else None)

    async def close(self) -> None:
        """Close the connections."""
        await self._service.close()
