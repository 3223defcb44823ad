"""Finding the code in a response, and making a whole program of it."""

import re
import textwrap
from collections.abc import Iterator

from verl_like.rewards.answers.reasoning import cut_reasoning, strip_control_tokens
from verl_like.rewards.code.syntax import list_bound_names, try_parse

_OPENING_FENCE = re.compile(r"^[ \t]*+(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)[^`]*+$|(?<!`)(`{3,}+)(\w*+)\s*+$")
_PYTHON_TAGS = ("", "python", "python3", "py", "py3")
_STARTS_AS_CODE = re.compile(r"\n*(?:  |\t|(?:def|class|import|from) )")
_UNINDENTED_LINE = re.compile(r"\n(?=\S)")
_INDENT = "    "


def extract_program(response: str, prompt: str = "", entry_point: str | None = None) -> str | None:
    """Return a response's code as a program that parses, or None if it has none.

    With a `prompt`, code that does not define `entry_point` is the body of the prompt's last function.
    """
    code = find_last_block(cut_reasoning(response).replace("\r\n", "\n"))
    for text in dict.fromkeys((code, strip_control_tokens(code))):  # Code may hold a string such as "<s>".
        if not text.strip():
            return None
        program = textwrap.dedent(text) if text.lstrip("\n")[0].isspace() else text
        tree = try_parse(program)
        if tree and (not prompt or any(entry_point in list_bound_names(node) for node in tree.body)):
            return program
        if prompt and (completed := next(filter(try_parse, _complete(prompt, text)), None)):
            return completed
    return None


def find_last_block(text: str) -> str:
    """Return the last fenced block that is not marked as another language. It need not be closed.

    Text with no fence is all code.
    """
    blocks: list[tuple[str, list[str]]] = []  # Each with its language.
    before: list[str] = []
    fence = None
    for line in text.split("\n"):
        opening = _OPENING_FENCE.search(line)
        marker, language = (opening[1] or opening[3], (opening[2] or opening[4] or "").lower()) if opening else ("", "")
        if marker and (fence is None or (marker == fence and language and language in _PYTHON_TAGS)):
            blocks.append((language, []))
            fence = marker
        elif fence is None:
            if not blocks:
                before.append(line)
        elif line.lstrip().startswith(fence) or line.rstrip().endswith(fence):
            blocks[-1][1].append(line.partition(fence)[0])
            fence = None
        else:
            blocks[-1][1].append(line)
    # A lone fence after code closes a block that the prompt opened.
    if not blocks or (len(blocks) == 1 and fence and not blocks[0][0] and _STARTS_AS_CODE.match("\n".join(before))):
        return "\n".join(before)
    return next(("\n".join(lines) for language, lines in reversed(blocks) if language in _PYTHON_TAGS), "")


def _complete(prompt: str, body: str) -> Iterator[str]:
    """The ways in which a body may follow the prompt, the most literal first."""
    body = body.lstrip("\n")
    start = prompt.rstrip() + "\n"
    if body[0].isspace():
        yield start + body
    yield start + textwrap.indent(textwrap.dedent(body), _INDENT)
    yield start + _INDENT + body.lstrip()  # The first line has lost its indentation.
    if body[0].isspace():  # A base model writes on after the function, until it is cut off.
        yield start + _UNINDENTED_LINE.split(body)[0]
