"""Finding what the prompts of a run have in common, for a model card that shows no row's own text.

Text counts as part of the prompt's template if the config gives it, or if enough different questions share it. What a
few rows share may be one customer's record.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from verl_like.chat.messages import IMAGE_TAG, Messages
from verl_like.chat.template import encode_plain_text
from verl_like.checkpoint.lineage import PromptNote, TrainingPrompt
from verl_like.config import Config
from verl_like.config.algorithms import builtin_algorithm
from verl_like.config.files.trees import iter_leaves
from verl_like.config.provenance import provenance_of
from verl_like.config.secrets import is_secret
from verl_like.config.sections.data import is_supervised
from verl_like.data.rows import Row
from verl_like.prefix import common_prefix_length
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.metrics import to_jsonable

T = TypeVar("T")

# How many different questions must share a part before it is shown.
_MIN_FOR_SYSTEM_PROMPT, _MIN_FOR_TURNS, _MIN_FOR_USER_TEXT = 4, 8, 32
_MAX_PART_BYTES = 2**16
_MAX_USER_TEXT_CHARACTERS = 1000  # More is a document that the questions are about, and no instruction.
_SHOWN_KEYS = (
    *("data.system_prompt", "data.instruction", "data.apply_chat_template_kwargs", "data.mm_processor_kwargs"),
    "rollout.stop",
)
_SYSTEM_ROLES = ("system", "developer")
# Only whole sentences, lines and labels are a template's, since questions may all begin with "What is". The escapes
# are the punctuation of Chinese and Japanese.
_WHOLE_OPENING = re.compile(r"(?s).*(?:\n|[.:?!]\s|[\u3002\uff1a\uff1f\uff01])\s*")
_CLOSING_START = re.compile(r"\s*\n|\s+(?=[A-Z])|(?<=[.?!])\s|(?<=[\u3002\uff1f\uff01]).")


class _Shared(Generic[T]):
    """What all of a series of values have in common, where `intersect` gives that for two that differ."""

    def __init__(self, empty: T, intersect: Callable[[T, T], T] | None = None) -> None:
        self.value, self.varies = empty, False
        self._intersect = intersect or (lambda *_: empty)
        self._is_first = True

    def add(self, value: T) -> None:
        if self._is_first:
            self.value, self._is_first = value, False
        elif value != self.value:
            self.value, self.varies = self._intersect(self.value, value), True


class PromptSurvey:
    """Takes the training rows one by one, and then gives their `TrainingPrompt`."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._config, self._inputs = config, inputs
        self._has_template = bool(inputs.tokenizer.chat_template)
        self._questions: set[tuple[Any, ...]] = set()  # Only as many as decide what is shown.
        self._num_rows_by_is_chat = Counter[bool]()
        self._has_images = False
        self._system, self._turns, self._trailing = (_Shared[Messages]([]) for _ in range(3))
        self._opening, self._reversed_closing = _Shared("", _intersect_starts), _Shared("", _intersect_starts)
        self._tools = _Shared[list[Any]]([])
        self._options = _Shared[dict[str, Any]]({}, _intersect_options)
        self._notes: dict[PromptNote, bool] = {}

    def add(self, row: Row) -> None:
        """Take one more row."""
        messages, supervision = row.messages, row.supervision
        last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
        if last is None:
            self._notes["several_formats"] = True
            return
        num_system = next(index for index, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES)
        text, images = messages[last]["content"], messages[last].get("images", ())
        is_completion = supervision and isinstance(supervision.responses[0], str) and not supervision.is_chat
        is_plain = not self._has_template or (is_completion and is_supervised(self._config.data))
        self._num_rows_by_is_chat[not is_plain] += 1
        self._has_images |= bool(images)
        if len(self._questions) < _MIN_FOR_USER_TEXT:
            self._questions.add((text, *(image.key for image in images)))
        self._system.add(messages[:num_system])
        self._turns.add(messages[num_system:last])
        self._trailing.add(messages[last + 1 :])
        self._opening.add(text)
        self._reversed_closing.add(text[::-1])
        self._tools.add(list(self._inputs.agents.get_tool_schemas(row)))
        self._options.add(dict(row.template_options))

    def build_prompt(self) -> TrainingPrompt | None:
        """Return what may be shown of the rows so far, or None if there were none."""
        if not self._questions:
            return None
        config, template = self._config, self._inputs.template
        [(is_chat, _), *other_formats] = self._num_rows_by_is_chat.most_common()
        system = self._system.value
        is_configured = [each["content"] for each in system] == [config.data.system_prompt]
        system = self._show(system, 1 if is_configured else _MIN_FOR_SYSTEM_PROMPT)
        turns, trailing = (self._show(part.value, _MIN_FOR_TURNS) for part in (self._turns, self._trailing))
        has_own_tools = bool(self._inputs.agents.toolbox.tools)
        tools = self._show(self._tools.value, 1 if has_own_tools else _MIN_FOR_SYSTEM_PROMPT)
        options = self._show_options(config.data.apply_chat_template_kwargs, 1)
        options |= self._show_options(self._options.value, _MIN_FOR_SYSTEM_PROMPT)
        if not trailing:
            options.pop("continue_final_message", None)
        before, after, takes_text = self._split_user_text()
        processor_kwargs = self._show_options(config.data.mm_processor_kwargs, 1)
        notes: dict[PromptNote, bool] = {
            "several_system_prompts": self._system.varies,
            "earlier_turns": self._turns.varies or self._trailing.varies,
            "several_formats": bool(other_formats),
            "several_options": self._tools.varies or self._options.varies,
            "own_prompts": self._inputs.agents.writes_own_prompts or not builtin_algorithm(config),
        }
        [probe] = template.dialect.adapt([{"role": "user", "content": "a"}]) if is_chat else [{"content": "a"}]
        return TrainingPrompt(
            is_chat=is_chat,
            leading_messages=to_jsonable(template.dialect.adapt([*system, *turns])) if is_chat else [],
            before=before,
            after=after,
            trailing_messages=to_jsonable(template.dialect.adapt(trailing)) if is_chat else [],
            takes_text=takes_text,
            has_images=self._has_images,
            has_content_parts=not isinstance(probe["content"], str),
            tools=to_jsonable(tools),
            template_kwargs=to_jsonable(options),
            processor_kwargs=to_jsonable(processor_kwargs),
            start_ids=None if is_chat else _find_start_ids(template.tokenizer),
            max_new_tokens=self._find_response_length(),
            stop=self._show(list(config.rollout.stop), 1),
            notes=[note for note, holds in (notes | self._notes).items() if holds],
        )

    def _find_response_length(self) -> int:
        """The limit under which responses were sampled, or else the length of the longest supervised sequence."""
        data = self._config.data
        return self._inputs.longest_sequence if is_supervised(data) else data.max_response_length

    def _split_user_text(self) -> tuple[str, str, bool]:
        """Return the fixed text before and after a row's own, and whether the rows have any text of their own."""
        opening, closing = self._opening.value, self._reversed_closing.value[::-1]
        if not self._opening.varies and self._show_user_text(opening):
            return opening, "", False
        sentences, start = _WHOLE_OPENING.match(opening), _CLOSING_START.search(closing)
        before = self._show_user_text(sentences[0]) if sentences else ""
        after = self._find_instruction(closing)
        if start and len(closing) - start.start() > len(after) and self._opening.varies:
            after = self._show_user_text(closing[start.start() :]) or after
        if self._has_images:  # Where the images stand is no row's secret.
            before = max(before, _match_images(opening), key=len)
            rest = closing.removesuffix(after).removeprefix("" if self._opening.varies else before)
            after = _match_images(rest[::-1], IMAGE_TAG[::-1])[::-1] + after
            before = before if IMAGE_TAG in before + after else IMAGE_TAG + before
        return before, after, True

    def _find_instruction(self, closing: str) -> str:
        """Return `data.instruction` as it ends every question, with the space that was put before it."""
        instruction = self._config.data.instruction or ""
        added = instruction if instruction[:1].isspace() else f" {instruction}"
        return self._show(added, 1) if instruction and closing.endswith(added) else ""

    def _show_user_text(self, text: str) -> str:
        if len(text) > _MAX_USER_TEXT_CHARACTERS:
            self._notes["withheld"] = True
            return ""
        return self._show(text, _MIN_FOR_USER_TEXT)

    def _show_options(self, options: dict[str, Any], min_questions: int) -> dict[str, Any]:
        shown = (self._show({name: value}, min_questions) for name, value in options.items())
        return {name: value for option in shown for name, value in option.items()}

    def _show(self, part: Any, min_questions: int) -> Any:
        """Return a part that all rows share if it may be published, and else an empty one."""
        if part and (len(self._questions) < min_questions or not self._is_publishable(part)):
            self._notes["withheld"] = True
            return type(part)()
        return part

    def _is_publishable(self, part: Any) -> bool:
        """Whether a part is JSON of a moderate size, with no image, no secret and no value from the environment."""
        try:
            if len(json.dumps(part, ensure_ascii=False).encode()) > _MAX_PART_BYTES:
                return False
        except (TypeError, ValueError):
            return False
        private = [
            each.value
            for path, each in provenance_of(self._config).private.items()
            if ".".join(map(str, path[:2])) in _SHOWN_KEYS
        ]
        return not any(
            is_secret(path if isinstance(part, dict) else (), value)
            or any(isinstance(text, str) and text and text in str(value) for text in private)
            for path, value in iter_leaves(part)
        )


def _intersect_starts(shared: str, text: str) -> str:
    return shared if text.startswith(shared) else shared[: common_prefix_length(shared, text)]


def _intersect_options(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in first.items() if name in second and second[name] == value}


def _match_images(text: str, tag: str = IMAGE_TAG) -> str:
    """Return the image tags with which a text begins, and the space around them."""
    match = re.match(rf"(?:\s*{tag})+\s*", text)
    return match[0] if match else ""


def _find_start_ids(tokenizer: Any) -> list[int] | None:
    """Return the ids that training puts before plain text, or None if calling the tokenizer gives the same."""
    [trained] = encode_plain_text(tokenizer, ["a"])["input_ids"]
    if trained == tokenizer.encode("a"):
        return None
    return list(trained[: len(trained) - len(tokenizer.encode("a", add_special_tokens=False))])
