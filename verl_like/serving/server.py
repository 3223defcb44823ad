"""The `verl-like serve` command: it binds the port, starts the engines, and runs the HTTP server."""

import asyncio
import logging
import os
import secrets
import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import uvicorn

from verl_like.chat.template import ChatTemplate
from verl_like.checkpoint.model_resolver import resolve_whole_model
from verl_like.config import Config
from verl_like.config.sections.inference import ServeConfig
from verl_like.errors import ConfigError, Interrupted
from verl_like.fleet.replicas import ReplicaFleet
from verl_like.job.placement import pool_shape
from verl_like.job.resources import ClusterResources
from verl_like.job.signals import StopRequest
from verl_like.models.inspection import check_source, untie_stored_head
from verl_like.roles.specs import model_source
from verl_like.rollout.engine import REMOTE
from verl_like.rollout.selection import build_rollout_spec
from verl_like.rpc.http_server import bind_socket, get_url, is_loopback
from verl_like.rpc.local_token import get_token_path, issue_token
from verl_like.serving.app import build_app
from verl_like.serving.model import ServedModel

logger = logging.getLogger(__name__)

_GRACEFUL_SHUTDOWN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75


def serve(config: Config) -> None:
    """Serve `model.path` over HTTP until a signal ends the server, which raises Interrupted."""
    trains_adapter = config.model.lora_rank or config.model.quantization
    if config.rollout.name == REMOTE or trains_adapter or config.trainer.nnodes * config.rollout.nnodes > 1:
        raise ConfigError(
            "A server runs a whole model on the devices of one machine. Remove rollout.name=remote, nnodes, "
            "model.lora_rank and model.quantization."
        )
    settings = config.serve
    token = os.environ.get(settings.api_key_env, "").strip()
    stop = StopRequest()
    with ExitStack() as stack:
        listener = stack.enter_context(_bind_port(settings, token))
        weights_token = token or _issue_weights_token(listener, stack, settings)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verl-like-merged-")))
        source = model_source(resolve_whole_model(config, scratch)).pinned()

        resources = stack.enter_context(closing(ClusterResources(config)))
        max_model_len = min(filter(None, (settings.max_length, config.rollout.max_model_len, source.max_positions())))
        shape = pool_shape(config, "rollout", resources.platform)
        check_source(source, "lm")
        source = untie_stored_head(source)
        spec = build_rollout_spec(config, source, resources.platform, shape, max_model_len)
        tokenizer = source.tokenizer(config.model.custom_chat_template)
        template = ChatTemplate(tokenizer, config.data.apply_chat_template_kwargs, eos_ids=source.stop_ids(tokenizer))
        pool = resources.pool("rollout")
        stack.enter_context(stop.listening())  # Only now, since Ray sets handlers of its own.
        upload_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verl-like-weights-")))
        fleet = ReplicaFleet("server", pool, spec)
        fleet.start()
        model = ServedModel(fleet, template, upload_dir, config)
        pool.run(model.start())

        server = uvicorn.Server(
            uvicorn.Config(
                build_app(model, settings, token=token, weights_token=weights_token),
                log_level="warning",
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
            )
        )
        # Uvicorn takes the signals while it serves, and then raises them again.
        stop.arm(lambda: setattr(server, "should_exit", True))
        pool.run(_run_server(server, listener, model))
    if stop.signal:
        raise Interrupted(stop.signal)


async def _run_server(server: uvicorn.Server, listener: socket.socket, model: ServedModel) -> None:
    """Accept requests and restart lost engines, until the server exits or a worker is lost."""
    listener.listen()
    logger.info("Serving %s at %s", model.name, get_url(listener))
    server_task = asyncio.create_task(server.serve([listener]))
    supervisor_task = asyncio.create_task(model.supervise_engines())
    try:
        done, _ = await asyncio.wait([server_task, supervisor_task], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        supervisor_task.cancel()


def _issue_weights_token(listener: socket.socket, stack: ExitStack, settings: ServeConfig) -> str:
    """Create a token for weight updates, in a file that only this user can read and that lasts as long as `stack`.

    A server with no token of its own still needs this one, since other users of the machine reach loopback too.
    """
    try:
        file = get_token_path(*listener.getsockname()[:2])
        token = stack.enter_context(issue_token(file))
    except (OSError, RuntimeError) as error:  # No home directory, or none that can be written.
        logger.warning("Nobody can update the weights (%s). To allow it, set %s.", error, settings.api_key_env)
        return secrets.token_urlsafe(32)
    logger.info("Weight updates need the token in %s. Your own trainer finds it there.", file)
    return token


def _bind_port(settings: ServeConfig, token: str) -> socket.socket:
    """Bind the server's port, which refuses connections until the socket listens.

    This comes before the model loads, so that a port that is in use is reported at once.
    """
    try:
        listener = bind_socket(settings.host, settings.port)
    except OSError as error:
        raise ConfigError(f"Cannot listen on serve.host={settings.host} serve.port={settings.port}: {error}.") from None
    if not token and not is_loopback(listener.getsockname()[0]):
        listener.close()
        raise ConfigError(
            f"serve.host={settings.host} is open to other machines, so it needs a token. Put a long random one in "
            f"the environment variable {settings.api_key_env}, here and for the trainer."
        )
    return listener
