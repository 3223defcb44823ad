"""Mamba-1's selective scan, in which each entry of the state decays at its own rate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_like.models.recurrent.chunked import ChunkedRecurrence
from verl_like.models.recurrent.recurrence import Recurrence


@dataclass(frozen=True)
class SelectiveScan(ChunkedRecurrence):
    """`S = exp(dt * rates) * S + outer(dt * x, key)`, with the output `S @ query`. The paper calls these A, B and C.

    The inputs are x and dt, `[num_tokens, channels]`, and the query and the key, `[num_tokens, 1, state_size]`. The
    state is `[channels, state_size]`, in float32. The output has the shape and dtype of x.
    """

    rates: Tensor  # [channels, state_size], float32 and negative.

    def new_states(self, inputs: Sequence[Tensor], batch_size: int) -> Tensor:
        return inputs[0].new_zeros(batch_size, *self.rates.shape, dtype=torch.float32)

    def get_chunk_size(self, inputs: Sequence[Tensor]) -> int:
        return 16

    def count_intermediates(self, inputs: Sequence[Tensor]) -> int:
        return 4 * self.rates.numel()

    def prepare(self, *chunks: Tensor) -> Sequence[Tensor]:
        x, dt, query, key = chunks
        # No matmul does this, so all the chunks go from a state of zeros through their positions together.
        decays, writes = (dt[..., None] * self.rates).exp().unbind(1), ((dt * x)[..., None] * key).unbind(1)
        states = [writes[0]]
        for decay, write in zip(decays[1:], writes[1:], strict=True):
            states.append(torch.addcmul(write, decay, states[-1]))
        return torch.stack(states, 1), (dt.cumsum(1)[..., None] * self.rates).exp(), query

    def advance(self, states: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
        from_zeros, decay, query = terms
        every_state = torch.addcmul(from_zeros, decay, states[:, None])
        return (every_state @ query.mT)[..., 0], every_state[:, -1].clone()  # A view would keep all of them alive.

    def step(self, inputs: Sequence[Tensor], states: Tensor) -> Tensor:
        x, dt, query, key = (each.float() for each in inputs)
        states.mul_((dt[..., None] * self.rates).exp()).addcmul_((dt * x)[..., None], key)
        return (states @ query.mT)[..., 0].to(inputs[0].dtype)

    def map_weights(self, function: Callable[[Tensor], Tensor]) -> Recurrence:
        return SelectiveScan(function(self.rates))
