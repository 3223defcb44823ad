"""Weight sync for disaggregated rollout, from every rank of the trainer's pool to every rank of another pool.

Every trainer rank sees the whole stream, and so cuts it into the same buckets. The ranks take turns to fill and send
one, and go on gathering while it travels. Buckets are numbered from the first update on, and an empty one ends an
update.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import Protocol

import torch
from torch import Tensor

from verl_like.rollout.transports.buckets import Bucket, BucketPacker, WeightStream


class WeightReceiver(Protocol):
    """One rank's end of the transport, in the engines' pool."""

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Yield one whole update. A tensor is valid only until the next is asked for."""


class WeightSender(ABC):
    """One rank's end of the transport, in the trainer's pool."""

    sends_references = False  # Whether the receivers can read this rank's shared weights where they are.

    def __init__(self, rank: int, num_senders: int) -> None:
        self._rank, self._num_senders = rank, num_senders
        self._bucket_numbers = count()
        # A rank fills one buffer while its other one is sent. Of several ranks, one fills while the others send.
        self._num_buffers = 2 if num_senders == 1 else 1

    def send(self, weights: WeightStream, bucket_bytes: int, dtype: torch.dtype) -> None:
        """Send this rank's share of one update.

        After an error it still consumes the stream, whose collectives the trainer's other ranks are in.
        """
        packer = BucketPacker(weights, bucket_bytes, dtype, by_reference=self.sends_references)
        try:
            self._start_update()
            for number in self._bucket_numbers:
                num_bytes = packer.next_buffer_bytes()
                if number % self._num_senders != self._rank:
                    packer.skip()
                elif num_bytes:
                    self._send_bucket(number, packer.fill(self._get_free_buffer(num_bytes)))
                else:
                    self._send_bucket(number, Bucket(torch.empty(0, dtype=torch.uint8)))
                if not num_bytes:
                    break
            self._finish_update()
        except Exception:
            packer.drain()
            raise

    @abstractmethod
    def _start_update(self) -> None:
        """Prepare for an update. The receivers have finished with the last."""

    @abstractmethod
    def _get_free_buffer(self, num_bytes: int) -> Tensor:
        """Wait for a buffer of at least this size that is no longer being sent."""

    @abstractmethod
    def _send_bucket(self, number: int, bucket: Bucket) -> None:
        """Start to send a bucket that is empty, or else is in the last free buffer."""

    @abstractmethod
    def _finish_update(self) -> None:
        """Wait until every bucket has been sent."""
