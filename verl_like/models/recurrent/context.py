"""The metadata of the forward pass that is running, for mixers. Some families pass no keyword arguments to them."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from torch import Tensor

from verl_like.models.recurrent.recurrence import Recurrence, RecurrentMetadata

_CURRENT = ContextVar[RecurrentMetadata | None]("recurrent_metadata", default=None)


class RecurrentContext:
    """Within this block, mixers run over the tokens of one pass. It can be entered again, as a recomputation is."""

    def __init__(self, metadata: RecurrentMetadata | None) -> None:
        self._metadata = metadata

    def __enter__(self) -> None:
        self._token = _CURRENT.set(self._metadata)

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)


def capture_for_recomputation() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for `torch.utils.checkpoint`, with which a recomputed mixer sees its own pass again."""
    return nullcontext(), RecurrentContext(_CURRENT.get())


def recur(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    """Run a recurrence over the tokens of the current pass."""
    if (metadata := _CURRENT.get()) is None:
        raise RuntimeError("a mixer that was adapted to packed rows ran outside `compute_hidden_states`")
    return metadata.recur(recurrence, *inputs)
