"""The reasoning in a response, and the control tokens with which each family of models marks it."""

import re

# Markers that are control tokens, in the formats of Harmony, Gemma, Mistral, Cohere, Inkling, Muse, Seed and Kimi.
_NATIVE_MARKERS = (
    r"(?P<open><\|channel\|>analysis[^\n]{0,80}?<\|message\|>|<\|channel>(?:thought)?|\[THINK\]|<\|START_THINKING\|>"
    r"|<\|content_thinking\|>| ?to=self<\|message\|>|<seed:think>|\u25c1think\u25b7)"
    r"|(?P<close><channel\|>|\[/THINK\]|<\|END_THINKING\|>|</seed:think>|\u25c1/think\u25b7)"
    # These start a message that is not reasoning, whatever came before it.
    r"|(?P<message><\|channel\|>(?:final|commentary)[^\n]{0,80}?<\|message\|>|<\|content_text\|>"
    r"| ?to=user<\|message\|>)"
    r"|(?P<header><\|start\|>assistant)"
)
_TAG = "(?:think|thinking|thought|reasoning)"
_NATIVE_MARKER = re.compile(_NATIVE_MARKERS)
_MARKER = re.compile(
    rf"{_NATIVE_MARKERS}|(?P<open_tag><{_TAG}>|<\|begin_of_thought\|>)|(?P<close_tag></{_TAG}>|<\|end_of_thought\|>)"
)
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]{2,64}>|<\w{2,64}\|>|</?s>|<(?:pad|unk|bos|eos|mask|(?:start|end)_of_\w+|[a-zA-Z_]{5,32}\d+)>"
)
_ANSWER_TOKENS = {"<|begin_of_box|>": "<answer>", "<|end_of_box|>": "</answer>"}  # GLM's.


def strip_reasoning(response: str) -> str:
    """Return what a response says outside its reasoning, without control tokens."""
    return strip_control_tokens(cut_reasoning(response))


def cut_reasoning(response: str) -> str:
    """Return what a response says outside its reasoning.

    Reasoning that is never closed runs to the end. Reasoning that is never opened was opened by the prompt.
    """
    parts: list[str] = []
    is_reasoning, position, num_settled = False, 0, 0
    for marker in _MARKER.finditer(response):
        if not is_reasoning:
            parts.append(response[position : marker.start()])
        position = marker.end()
        if marker.lastgroup in ("close", "close_tag") and not is_reasoning:
            del parts[num_settled:]
        if marker.lastgroup != "header":
            is_reasoning = marker.lastgroup in ("open", "open_tag")
            num_settled = len(parts)
    if not is_reasoning:
        parts.append(response[position:])
    return "\n".join(parts)


def strip_control_tokens(text: str) -> str:
    """Replace whatever looks like a tokenizer's control token by a line break."""
    return _CONTROL_TOKEN.sub(lambda token: _ANSWER_TOKENS.get(token[0], "\n"), text)


def to_think_tags(response: str) -> str:
    """Rewrite a model's own reasoning markers as <think> and </think>, which any other model can read."""
    is_reasoning = False

    def rewrite(marker: re.Match[str]) -> str:
        nonlocal is_reasoning
        if marker.lastgroup == "header":
            return ""
        was_reasoning, is_reasoning = is_reasoning, marker.lastgroup == "open"
        if is_reasoning:
            return "" if was_reasoning else "<think>"
        return "</think>" if was_reasoning or marker.lastgroup == "close" else ""

    return _NATIVE_MARKER.sub(rewrite, response)
