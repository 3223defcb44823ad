"""A few groups of a batch, token by token, for people to read."""

import json
from contextlib import suppress
from typing import Any

from tokenizers.decoders import DecodeStream

from verl_like.batch import Batch
from verl_like.chat.template import ChatTemplate
from verl_like.tracking.metrics import to_jsonable

_GROUPS, _SAMPLES, _TOKENS = 4, 8, 6000
_FIRST, _LAST = 500, 250  # Tokens of a long answer.
_CHARACTERS = 4000
_FACTS = {"score": "score", "chosen": "chosen", "num_turns": "turns", "truncated": "cut off"}
_PER_TOKEN = {"rollout_log_probs": "log_probs", "advantages": "advantages"}


def excerpt(batch: Batch, template: ChatTemplate) -> list[dict[str, Any]]:
    groups, tokens = list[dict[str, Any]](), 0
    for rows in batch.rows_by("group")[:_GROUPS]:
        group = batch.select(rows[:_SAMPLES])
        tokens += int(group.lengths.clamp(max=_FIRST + _LAST).sum())
        if groups and tokens > _TOKENS:
            break
        truth = to_jsonable(group["gts"][0]) if "gts" in group else None
        groups.append(
            {
                "group": int(group["group"][0]),
                "prompt": _shortened(template.decode(group["prompt_ids"][0], special=True)),
                "truth": None if truth is None else _shortened(truth if isinstance(truth, str) else json.dumps(truth)),
                "samples": [_sample(group.select([row]), template) for row in range(len(group))],
            }
        )
    return groups


def as_rows(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a logger's table."""
    return [
        {"group": group["group"], "input": group["prompt"], "output": "".join(sample["tokens"])}
        | {"gts": group["truth"], "score": sample["facts"].get("score")}
        for group in groups
        for sample in group["samples"]
    ]


def _sample(one: Batch, template: ChatTemplate) -> dict[str, Any]:
    columns = {"tokens": _pieces(one["response_ids"].tolist(), template), "mask": one.mask.int().tolist()}
    for name, short in _PER_TOKEN.items():
        if name in one:
            columns[short] = to_jsonable([float(f"{value:.3g}") for value in one.masked(one[name]).tolist()])
    if (left_out := one.token_count - _FIRST - _LAST) > 0:
        gaps = {"tokens": f"\n[{left_out} tokens left out]\n"}
        columns = {name: [*each[:_FIRST], gaps.get(name, 0), *each[-_LAST:]] for name, each in columns.items()}
    facts = {label: to_jsonable(one[name][0]) for name, label in _FACTS.items() if name in one}
    return columns | {"facts": facts | {"tokens": one.token_count}}


def _pieces(token_ids: list[int], template: ChatTemplate) -> list[str]:
    """A character that takes several tokens goes to the last of them."""
    token_ids = template.to_model_token_ids(token_ids)
    if backend := getattr(template.tokenizer, "backend_tokenizer", None):
        stream = DecodeStream(skip_special_tokens=False)
        with suppress(Exception):  # Its only kind, raised if a token changes the text before it.
            return [stream.step(backend, token) or "" for token in token_ids]
    return [template.decode([token], special=True) for token in token_ids]


def _shortened(text: str) -> str:
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
