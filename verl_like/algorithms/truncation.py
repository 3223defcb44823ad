"""Overlong filtering (DAPO, arXiv:2503.14476): leaving the samples that a length limit cut off out of the loss."""

import torch

from verl_like.batch import Batch


def mask_truncated(batch: Batch, whole_pairs: bool = False) -> Batch:
    """Return a shallow copy of the batch whose response mask lacks its truncated samples.

    An episode's branches are masked together, and with `whole_pairs` so are the two sides of a pair.
    """
    if "truncated" not in batch or not batch["truncated"].any():
        return batch
    units = batch["pair"] if whole_pairs else batch.episode_ids
    is_dropped = torch.isin(units, units[batch["truncated"]])
    columns = {name: batch[name] for name in batch.names}
    return Batch(columns | {"response_mask": batch.mask & ~batch.spread(is_dropped)})
