"""Running a command as an episode's agent, with the policy's address in its environment."""

import asyncio
import json
import os
import re
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_like.agents.user_code import kill_descendants
from verl_like.chat.messages import normalize_message
from verl_like.rpc.child_streams import StderrRelay, open_input
from verl_like.tracking.metrics import to_jsonable

_MAX_QUOTED_BYTES = 1000
_TASK_FILE, _RESULT_FILE = "{task_file}", "{result_file}"
_PLACEHOLDER = re.compile(r"\{(?:task|result)_file\}")


class CommandFailed(Exception):
    """A command ended with an error, or its result cannot be read."""


async def run_command(arguments: Sequence[str], *, base_url: str, api_key: str, **task: Any) -> Any:
    """Run the command with the last user message on its standard input, and return what it writes as its result.

    Only a command that names `{task_file}` or `{result_file}` learns of them. So an agent with a shell can neither
    find the ground truth nor write its own reward, unless it is told to.
    """
    environment = _build_environment(base_url, api_key)
    named = {match[0] for argument in arguments for match in _PLACEHOLDER.finditer(argument)}
    if not named:  # It then needs no room on the disk.
        return await _run_to_end(arguments, environment, task)
    with tempfile.TemporaryDirectory(prefix="verl-like-episode-", ignore_cleanup_errors=True) as name:
        files = {_TASK_FILE: Path(name, "task.json"), _RESULT_FILE: Path(name, "result.json")}
        if _TASK_FILE in named:
            files[_TASK_FILE].write_text(json.dumps(to_jsonable(task)))
        filled = [_PLACEHOLDER.sub(lambda match: str(files[match[0]]), argument) for argument in arguments]
        await _run_to_end(filled, environment, task)
        if _RESULT_FILE not in named:
            return None
        try:
            return json.loads(files[_RESULT_FILE].read_bytes())
        except (OSError, ValueError) as error:
            raise CommandFailed(f"the command must write JSON to its result file: {error}") from None


def _build_environment(base_url: str, api_key: str) -> dict[str, str]:
    """Point OpenAI's and Anthropic's clients, and LiteLLM, at the episode."""
    anthropic_url = base_url.removesuffix("/v1")
    inherited = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
    return inherited | {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), anthropic_url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), api_key),
    }


async def _run_to_end(arguments: Sequence[str], environment: dict[str, str], task: dict[str, Any]) -> None:
    """Run the process in this one's process group, so that it cannot outlive the run."""
    questions = [message for message in task["messages"] if message["role"] == "user"]
    prompt = normalize_message(questions[-1], "the prompt")["content"] if questions else ""
    relay = StderrRelay(_MAX_QUOTED_BYTES)
    with relay as stderr, open_input(prompt.encode(errors="replace")) as stdin:
        process = await asyncio.create_subprocess_exec(*arguments, stdin=stdin, stderr=stderr, env=environment)
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        kill_descendants(process.pid)
        with suppress(ProcessLookupError):
            process.kill()
        raise
    if status:
        ending = f"was killed by {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        printed = relay.read_tail().decode(errors="replace").strip() or "it printed no error"
        raise CommandFailed(f"the command {ending}: {printed}")
