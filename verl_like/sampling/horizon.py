"""The horizon of a run's schedules: the step at which it will end, which is before the planned one if its data ends."""

import math

from verl_like.sampling.state import StreamState


def estimate_last_step(
    state: StreamState, *, num_steps: int, total_steps: int, batch_size: int, is_filtered: bool
) -> float:
    """Return the step at which the run will end, given that `num_steps` steps have drawn their batches.

    A filter makes a step draw more than a batch. The data that is left is then divided by the mean draws of a step, so
    the fraction of the steps that is done equals the fraction of the data that is used. That is the one case in which
    the result is a float. It depends only on saved state, and not on which groups are in flight.
    """
    num_left, num_drawn = state.num_left, state.num_draws + state.num_consumed
    if num_left is None:
        return total_steps
    if is_filtered and num_steps and num_drawn > num_steps * batch_size:
        return min(total_steps, num_steps + num_left * num_steps / num_drawn)
    num_epochs, num_left_in_epoch = divmod(num_left, state.order.epoch_size)
    steps_per_epoch = math.ceil(state.order.epoch_size / batch_size)
    return min(total_steps, num_steps + num_epochs * steps_per_epoch + math.ceil(num_left_in_epoch / batch_size))
