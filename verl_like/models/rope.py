"""RoPE whose frequencies depend on the sequence's length: LongRoPE and dynamic NTK scaling.

Transformers picks them by the highest position of a whole batch, and dynamic NTK also by earlier batches. Here each
sequence gets those that it would get alone in a freshly loaded model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def find_rope_switch(config: Any) -> int | None:
    """Return the longest sequence that keeps a model's original RoPE frequencies, or None if all sequences do."""
    text_config = config.get_text_config()
    parameters = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    switches = []
    for rope in by_layer_type or [parameters]:
        rope_type = rope.get("rope_type") or ""
        if rope_type == "longrope":
            switches.append(rope.get("original_max_position_embeddings") or text_config.max_position_embeddings)
        elif "dynamic" in rope_type:
            switches.append(text_config.max_position_embeddings)
    return min(switches, default=None)


def describe_rope_switch(config: Any, longest_sequence: float) -> str | None:
    """Say that sequences of up to this length do not all have the same RoPE frequencies, if that is so."""
    switch = find_rope_switch(config)
    return f"its RoPE changes for a sequence of over {switch} tokens" if switch and longest_sequence > switch else None


class PerSequenceRope:
    """Patches a model's rotary embeddings to compute each row of a padded batch by that row's own length."""

    def __init__(self, model: nn.Module) -> None:
        self._lengths: Sequence[int] | None = None
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and hasattr(module, "rope_type"):
                vars(module)["forward"] = partial(self._forward, module.forward)

    @contextmanager
    def with_lengths(self, lengths: Sequence[int]) -> Iterator[None]:
        """Give the rows' lengths until the block ends. Otherwise the batch is one row, as long as its positions."""
        self._lengths = lengths
        try:
            yield
        finally:
            self._lengths = None

    def _forward(self, original: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Map positions `[..., 1 or batch_size, width]` to cos and sin, or their complex form, `[batch_size, ...]`."""
        rows = []
        for index, length in enumerate(self._lengths or [int(position_ids.max()) + 1]):
            positions = position_ids.narrow(-2, index % position_ids.shape[-2], 1).clamp(max=length - 1)
            first = torch.zeros_like(positions[..., :1])
            original(x, first, *args, **kwargs)  # A short sequence makes dynamic NTK forget the last long one.
            # One more position tells the length, since a row's last token is not among the inputs.
            output = original(x, torch.cat([positions, first + length - 1], -1), *args, **kwargs)
            rows.append(output if isinstance(output, tuple) else (output,))
        parts = tuple(torch.cat(part)[:, :-1] for part in zip(*rows, strict=True))
        return parts if isinstance(output, tuple) else parts[0]
