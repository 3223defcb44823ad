"""Tool calls as chat templates write them, and small templates in the shape of the formats that TRL ships none of."""

import json
import re

import pytest

from tests.support import templates
from verl_like.chat.template import ChatTemplate
from verl_like.prefix import common_prefix_length

_EOS = "<|end|>"
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON
_COMMA = "{{ '' if loop.last else ', ' }}"
_NINE_CHARACTERS = "{{ raise_exception('a bad id') if ID | length != 9 }}"
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<escape>{{ v }}<escape>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def write(call, before="", after="", reply="<|tool|>{{ m.content }}<|end|>", macros=""):
    """Build a template from how it writes each call `c` with function `f`, what surrounds them, and a tool's reply."""
    return (
        macros + "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}" + reply + "{% else %}"
        "{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}{% if m.tool_calls %}" + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}" + after + "{% endif %}<|end|>"
        "{% endif %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )  # fmt: skip


def _mistral_reply(text):
    return _NINE_CHARACTERS.replace("ID", "m.tool_call_id") + f"[TOOL_RESULTS]{text}[/TOOL_RESULTS]"


# By a name of our own: the format that should be found, and the template.
SOURCES = {
    "mistral_list": (
        "mistral",
        write(
            _NINE_CHARACTERS.replace("ID", "c.id") + _OBJECT + ', "id": "{{ c.id }}"}' + _COMMA,
            *("[TOOL_CALLS] [", "]"),
            _mistral_reply('{"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}'),
        ),
    ),
    "mistral_call_id": (
        "mistral",
        write(
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON,
            reply=_mistral_reply("{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}"),
        ),
    ),
    "functiongemma": (
        "functiongemma",
        write(
            "<start_function_call>call:{{ f.name }}{{ value(f.arguments) }}<end_function_call>",
            reply="<start_function_response>response:{{ m.name }}{{ value({'value': m.content}) }}",
            macros=_GEMMA_VALUE,
        ),
    ),
    "deepseek_v3_2": (
        "deepseek_v4",
        write(
            '<｜DSML｜invoke name="{{ f.name }}">\n' + _EACH_ARGUMENT + '<｜DSML｜parameter name="{{ k }}" '
            'string="{{ (v is string) | tojson }}">' + _VALUE + "</｜DSML｜parameter>\n{% endfor %}</｜DSML｜invoke>\n",
            *("<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
        ),
    ),
    "kimi": (
        "kimi",
        write(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
            *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            "<|tool|>## Return of {{ m.tool_call_id }}\n{{ m.content }}<|end|>",
        ),
    ),
    "minimax": (
        "minimax",
        write(
            '<invoke name="{{ f.name }}">\n' + _EACH_ARGUMENT + '<parameter name="{{ k }}">' + _VALUE
            + "</parameter>\n{% endfor %}</invoke>\n",
            *("<minimax:tool_call>\n", "</minimax:tool_call>"),
        ),
    ),
    "seed": (
        "seed",
        write(
            "<seed:tool_call>\n<function={{ f.name }}>\n" + _EACH_ARGUMENT
            + "<parameter={{ k }}>{{ v }}</parameter>\n{% endfor %}</function>\n</seed:tool_call>"
        ),
    ),
    "pythonic": (
        "pythonic",
        write(
            "{{ f.name }}(" + _EACH_ARGUMENT + "{{ k }}={{ v | tojson }}" + _COMMA + "{% endfor %})" + _COMMA,
            *("<|python_start|>[", "]<|python_end|>"),
        ),
    ),
    "command_r": (
        "tagged_json",
        write(
            '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", "parameters": ' + _JSON + "}" + _COMMA,
            *("<|START_ACTION|>[\n", "\n]<|END_ACTION|>"),
        ),
    ),
    "functools": ("tagged_json", write(_OBJECT + "}" + _COMMA, "functools[", "]")),
    "functionary": ("tagged_json", write("<function={{ f.name }}>" + _JSON + "</function>")),
}  # fmt: skip

UNREADABLE = write("RUN {{ f.name }}\n" + _EACH_ARGUMENT + "{{ k }} := {{ v | tojson }}\n{% endfor %}OVER")


NAMES = [*templates.NAMES, *SOURCES]
QUESTION = {"role": "user", "content": "Look it up."}


def from_source(source):
    return ChatTemplate(templates.build_tokenizer(source, _EOS), {})


def load(name, **options):
    """Return one of TRL's templates or of ours, and the texts of its model's stop tokens."""
    if name in SOURCES:
        return from_source(SOURCES[name][1]), [_EOS]
    if not templates.NAMES:
        pytest.skip("TRL is not installed")
    return templates.template(name, **options), templates.stop_tokens(name)


def one_of_each(*names):
    """Every template's name, of which only these run without --exhaustive."""
    return [name if name in names else pytest.param(name, marks=pytest.mark.exhaustive) for name in NAMES]


def schema(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


class Oracle:
    """Renders with Transformers alone. It tries each form in which templates take a call, and none of our code."""

    def __init__(self, name, tools, **options):
        self.name, self.tools, self.options = name, tools, options
        self.template, self.stops = load(name, **options)
        self.writes_calls = any(self._accepts(as_json, blank) for as_json in (False, True) for blank in ("", None))

    def _accepts(self, as_json, blank):
        self._as_json, self._blank = as_json, blank
        return "xyzzy" in (self.render([QUESTION, self.turn([("f", {"text": "xyzzy"})])], False) or "")

    def render(self, messages, add_generation_prompt=True):
        """Return the text, or None if the template raises."""
        options = {"tools": self.tools, "add_generation_prompt": add_generation_prompt, **self.options}
        try:
            return self.template.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            return None

    def call_id(self, tool, number):
        return f"functions.{tool}:{number}" if self.name == "kimi" else f"c{number:08}"

    def turn(self, calls, first=0, content="", **fields):
        """Build the assistant's message for calls, each a name and arguments."""
        entries = [
            {
                "id": self.call_id(tool, number),
                "type": "function",
                "function": {"name": tool, "arguments": json.dumps(arguments) if self._as_json else arguments},
            }
            for number, (tool, arguments) in enumerate(calls, first)
        ]
        return {"role": "assistant", "content": content or self._blank, "tool_calls": entries, **fields}

    def generate(self, turn):
        """Return what the model would generate for a first turn, and its stop token. None if the template raises."""
        prompt, whole = self.render([QUESTION]), self.render([QUESTION, turn], False)
        if whole is None:
            return None
        pieces = [re.findall(r"<[^<>]*>|\[\w+\]|.", text, re.DOTALL) for text in (prompt, whole)]
        text = "".join(pieces[1][common_prefix_length(*pieces) :])
        if stop := re.search("|".join(map(re.escape, self.stops)), text):
            return text[: stop.start()], stop[0]
        return text, self.stops[-1]  # GLM's turn ends with the marker of the tool's.
