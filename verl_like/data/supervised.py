"""Tokenizing supervised data (completions, preference pairs, labels and demonstrations), with its loss masks."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from verl_like.chat.loss_mask import MaskedTokens, mask_assistant_turns, mask_completion, mask_conversation
from verl_like.chat.messages import Messages, as_messages, join_content
from verl_like.data.prompts import EncodedRow, Flaw, Prompt, PromptEncoder, RowLengths, compact_token_ids
from verl_like.data.rows import Row
from verl_like.errors import DataError

# A shorter row is quick to tokenize, and a template may leave much of it out, such as the reasoning of earlier turns.
_HUGE_ROW_CHARACTERS = 2**18


class SupervisedSequence(NamedTuple):
    """One sequence to train on: a prompt and a response."""

    token_ids: Sequence[int]  # [prompt_length + response_length]
    mask: bytes  # [response_length]: the loss mask, which is 1 on the assistant's tokens.
    label: bool  # Whether the response is desirable: the chosen one of a pair.

    @property
    def prompt_length(self) -> int:
        """The prompt's length in tokens, which is where the response starts."""
        return len(self.token_ids) - len(self.mask)


@dataclass(frozen=True, slots=True)
class SupervisedExample(Prompt):
    """A tokenized row of supervised data.

    It has two sequences if it is a preference pair, and may have several if the chat template rewrites earlier turns.
    """

    sequences: tuple[SupervisedSequence, ...]

    @property
    def longest_sequence(self) -> int:
        return max(len(sequence.token_ids) for sequence in self.sequences)


@dataclass(frozen=True, slots=True)
class DemonstrationPrompt(Prompt):
    """A prompt for self-distillation. The teacher's version of it also shows a demonstration."""

    teacher_ids: Sequence[int]


@dataclass(frozen=True)
class SupervisedEncoder(PromptEncoder):
    """Turns supervised rows into examples of at most data.max_length tokens."""

    for_reward_model: bool = False  # It generates nothing, and reads a conversation as the template renders it whole.

    @property
    def limit_description(self) -> str:
        return f"data.max_length={self.config.max_length}"

    def encode(self, rows: Sequence[Row]) -> list[EncodedRow]:
        return list(map(self._encode_row, rows))

    def measure(self, rows: Sequence[Row], safe_length: int) -> list[RowLengths]:
        return list(map(RowLengths.from_encoded, self.encode(rows)))

    def _encode_row(self, row: Row) -> EncodedRow:
        if self._is_far_too_long(row):
            return None, Flaw.OVERLONG
        sequences = self._build_sequences(row)
        is_overlong = any(len(sequence.token_ids) > self.config.max_length for sequence in sequences)
        if is_overlong:
            sequences = self._truncate_sequences(row, sequences)
        if not sequences:
            return None, Flaw.OVERLONG
        if self._is_pair(row) and sequences[0].token_ids == sequences[1].token_ids:
            return None, Flaw.IDENTICAL
        for sequence in sequences:
            self._check_in_vocabulary(row, sequence.token_ids)
        prompt_ids = sequences[0].token_ids[: sequences[0].prompt_length]
        return SupervisedExample(row, prompt_ids, tuple(sequences)), Flaw.OVERLONG if is_overlong else Flaw.NONE

    @staticmethod
    def _is_pair(row: Row) -> bool:
        return bool(row.supervision and len(row.supervision.responses) > 1)

    def _is_far_too_long(self, row: Row) -> bool:
        """Detect a huge row without tokenizing all of it. A row that is to be truncated does need all its tokens."""
        assert row.supervision
        config = self.config
        text = join_content(row.prompt) + max(map(join_content, row.supervision.responses), key=len)
        will_truncate = not config.filter_overlong_prompts and config.truncation != "error"
        if len(text) < _HUGE_ROW_CHARACTERS or will_truncate:
            return False
        text = self.template.escape_control_tokens(text)
        if self.template.abridge(text, config.max_length) == text:
            return False
        if not config.filter_overlong_prompts:
            raise DataError(
                f"{row.location}: it has {len(text):,} characters, and far more tokens than "
                f"{self.limit_description}. Raise that, or set data.filter_overlong_prompts=true or "
                "data.truncation=right."
            )
        return True

    def _build_sequences(self, row: Row) -> list[SupervisedSequence]:
        """Tokenize a row's responses. Each sequence ends at its last trained token."""
        assert row.supervision
        try:
            tokenized = [
                (token_ids, mask, label)
                for response, label in zip(row.supervision.responses, row.supervision.labels, strict=True)
                for token_ids, mask in self._tokenize_response(row, response)
            ]
        except ValueError as error:
            raise DataError(f"{row.location}: {error}") from None
        # Nothing predicts the first token, so it is never trained.
        if not all(any(mask[1:]) for _, mask, _ in tokenized):
            raise DataError(f"{row.location}: no token of the assistant's is left once it is rendered.")
        earliest_start = min(mask.index(1, 1) for _, mask, _ in tokenized)
        is_plain_text = isinstance(row.supervision.responses[0], str)

        sequences = []
        for token_ids, mask, label in tokenized:
            start = mask.index(1, 1)
            if self._is_pair(row):  # They must share a prompt, though a token may span its end in only one of them.
                mask[earliest_start:start] = [int(is_plain_text)] * (start - earliest_start)
                start = earliest_start
            end = len(mask) - mask[::-1].index(1)
            sequences.append(SupervisedSequence(compact_token_ids(token_ids[:end], row), bytes(mask[start:end]), label))
        return sequences

    def _tokenize_response(self, row: Row, response: str | Messages) -> list[MaskedTokens]:
        """Tokenize the row's prompt with one response, choosing how to compute the loss mask."""
        assert row.supervision
        template = self.template.with_options(row.template_options)
        if isinstance(response, str) and not (row.supervision.is_chat and template.tokenizer.chat_template):
            return [mask_completion(template, str(row.prompt), response)]
        turns = as_messages(response, "assistant")
        if self.for_reward_model:
            return [mask_conversation(template, row.messages, turns, row.tools)]
        sequences = mask_assistant_turns(template, row.messages, turns, row.tools)
        if not sequences:
            raise ValueError("every assistant's message of a response has weight 0, so there is nothing to train on.")
        if len(sequences) > 1 and self.config.kind != "completions":
            raise ValueError(
                f"its response has several assistant's turns, and {template.name} rewrites the earlier ones. A "
                "preference or a label is about one sequence. Move the earlier turns to the prompt, or set "
                "model.custom_chat_template to one that keeps them."
            )
        return sequences

    def _truncate_sequences(self, row: Row, sequences: list[SupervisedSequence]) -> list[SupervisedSequence]:
        """Truncate the sequences of an overlong row. Returns none if the row is dropped or has nothing left to train.

        `left` and `middle` remove tokens of the prompt first, and then of the response's end.
        """
        config = self.config
        longest = max(len(sequence.token_ids) for sequence in sequences)
        if config.filter_overlong_prompts:
            return []
        if config.truncation == "error" or row.images:
            remedy = ", since one with images cannot be cut" if row.images else " or data.truncation=right"
            raise DataError(
                f"{row.location}: it has {longest} tokens, more than {self.limit_description}. "
                f"Raise that, or set data.filter_overlong_prompts=true{remedy}."
            )
        are_independent = config.kind == "completions"  # Otherwise all keep the same prompt, or all are dropped.
        kept = []
        for sequence in sequences:
            excess = (len(sequence.token_ids) if are_independent else longest) - config.max_length
            num_removed = 0 if config.truncation == "right" else min(max(excess, 0), sequence.prompt_length - 1)
            prompt_length = sequence.prompt_length - num_removed
            head = prompt_length // 2 if config.truncation == "middle" else 0
            token_ids = [*sequence.token_ids[:head], *sequence.token_ids[head + num_removed :]][: config.max_length]
            mask = sequence.mask[: max(len(token_ids) - prompt_length, 0)]
            if any(mask):
                kept.append(SupervisedSequence(compact_token_ids(token_ids, row), mask, sequence.label))
        return kept if are_independent or len(kept) == len(sequences) else []


@dataclass(frozen=True)
class DemonstrationEncoder(PromptEncoder):
    """Turns rows into prompts for self-distillation, each with the teacher's version of it."""

    teacher_template: str = "{question} {demonstration}"  # The teacher's last message.

    @property
    def limit_description(self) -> str:
        return f"{super().limit_description} (or, with the demonstration, data.max_length={self.config.max_length})"

    def encode(self, rows: Sequence[Row]) -> list[EncodedRow]:
        teacher_prompts = self._tokenize(list(map(self._build_teacher_row, rows)), self.config.max_length)
        student_prompts = super().encode(rows)
        encoded: list[EncodedRow] = []
        for (prompt, flaw), (teacher_ids, length_text) in zip(student_prompts, teacher_prompts, strict=True):
            if prompt and len(teacher_ids) <= self.config.max_length:
                self._check_in_vocabulary(prompt.row, teacher_ids)
                encoded.append((DemonstrationPrompt(prompt.row, prompt.token_ids, array("q", teacher_ids)), flaw))
            elif prompt and not self.config.filter_overlong_prompts:
                raise DataError(
                    f"{prompt.row.location}: with its demonstration it has {length_text} tokens, more than "
                    f"data.max_length={self.config.max_length}. Raise that, or set data.filter_overlong_prompts=true."
                )
            else:
                encoded.append((None, Flaw.OVERLONG))
        return encoded

    def measure(self, rows: Sequence[Row], safe_length: int) -> list[RowLengths]:
        return list(map(RowLengths.from_encoded, self.encode(rows)))

    def _build_teacher_row(self, row: Row) -> Row:
        """Rewrite the last message of a row's prompt so that it shows the demonstration."""
        assert row.supervision
        values = {
            "{question}": row.question,
            "{demonstration}": self.template.escape_control_tokens(str(row.supervision.responses[0])),
        }
        # In one pass, so that a placeholder inside the question is left alone.
        text = re.sub("|".join(map(re.escape, values)), lambda match: values[match[0]], self.teacher_template)
        prompt = text if isinstance(row.prompt, str) else [*row.prompt[:-1], {**row.prompt[-1], "content": text}]
        return row._replace(prompt=prompt)
