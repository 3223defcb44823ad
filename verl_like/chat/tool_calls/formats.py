"""The built-in tool-call formats, by the names that `rollout.multi_turn.format` takes."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from verl_like.chat.tool_calls import channels, xml_calls
from verl_like.chat.tool_calls.blocks import BlockFormat, ReadBlock
from verl_like.chat.tool_calls.call import ToolCall, ToolFormat
from verl_like.chat.tool_calls.json_calls import (
    read_deepseek_calls,
    read_json_calls,
    read_kimi_calls,
    read_mistral_calls,
)
from verl_like.chat.tool_calls.literal_calls import read_gemma_calls, read_python_calls

_ANSWER_START = r"(?:\A|(?<=</think>))"


def _between(opening: str, closing: str, read_block: ReadBlock) -> BlockFormat:
    return BlockFormat(re.escape(opening), re.escape(closing), read_block)


def _read_qwen_calls(block: str) -> Iterable[ToolCall]:
    """Read either of Qwen3's forms: the tags of Qwen3-Coder, or Hermes' JSON."""
    return xml_calls.QWEN.read_calls(block) if block.lstrip().startswith("<") else read_json_calls(block)


def _read_llama_calls(block: str) -> Iterable[ToolCall]:
    """Read JSON calls, or one to a built-in tool of Llama 3.1, which is `name.call(key="value")`."""
    if re.match(r"\s*+\w++\.call\(", block):
        return (replace(call, name=call.name.removesuffix(".call")) for call in read_python_calls(block))
    return read_json_calls(block)


_QWEN = _between("<tool_call>", "</tool_call>", _read_qwen_calls)
_DEEPSEEK = BlockFormat("<｜tool▁calls▁begin｜>|(?=<｜tool▁call▁begin｜>)", "<｜tool▁calls▁end｜>", read_deepseek_calls)

# Detection takes the first that reads the template's calls, so a narrow format comes before one that includes it.
FORMATS: dict[str, ToolFormat] = {
    "hermes": _between("<tool_call>", "</tool_call>", read_json_calls),
    "qwen3_coder": _QWEN,
    "qwen3": _QWEN,
    "llama3_json": BlockFormat(
        rf'<\|python_tag\|>|(?:{_ANSWER_START}|<\|python_(?:start|end)\|>)(?=\s*+\[?\s*+\{{\s*+"(?:name|type)")',
        r"<\|python_end\|>",
        _read_llama_calls,
    ),
    "mistral": BlockFormat(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", read_mistral_calls),
    "glm": _between("<tool_call>", "</tool_call>", xml_calls.GLM.read_calls),
    "gemma4": _between("<|tool_call>", "<tool_call|>", partial(read_gemma_calls, delimiter='<|"|>')),
    "functiongemma": _between(
        "<start_function_call>", "<end_function_call>", partial(read_gemma_calls, delimiter="<escape>")
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v4": BlockFormat(
        r"<｜DSML｜ ?\w*calls>|(?=<｜DSML｜ ?invoke)", r"</｜DSML｜ ?\w*calls>", xml_calls.DSML.read_calls
    ),
    "gpt-oss": channels.HARMONY,
    "kimi": _between("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", read_kimi_calls),
    "minimax": _between("<minimax:tool_call>", "</minimax:tool_call>", xml_calls.INVOKE.read_calls),
    "seed": _between("<seed:tool_call>", "</seed:tool_call>", xml_calls.SEED.read_calls),
    "lfm2": _between("<|tool_call_start|>", "<|tool_call_end|>", read_python_calls),
    "lfm2_unescaped": _between(
        "<|tool_call_start|>", "<|tool_call_end|>", partial(read_python_calls, has_escapes=False)
    ),
    "olmo3": _between("<function_calls>", "</function_calls>", read_python_calls),
    "pythonic": BlockFormat(
        rf"(?:{_ANSWER_START}|<\|python_(?:tag|start)\|>)(?=\s*+\[[\w.-]++\()", r"<\|python_end\|>", read_python_calls
    ),
    "muse": channels.MUSE,
    "inkling": channels.INKLING,
}
