"""Given answers as token ids, with a mask on those that the assistant wrote."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from verl_like.chat.images import Picture
from verl_like.chat.template import Messages, shared_length
from verl_like.data.prompts import Encoder, Fitted, Prompt, Size
from verl_like.data.rows import Row, text_of
from verl_like.errors import DataError

# Fewer are quick to tokenise, and a template may leave many of them out, as it does the reasoning of earlier turns.
_SUSPECT_CHARACTERS = 2**18


class Answer(NamedTuple):
    """A sequence to train on."""

    token_ids: Sequence[int]
    mask: bytes  # Of the last tokens, which follow its prompt.
    label: bool

    @property
    def start(self) -> int:
        return len(self.token_ids) - len(self.mask)


@dataclass(frozen=True, slots=True)
class Example(Prompt):
    answers: tuple[Answer, ...]

    @property
    def longest_sequence(self) -> int:
        return max(len(answer.token_ids) for answer in self.answers)


@dataclass(frozen=True, slots=True)
class Demonstrated(Prompt):
    teacher_ids: Sequence[int]


@dataclass
class _Text:
    text: str
    pictures: list[Picture] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class ExampleEncoder(Encoder):
    @property
    def limit(self) -> str:
        return f"data.max_length={self.config.max_length}"

    def fit(self, rows: Sequence[Row]) -> list[Fitted]:
        return list(map(self._example, rows))

    def sizes(self, rows: Sequence[Row], short: int) -> list[Size]:
        return list(map(Size.of, self.fit(rows)))

    def _example(self, row: Row) -> Fitted:
        assert row.given
        if self._is_far_too_long(row):
            return None, True
        try:
            labelled = zip(row.given.answers, row.given.labels, strict=True)
            found = [(*each, label) for answer, label in labelled for each in self._sequences(row, answer)]
        except ValueError as error:
            raise DataError(f"{row.place}: {error}") from None
        if not found or not all(any(mask[1:]) for _, mask, _ in found):
            raise DataError(f"{row.place}: no token of the assistant's is left once it is rendered.")
        starts = [mask.index(1, 1) for _, mask, _ in found]  # Nothing predicts the first token.
        if len(row.given.answers) > 1:  # A token may span the end of the prompt in only one of them.
            for (_, mask, _), start in zip(found, starts, strict=True):
                mask[min(starts) : start] = [1] * (start - min(starts))
            starts = [min(starts)] * len(found)
        answers = [
            Answer(array("q" if row.pictures else "i", ids[:end]), bytes(mask[start:end]), label)
            for (ids, mask, label), start in zip(found, starts, strict=True)
            for end in [len(mask) - mask[::-1].index(1)]
        ]
        if is_long := max(len(each.token_ids) for each in answers) > self.config.max_length:
            answers = self._shortened(row, answers)
        return (Example(row, answers[0].token_ids[: answers[0].start], tuple(answers)) if answers else None), is_long

    def _is_far_too_long(self, row: Row) -> bool:
        """Found without tokenising it all. A row that is to be cut needs all its tokens."""
        assert row.given
        config, text = self.config, text_of(row.prompt) + max(map(text_of, row.given.answers), key=len)
        if len(text) < _SUSPECT_CHARACTERS or not (config.filter_overlong_prompts or config.truncation == "error"):
            return False
        if self.template.abridged(text := self.template.as_data(text), config.max_length) == text:
            return False
        if not config.filter_overlong_prompts:
            raise DataError(
                f"{row.place}: it has {len(text):,} characters, and far more tokens than {self.limit}. Raise that, or "
                "set data.filter_overlong_prompts=true or data.truncation=right."
            )
        return True

    def _sequences(self, row: Row, answer: str | Messages) -> list[tuple[list[int], list[int]]]:
        assert row.given
        tokenizer = self.template.tokenizer
        if isinstance(answer, str) and not (row.given.is_chat and tokenizer.chat_template):
            end = "" if answer.endswith(tokenizer.eos_token or "") else tokenizer.eos_token
            text = f"{row.prompt}{answer}{end}"
            return [self.template.masked(text, [(len(row.prompt), len(text))], [], is_plain=True)]
        said = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        is_simple = row.given.is_transcript and not row.pictures and all(each.get("weight") != 0 for each in said)
        if is_simple and (marked := self.template.marked([*row.messages, *said], row.tools)):
            return [marked]
        return [self.template.masked(each.text, each.spans, each.pictures) for each in self._turns(row, said)]

    def _turns(self, row: Row, said: Messages) -> list[_Text]:
        """A turn is what rendering it adds to the prompt that would have asked for it.

        Where a template rewrites earlier turns, as by dropping their reasoning, a later turn starts another sequence.
        """
        messages, texts = [*row.messages, *said], list[_Text]()
        for at in range(len(row.messages), len(messages)):
            if messages[at]["role"] != "assistant" or messages[at].get("weight") == 0:
                continue
            before, _ = self.template.render(messages[:at], row.tools)
            through, pictures = self.template.render(messages[: at + 1], row.tools, add_generation_prompt=False)
            span, spans = (shared_length(before, through), len(through)), []
            if texts and through.startswith(texts[-1].text):
                spans = texts.pop().spans
            elif texts and self.config.kind != "completions":  # A preference is for one sequence.
                first = texts.pop()
                span = min(shared_length(first.text, through), first.spans[0][0]), len(through)
            texts.append(_Text(through, pictures, [*spans, span]))
        return texts

    def _shortened(self, row: Row, answers: list[Answer]) -> list[Answer]:
        """`left` and `middle` cut the prompt first. Nothing, if the row is dropped or no answer is left."""
        config, longest = self.config, max(len(each.token_ids) for each in answers)
        if config.filter_overlong_prompts:
            return []
        if config.truncation == "error" or row.pictures:
            remedy = ", since one with images cannot be cut" if row.pictures else " or data.truncation=right"
            raise DataError(
                f"{row.place}: it has {longest} tokens, more than {self.limit}. "
                f"Raise that, or set data.filter_overlong_prompts=true{remedy}."
            )
        kept = []
        for each in answers:
            excess = (len(each.token_ids) if config.kind == "completions" else longest) - config.max_length
            cut = 0 if config.truncation == "right" else min(max(excess, 0), each.start - 1)
            head, start = (each.start - cut) // 2 if config.truncation == "middle" else 0, each.start - cut
            ids = (each.token_ids[:head] + each.token_ids[head + cut :])[: config.max_length]  # type: ignore[operator]
            if any(mask := each.mask[: max(len(ids) - start, 0)]):
                kept.append(Answer(ids, mask, each.label))
        return kept if config.kind == "completions" or len(kept) == len(answers) else []


@dataclass(frozen=True)
class DemonstrationEncoder(Encoder):
    wording: str = "{question} {demonstration}"

    @property
    def limit(self) -> str:
        return f"{super().limit} (or, with the demonstration, data.max_length={self.config.max_length})"

    def fit(self, rows: Sequence[Row]) -> list[Fitted]:
        fitted: list[Fitted] = []
        shown = self(list(map(self._shown, rows)), self.config.max_length)
        for (prompt, is_long), (ids, count) in zip(super().fit(rows), shown, strict=True):
            if prompt and len(ids) <= self.config.max_length:
                fitted.append((Demonstrated(prompt.row, prompt.token_ids, array("q", ids)), is_long))
            elif prompt and not self.config.filter_overlong_prompts:
                raise DataError(
                    f"{prompt.row.place}: with its demonstration it has {count} tokens, more than data.max_length="
                    f"{self.config.max_length}. Raise that, or set data.filter_overlong_prompts=true."
                )
            else:
                fitted.append((None, True))
        return fitted

    def sizes(self, rows: Sequence[Row], short: int) -> list[Size]:
        return list(map(Size.of, self.fit(rows)))

    def _shown(self, row: Row) -> Row:
        assert row.given
        values = {"{question}": row.question, "{demonstration}": self.template.as_data(str(row.given.answers[0]))}
        text = re.sub("|".join(map(re.escape, values)), lambda found: values[found[0]], self.wording)
        shown = text if isinstance(row.prompt, str) else [*row.prompt[:-1], {**row.prompt[-1], "content": text}]
        return row._replace(prompt=shown)
