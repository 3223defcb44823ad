"""The short causal convolution of LFM2, which also comes before the scan in Mamba and in gated delta nets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from verl_like.models.recurrent.metadata import ScanMetadata
from verl_like.models.recurrent.recurrence import Recurrence
from verl_like.platforms.attention import select_shared
from verl_like.platforms.transfer import upload


@dataclass(frozen=True)
class CausalConv(Recurrence):
    """A depthwise causal convolution, with no activation. Its one input and its output are `[num_tokens, channels]`.

    The state is the latest inputs, `[(kernel_size - 1) * dilation, channels]`, in their own dtype.
    """

    weight: Tensor  # [channels, kernel_size]
    bias: Tensor | None = None
    dilation: int = 1

    @property
    def _history_length(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation

    def new_states(self, inputs: Sequence[Tensor], batch_size: int) -> Tensor:
        return inputs[0].new_zeros(batch_size, self._history_length, inputs[0].shape[1])

    def scan(
        self, inputs: Sequence[Tensor], metadata: ScanMetadata, initial_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        has_states = initial_states is not None
        states = self.new_states(inputs, 1) if initial_states is None else initial_states
        sources, output_index, state_index = metadata.plan(_plan_histories, self._history_length, has_states)
        extended = select_shared(torch.cat([inputs[0], states.flatten(0, 1)]), sources)
        outputs = self._convolve(extended).index_select(0, output_index)
        return outputs, extended[state_index] if has_states else None

    def step(self, inputs: Sequence[Tensor], states: Tensor) -> Tensor:
        extended = torch.cat([states, inputs[0][:, None]], 1)
        states.copy_(extended[:, 1:])
        return self._convolve(extended)[:, 0]

    def map_weights(self, function: Callable[[Tensor], Tensor]) -> Recurrence:
        return replace(self, weight=function(self.weight), bias=None if self.bias is None else function(self.bias))

    def _convolve(self, extended: Tensor) -> Tensor:
        """Map `[..., history_length + n, channels]` to `[..., n, channels]`, summing in float32.

        Torch's own convolution wants the tokens last, and on many CPUs takes half precision one channel at a time.
        """
        length = extended.shape[-2] - self._history_length
        taps = self.weight.T.float().contiguous().unbind()
        total = extended.narrow(-2, 0, length) * taps[0]
        for index, tap in enumerate(taps[1:], 1):
            total = torch.addcmul(total, extended.narrow(-2, index * self.dilation, length), tap)
        return (total if self.bias is None else total + self.bias).to(extended.dtype)


def _plan_histories(metadata: ScanMetadata, history_length: int, has_states: bool) -> list[Tensor]:
    """Lay out an extended row, in which each segment comes after the `history_length` inputs that precede it.

    Returns its indices into the tokens followed by the initial states, each token's index in its convolution, and the
    indices in it of each segment's final state, `[num_segments, history_length]`.
    """
    sources, output_index, state_index = [], [], []
    offsets, start = np.arange(history_length), 0
    for number, (path, prefix_length) in enumerate(metadata.segments):
        initial_state = metadata.num_tokens + (number * history_length if has_states else 0) + offsets
        sources += [initial_state[prefix_length:], path[max(prefix_length - history_length, 0) :]]
        length = len(path) - prefix_length
        output_index.append(start + np.arange(length))
        state_index.append(start + length + offsets)
        start += history_length + length
    return upload([np.concatenate(sources), np.concatenate(output_index), np.stack(state_index)], metadata.device)
