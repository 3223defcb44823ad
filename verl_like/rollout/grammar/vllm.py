"""The logits processor that masks constrained requests in vLLM's workers.

vLLM's own structured outputs cannot resume a partial rollout, end only at the tokenizer's EOS, and need the tokenizer
from the start, which every unconstrained run would then load.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from verl_like.chat.constraints import Constraint
from verl_like.rollout.grammar.matcher import GrammarCompiler, GrammarMatcher, mask_rows
from verl_like.rollout.requests import SamplingParams

_ARGUMENT = "verl_like_constraint"


def build_extra_args(prompt_ids: Sequence[int], params: SamplingParams) -> dict[str, Any] | None:
    """Return the `extra_args` of vLLM's sampling parameters that carry a request's constraint to the processor."""
    if not params.constraint:
        return None
    return {_ARGUMENT: [params.constraint.kind, params.constraint.text, len(prompt_ids) - params.resumed_tokens]}


@dataclass
class _Response:
    matcher: GrammarMatcher
    position: int  # In the sequence, of the first token that the matcher has not read.


class GrammarLogitsProcessor:
    """A logits processor of vLLM's model runner. `read_tokens(slot, start, stop)` gives a request's token ids."""

    def __init__(self, compiler: GrammarCompiler, read_tokens: Callable[[int, int, int], list[int]]) -> None:
        self._compiler, self._read_tokens = compiler, read_tokens
        self._responses: dict[int, _Response] = {}  # By slot. A preempted request is added again.

    def add_request(self, slot: int, sampling_params: Any) -> bool:
        """Give a slot to a new request, and return whether its logits will be masked."""
        self._responses.pop(slot, None)
        if argument := (sampling_params.extra_args or {}).get(_ARGUMENT):
            kind, text, start = argument
            matcher = self._compiler.start(Constraint(kind, text), sampling_params.stop_token_ids, ())
            self._responses[slot] = _Response(matcher, start)
        return slot in self._responses

    def apply_staged_writes(self) -> None:
        """Do nothing: no state is on the device."""

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        """Mask `[num_rows, vocab_size]` logits. A request has one row, and one more for each token of its draft."""
        if not self._responses or self._responses.keys().isdisjoint(context.idx_mapping_np.tolist()):
            return logits
        positions, input_ids = context.pos.tolist(), context.input_ids.tolist()
        rows_by_slot: dict[int, list[int]] = {}
        for row, slot in enumerate(context.expanded_idx_mapping.tolist()):
            rows_by_slot.setdefault(slot, []).append(row)
        masks: dict[int, np.ndarray] = {}
        for slot, rows in rows_by_slot.items():
            if response := self._responses.get(slot):
                last_token, *draft = (input_ids[row] for row in rows)
                self._catch_up(slot, response, positions[rows[0]], last_token)
                masks.update(zip(rows, response.matcher.compute_masks(draft), strict=True))
        mask_rows(logits, masks)
        return logits

    def _catch_up(self, slot: int, response: _Response, last_position: int, last_token: int) -> None:
        """Read the tokens up to the last. There are several after a resume, a preemption or an accepted draft."""
        if last_position > response.position:
            response.matcher.advance(self._read_tokens(slot, response.position, last_position))
        if last_position >= response.position:  # Or else it is one of the prompt's.
            response.matcher.advance([last_token])
            response.position = last_position + 1
