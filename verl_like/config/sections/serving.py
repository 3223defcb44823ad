"""The keys of generation that is shared or lies elsewhere: servers, a pool of them, several runs, and drafts."""

import re
from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key
from verl_like.errors import ConfigError

_TOKEN = "VERL_LIKE_TOKEN"


@dataclass
class SpeculationConfig:
    enable: bool = key(False, "Draft tokens from n-grams, and verify several in one pass.")
    tokens: int = key(6, "The most that are drafted at once.", at_least=1, at_most=32)
    min_acceptance: float | str = key(
        AUTO, "hf: draft a token if at least this share of its like were right.", choices=(AUTO,), at_least=0, at_most=1
    )


@dataclass
class RemoteConfig:
    urls: Any = key(None, "rollout.name=remote: the servers, as http://HOST:PORT.")
    dns_name: str | None = key(None, "Or NAME:PORT, where each address of the name is a server.")
    nameserver: str | None = key(None, "ADDRESS or ADDRESS:PORT to ask for it; null is the system's resolver.")
    api_key_env: str = key(_TOKEN, "The environment variable that holds the servers' token.")
    check_interval: float = key(5.0, "Seconds between looks at the name, and at each server's health.", above=0)
    timeout: float = key(30.0, "Seconds for one look. A server that misses two in a row is lost.", above=0)
    max_concurrent: int = key(256, "Requests at once to one server.", at_least=1)
    max_rate: float | None = key(None, "Requests a second, to all servers together.", above=0)


@dataclass
class ServeConfig:
    host: str = key("127.0.0.1", "verl-like serve: the address to listen on. Any but loopback needs a token.")
    port: int = key(8000, "Its port; 0 takes a free one.", at_least=0, at_most=65535)
    api_key_env: str = key(_TOKEN, "The environment variable that holds the token.")
    model_name: str | None = key(None, "What clients call the model; null is model.path.")
    max_length: int = key(4096, "Tokens in a prompt with its answer, up to the model's own limit.", at_least=2)
    max_request_megabytes: float = key(8.0, "Of a request's body. Weights may be as large as the model.", above=0)
    max_pending: int = key(4096, "Samples that may be under way or waiting.", at_least=1)


@dataclass
class HostConfig:
    directory: str | None = key(None, "verl-like host: each NAME/run.yaml in this directory is a run.")
    stay: bool = key(True, "When every run has ended, wait for more.")
    max_useless_steps: int = key(10, "Evict a run after so many steps in a row with no gradient.", at_least=1)


def host_and_port(text: str, name: str, default_port: int | None = None) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.removeprefix("http://").rstrip("/"))
    if not found or not 0 < (port := int(found[3] or default_port or 0)) < 65536:
        raise ConfigError(f"{name}={text} must look like HOST:PORT.")
    return found[1] or found[2], port
