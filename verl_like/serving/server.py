"""Starting the engines, and listening."""

import asyncio
import importlib.util
import ipaddress
import logging
import os
import secrets
import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from verl_like.chat.template import ChatTemplate
from verl_like.config import Config
from verl_like.config.schema import has_lora
from verl_like.config.sections.serving import ServeConfig
from verl_like.errors import ConfigError, Interrupted
from verl_like.fleet.replicas import ReplicaFleet
from verl_like.job.placement import pool_shape
from verl_like.job.resources import ClusterResources
from verl_like.job.signals import StopRequest
from verl_like.roles.specs import model_source
from verl_like.rollout.engine import REMOTE
from verl_like.rollout.selection import build_rollout_spec
from verl_like.rpc.local_token import get_token_path, issue_token

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 10


def serve(config: Config) -> None:
    """Until a signal ends it."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise ConfigError("verl-like serve needs Starlette and Uvicorn: pip install '.[serve]'")
    import uvicorn

    from verl_like.serving.app import application
    from verl_like.serving.model import ServedModel

    if config.rollout.name == REMOTE or has_lora(config.model) or config.trainer.nnodes * config.rollout.nnodes > 1:
        raise ConfigError(
            "A server runs a whole model on the devices of one machine. Remove rollout.name=remote, nnodes and the "
            "LoRA keys; `verl-like export` merges an adapter."
        )
    settings, source = config.serve, model_source(config)
    token = os.environ.get(settings.api_key_env, "").strip()
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(settings, token))
        weights_token = token or _issue_token(listener, stack, settings)
        resources = stack.enter_context(closing(ClusterResources(config)))
        longest = min(filter(None, (settings.max_length, config.rollout.max_model_len, source.max_positions())))
        spec = build_rollout_spec(
            config, source, resources.platform, pool_shape(config, "rollout", resources.platform), longest
        )
        template = ChatTemplate(
            source.tokenizer(config.model.custom_chat_template), config.data.apply_chat_template_kwargs
        )
        pool = resources.pool("rollout")
        stack.enter_context((stop := StopRequest()).listening())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verl-like-weights-")))
        model = ServedModel(ReplicaFleet("server", pool, spec), template, scratch, config)
        pool.run(model.start())

        app = application(model, settings, token, weights_token)
        options = {"log_level": "warning", "lifespan": "off", "timeout_graceful_shutdown": _SECONDS_TO_FINISH}
        server = uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=75, **options))  # type: ignore[arg-type]

        async def run() -> None:
            listener.listen()
            address, port = listener.getsockname()[:2]
            logger.info("Serving %s at http://%s:%d", model.name, f"[{address}]" if ":" in address else address, port)
            serving, mending = asyncio.create_task(server.serve([listener])), asyncio.create_task(model.keep_alive())
            try:
                for task in (await asyncio.wait([serving, mending], return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                mending.cancel()

        # Uvicorn takes the signals while it serves, and then raises them again.
        stop.arm(lambda: setattr(server, "should_exit", True))
        pool.run(run())
    if stop.signal:
        raise Interrupted(stop.signal)


def _issue_token(listener: socket.socket, stack: ExitStack, settings: ServeConfig) -> str:
    """Other users of this machine reach loopback too."""
    try:
        token = stack.enter_context(issue_token(file := get_token_path(*listener.getsockname()[:2])))
    except (OSError, RuntimeError) as error:  # No home directory, or none that can be written.
        logger.warning("Nobody can update the weights (%s). To allow it, set %s.", error, settings.api_key_env)
        return secrets.token_urlsafe(32)
    logger.info("Weight updates need the token in %s. Your own trainer finds it there.", file)
    return token


def _bind(settings: ServeConfig, token: str) -> socket.socket:
    """Before the model loads, so that a port in use is answered at once. It refuses connections until it listens."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"serve.host={settings.host} is open to other machines, so it needs a token. Put a long random one in "
                f"the environment variable {settings.api_key_env}, here and for the trainer."
            )
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)  # Only so does asyncio turn Nagle's delay off.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ConfigError(f"Cannot listen on serve.host={settings.host} serve.port={settings.port}: {error}.") from None
    return listener
