"""When two prompts count as the same one, for splitting a dataset and for counting what its splits share."""

import hashlib
import unicodedata
from collections.abc import Iterable
from typing import Any

from verl_like.chat.messages import Messages, as_messages
from verl_like.config.sections.agents import SINGLE_TURN, TOOL_AGENT
from verl_like.data.formats.conversations import parse_prompt
from verl_like.data.formats.values import Record


def digest_prompt(prompt: str | Messages, others: Iterable[Any] = ()) -> bytes:
    """Digest a prompt's messages, ignoring letter case, runs of white space, and how accents are encoded.

    Plain text is one message of the user's. `others` are what else tells prompts apart, such as their images.
    """
    parts = [
        f"{message['role']} {_collapse_spaces(message['content'])}{message.get('tool_calls') or ''}"
        for message in as_messages(prompt)
    ]
    text = unicodedata.normalize("NFC", "\n".join(parts).casefold())
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12)
    for other in others:
        digest.update(f"\0{other!r}".encode(errors="surrogatepass"))
    return digest.digest()


def _collapse_spaces(text: str) -> str:
    is_collapsed = "  " not in text and text.isprintable()  # Far quicker than splitting it into words.
    return text.strip() if is_collapsed else " ".join(text.split())


def list_task_fields(agent: str | None, extra_info: Record) -> list[tuple[str, str]]:
    """List what tells apart the tasks of an environment, which may start them all with one prompt."""
    if agent in (None, SINGLE_TURN, TOOL_AGENT):
        return []
    numbering = ("split", "index", "prepared_split", "prepared_index")
    return sorted((str(name), repr(value)) for name, value in extra_info.items() if name not in numbering)


def digest_written_prompt(record: Record) -> bytes:
    """Digest the prompt of a row that is about to be written. Its images are told apart by their bytes or paths."""
    prompt, images = record.get("prompt"), record.get("images") or record.get("image")
    try:
        prompt = parse_prompt(prompt, "prompt")
    except ValueError:  # Its prompt is in another column, or training will say what is wrong with it.
        return digest_prompt("", [record])
    own_images = [message["images"] for message in as_messages(prompt) if "images" in message]
    task = list_task_fields(record.get("agent_name"), record["extra_info"])
    return digest_prompt(prompt, [*own_images, *([images] if images else []), *task])
