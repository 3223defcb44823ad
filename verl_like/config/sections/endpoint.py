"""The keys that every client of an OpenAI-compatible endpoint shares."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import key


@dataclass
class EndpointConfig:
    """An OpenAI-compatible endpoint, and the limits on requests to it. A subclass names its own `api_key_env`."""

    url: str | None = key(None, "The base URL of an OpenAI-compatible endpoint, up to /v1.")
    model: str | None = key(None, "The model's name at the endpoint.")
    api_key_env: str = key("", "The environment variable that holds the endpoint's API key, if it needs one.")
    max_concurrent: int = key(16, "The maximum number of concurrent requests to the endpoint.", at_least=1)
    max_retries: int = key(5, "Retries of a request after a rate limit, a server error or a timeout.", at_least=0)
    timeout: float = key(120.0, "Seconds that one request to the endpoint may take.", above=0)


@dataclass
class HostedModelConfig(EndpointConfig):
    """An entry of `eval.models` that is an endpoint. It is sent no API key unless it names a variable."""

    request: dict[str, Any] = key({}, "Fields added to the body of each request; null removes a field.")
