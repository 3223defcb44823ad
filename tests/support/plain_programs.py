"""Programs for the tests that need no client library, so that their processes start quickly. Also a command."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path


def ask(base_url, api_key, *messages):
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]


def obedient(base_url, api_key, messages, seed):
    """Does what the policy's first turn says."""
    order = ask(base_url, api_key, *messages)["content"]
    actions = {
        "raise": lambda: 1 / 0,
        "exit": sys.exit,
        "die": lambda: os._exit(1),
        "hang": lambda: time.sleep(3600),
        "nan": lambda: float("nan"),
        "cancel": _cancel,
        "pid": os.getpid,
    }
    return actions.get(order, lambda: len(order))()


def _cancel():
    raise asyncio.CancelledError


async def blocking(base_url, api_key, messages, seed):
    """The same, with every episode on one event loop, which it blocks."""
    return obedient(base_url, api_key, messages, seed)


def silent():
    return 1.0


def two_turns(base_url, api_key, messages, ground_truth, extra_info, seed, result="score"):
    first = ask(base_url, api_key, *messages)
    ask(base_url, api_key, *messages, first, {"role": "user", "content": "why"})
    if result == "fragile":
        return 1 / (seed % 4)
    return {"score": {"score": seed % 5, "steps": 2}, "turns": {"score": seed % 5, "turn_rewards": [seed % 3, 0]}}.get(
        result
    )


def costly(base_url, api_key, messages, seed):
    for _ in range(1 + seed % 2):
        ask(base_url, api_key, *messages)
    return -1 - seed % 3


def needs_more(base_url, question):
    raise AssertionError


if __name__ == "__main__":
    prompt = {"role": "user", "content": sys.stdin.read()}
    assert os.environ["OPENAI_BASE_URL"] == os.environ["ANTHROPIC_BASE_URL"] + "/v1"
    order = ask(os.environ["OPENAI_BASE_URL"], os.environ["ANTHROPIC_API_KEY"], prompt)["content"]
    if order == "raise":
        sys.exit("it went wrong")
    if order.startswith("hang"):
        Path(order.split()[1]).write_text(str(subprocess.Popen(["sleep", "3600"], start_new_session=True).pid))
        time.sleep(3600)
    if len(sys.argv) > 1 and order != "forget":
        task = json.loads(Path(sys.argv[1]).read_text())
        result = {"score": task["extra_info"]["worth"], "names": sorted(task)}
        Path(sys.argv[2].removeprefix("out=")).write_text(json.dumps(result))
