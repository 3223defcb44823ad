"""Dynamic loss scaling, which keeps the gradients of a float16 backward pass from underflowing."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl_like.compat.torch import foreach_mul_, local_shard

Result = TypeVar("Result")
Backward = Callable[[Tensor], None]
"""Runs the backward pass of one micro-batch's loss."""

# All are powers of two, so that scaling rounds nothing.
_INITIAL_SCALE = 2.0**16
_MIN_SCALE = 2.0**-8
_MAX_SCALE = 2.0**24
_BACKOFF_FACTOR = 4
_GROWTH_FACTOR = 2
# GradScaler's 2,000 would outlast many an RL run. At worst, this repeats one mini-batch in a hundred.
_GROWTH_INTERVAL = 100


class LossScaler:
    """Scales the loss up for the backward pass, and the float32 gradients back down after it.

    Where `torch.amp.GradScaler` would skip the optimizer step after an overflow, this runs the mini-batch again at a
    lower scale. So no step is lost, and the optimizer sees only true gradients. All ranks have the same scale.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._params = [param for param in model.parameters() if param.requires_grad]
        self._device = device
        self._retries = 0
        # The scale, and the mini-batches since it last changed. As a tensor, a checkpoint fills it in place.
        self.state = torch.tensor([_INITIAL_SCALE, 0], dtype=torch.float64, device="cpu")

    def run(self, forward_backward: Callable[[Backward], Result]) -> Result:
        """Call `forward_backward` until the gradient that it adds is finite, and return its last result.

        If no scale would help, the gradient is left as it is for the optimizer to skip, and the scale does not change.
        """
        earlier_grads = self._take_grads()
        scale, steps_at_scale = self.state.tolist()
        while True:
            result, is_loss_finite, is_grad_finite = self._attempt(forward_backward, scale)
            if is_grad_finite or not is_loss_finite or scale <= _MIN_SCALE:
                break
            self._take_grads()
            scale, steps_at_scale = scale / _BACKOFF_FACTOR, 0
            self._retries += 1
        if grads := self._local_grads():
            foreach_mul_(grads, 1 / scale)
        for param, grad in earlier_grads:
            param.grad = grad if param.grad is None else grad.add_(param.grad)
        if is_grad_finite:
            self._update_state(scale, steps_at_scale + 1)
        return result

    def take_metrics(self) -> dict[str, float]:
        """Return the scale, and how many times an overflow has repeated a mini-batch since the last call."""
        retries, self._retries = self._retries, 0
        return {"loss_scale": self.state[0].item(), "overflow_retries": retries}

    def _attempt(self, forward_backward: Callable[[Backward], Result], scale: float) -> tuple[Result, bool, bool]:
        """Run the mini-batch once. Return its result, and whether the loss and the gradient are finite on all ranks."""
        sums = torch.zeros(2, device=self._device)  # A sum is finite only if all its terms are.

        def backward(loss: Tensor) -> None:
            sums[0].add_(loss.detach())
            (loss * scale).backward()

        result = forward_backward(backward)
        if grads := self._local_grads():
            sums[1].add_(torch.stack([grad.sum() for grad in grads]).sum())
        dist.all_reduce(sums)
        is_loss_finite, is_grad_finite = sums.isfinite().tolist()
        return result, is_loss_finite, is_grad_finite

    def _update_state(self, scale: float, steps_at_scale: float) -> None:
        if steps_at_scale >= _GROWTH_INTERVAL:
            scale, steps_at_scale = min(scale * _GROWTH_FACTOR, _MAX_SCALE), 0
        self.state.copy_(self.state.new_tensor([scale, steps_at_scale]))

    def _local_grads(self) -> list[Tensor]:
        return [local_shard(param.grad) for param in self._params if param.grad is not None]

    def _take_grads(self) -> list[tuple[Tensor, Tensor]]:
        """Detach the gradients from the parameters that have one, and return the pairs."""
        pairs: list[tuple[Tensor, Tensor]] = [(param, param.grad) for param in self._params if param.grad is not None]
        for param, _ in pairs:
            param.grad = None
        return pairs
