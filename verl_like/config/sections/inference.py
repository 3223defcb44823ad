"""The keys of inference: speculative decoding, remote inference servers, and `verl-like serve`."""

import re
from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key
from verl_like.errors import ConfigError

_DEFAULT_TOKEN_VARIABLE = "VERL_LIKE_TOKEN"


@dataclass
class SpeculationConfig:
    """The `rollout.speculation` section: n-gram speculative decoding."""

    enable: bool = key(
        False, "Use n-gram speculative decoding: draft several tokens, and verify them in one forward pass."
    )
    tokens: int = key(
        6, "The maximum number of draft tokens in one step of speculative decoding.", at_least=1, at_most=32
    )
    min_acceptance: float | str = key(
        AUTO,
        "The hf engine drafts a token only if similar drafts have at least this acceptance rate.",
        choices=(AUTO,),
        at_least=0,
        at_most=1,
    )


@dataclass
class RemoteConfig:
    """The `rollout.remote` section: the inference servers of `rollout.name=remote`."""

    urls: Any = key(None, "The inference servers of rollout.name=remote, each as http://HOST:PORT.")
    dns_name: str | None = key(None, "A NAME:PORT for DNS discovery: each address of the name is an inference server.")
    nameserver: str | None = key(
        None, "The DNS server that resolves dns_name, as ADDRESS or ADDRESS:PORT; null is the system's resolver."
    )
    api_key_env: str = key(_DEFAULT_TOKEN_VARIABLE, "The environment variable that holds the inference servers' token.")
    check_interval: float = key(5.0, "Seconds between DNS lookups, and between health checks of each server.", above=0)
    timeout: float = key(
        30.0, "Seconds for one DNS lookup or health check. A server that fails two in a row counts as lost.", above=0
    )
    max_concurrent: int = key(256, "The maximum number of concurrent requests to one server.", at_least=1)
    max_rate: float | None = key(None, "The maximum number of requests per second, to all servers together.", above=0)


@dataclass
class ServeConfig:
    """The `serve` section, for the inference server `verl-like serve`."""

    host: str = key("127.0.0.1", "The address that verl-like serve listens on. Any address but loopback needs a token.")
    port: int = key(8000, "The port that verl-like serve listens on; 0 takes a free one.", at_least=0, at_most=65535)
    api_key_env: str = key(
        _DEFAULT_TOKEN_VARIABLE, "The environment variable that holds the token that clients must send."
    )
    model_name: str | None = key(None, "The model name that clients use; null is model.path.")
    max_length: int = key(
        4096, "The maximum number of tokens in a prompt plus its response, up to the model's own limit.", at_least=2
    )
    max_request_megabytes: float = key(
        8.0, "The maximum size of a request body. A weight upload may be as large as the model.", above=0
    )
    max_pending: int = key(4096, "The maximum number of responses that may be running or queued.", at_least=1)


def parse_host_port(text: str, name: str, default_port: int | None = None) -> tuple[str, int]:
    """Parse `HOST:PORT` or `[IPV6]:PORT`, the value of the key `name`."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.removeprefix("http://").rstrip("/"))
    if not match or not 0 < (port := int(match[3] or default_port or 0)) < 65536:
        raise ConfigError(f"{name}={text} must look like HOST:PORT.")
    return match[1] or match[2], port
