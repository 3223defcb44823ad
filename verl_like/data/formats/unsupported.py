"""The columns to which verl or TRL give a meaning that they lack here. A row that fills one is refused."""

from verl_like.data.formats.values import Record, is_empty

_MEDIA = dict.fromkeys(("videos", "video", "audios", "audio"), "only text and images are supported")
_TOKENIZED = "rows are tokenized and masked here, from their text"
_PRECOMPUTED = "the reference's log-probs are computed here"
_TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks", "loss_mask", "seq_lengths")
_PAIR_TOKEN_COLUMNS = ("chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids")

# By data.kind: each column, and why it cannot be honoured.
_CAUSES = {
    "prompts": _MEDIA | {"environment": "agent_name is the column that chooses a row's environment"},
    "demonstrations": _MEDIA,
    "completions": _MEDIA
    | {"completions": "stepwise supervision is not supported"}
    | dict.fromkeys(_TOKEN_COLUMNS, _TOKENIZED),
    "pairs": _MEDIA
    | dict.fromkeys(_PAIR_TOKEN_COLUMNS, _TOKENIZED)
    | dict.fromkeys(("ref_chosen_logps", "ref_rejected_logps"), _PRECOMPUTED),
    "labels": _MEDIA | dict.fromkeys(("ref_logps", "ref_KL_logps"), _PRECOMPUTED),
}


def refuse_unsupported(record: Record, kind: str, named_columns: tuple[str | None, ...]) -> None:
    """Raise ValueError if the record fills such a column, unless a key has named it for another use."""
    causes = _CAUSES.get(kind, _CAUSES["prompts"])
    if causes.keys().isdisjoint(record):
        return
    found = [name for name in causes if name not in named_columns and _has_that_meaning(record, name)]
    if found:
        raise ValueError(
            f"it has {', '.join(found)}, but {causes[found[0]]}. To go on without, set "
            f"data.ignore_columns=[{','.join(found)}]."
        )


def _has_that_meaning(record: Record, column: str) -> bool:
    if is_empty(value := record.get(column)) or (isinstance(value, str) and value == "[]"):
        return False
    if column == "labels":  # They may be a row's topics.
        return isinstance(value, list) and isinstance(value[0], int | float)
    if column == "completions":
        return "labels" in record
    return column != "environment" or is_empty(record.get("agent_name"))
