"""How fast each replica is, as its requests show, and so how long it would take over more of them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_PRIOR_REQUESTS = 2  # A replica's own throughput outweighs the fleet's after so many requests.
_SAME_SPEED = 1.15  # Replicas within this factor of the median count as equal, or noise would skew an even fleet.
_OTHER_SPEED = 1.5  # A latency that differs by this factor is not noise.
_SLOWER_BATCH = 2.25  # A timed batch counts as slower than one request from this factor on. HTTP alone adds some.
_UNTIMED_SPEEDUP = 4  # While most replicas have yet to be timed, those that have been may be the slow ones.
# A replica whose tokens take this many times as long as they would alone gains at most a 16th from a larger batch.
_SATURATED_SLOWDOWN = 16


@dataclass
class Totals:
    """Sums over the responses of one period, which lasts from one weight version to the next."""

    count: float = 0
    tokens: float = 0
    seconds: float = 0  # From each one's start to its end.
    busy_seconds: float = 0  # Their shares of the replica's time.

    def merge_older(self, older: "Totals") -> "Totals":
        """These and half of the older ones."""
        return Totals(**{name: value + vars(older)[name] / 2 for name, value in vars(self).items()})


class Lengths:
    """The lengths of recent responses. In the first period the longest have yet to end, so `max_tokens` stands in."""

    def __init__(self) -> None:
        self.max_tokens = 1
        self._current, self._earlier = Totals(), Totals()
        self._longest = self._longest_before = 0
        self._shortest = self._shortest_before = math.inf

    def add(self, num_tokens: int) -> None:
        """Record a response."""
        self._current.count += 1
        self._current.tokens += num_tokens
        if num_tokens > self._longest:
            self._longest = num_tokens
        if num_tokens < self._shortest:
            self._shortest = num_tokens

    def end_period(self) -> None:
        """Let the responses so far count for less."""
        if self._current.count:
            self._current, self._earlier = Totals(), self._current.merge_older(self._earlier)
            self._longest, self._longest_before = 0, self._longest
            self._shortest, self._shortest_before = math.inf, self._shortest

    @property
    def mean(self) -> float:
        totals = self._earlier if self._earlier.count else self._current
        return totals.tokens / totals.count if totals.count else self.max_tokens / 2

    @property
    def longest(self) -> float:
        return max(self._longest, self._longest_before or self.max_tokens, self.mean)

    @property
    def shortest(self) -> float:
        return min(self._shortest, self._shortest_before, self.mean)


class Speed:
    """One replica's requests in flight, its throughput and its latency.

    Each moment is shared out among the requests in flight, and a request that ends brings in its share with its tokens.
    So the throughput is known long before the replica is idle, though nothing tells how far the others have come.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self.latency: float | None = None  # Seconds for each token of a request that runs alone, if one was timed.
        self.marginal_seconds: float | None = None  # What each further request adds to that, if a batch was timed.
        self.current, self.earlier = Totals(), Totals()
        self._share = self._counted_at = 0.0  # The seconds that a request would have had, if always in flight.
        self._shares_at_start = 0.0  # The sum of that figure when each request in flight began.

    def begin(self, now: float) -> float:
        """Count a request in, and return what `end` needs."""
        self._advance(now)
        self.in_flight += 1
        self._shares_at_start += self._share
        return self._share

    def end(self, share_at_start: float, num_tokens: int, sent_at: float, now: float) -> None:
        """Count a request out. One that gave no token says nothing of the speed."""
        self._advance(now)
        self.in_flight -= 1
        self._shares_at_start -= share_at_start
        if num_tokens:
            self.current.tokens += num_tokens
            self.current.seconds += now - sent_at
            self.current.busy_seconds += self._share - share_at_start

    def measure_unfinished(self, now: float) -> float:
        """The seconds that the replica has spent on the requests in flight."""
        self._advance(now)
        return self.in_flight * self._share - self._shares_at_start

    def _advance(self, now: float) -> None:
        if self.in_flight:
            self._share += (now - self._counted_at) / self.in_flight
        self._counted_at = now

    def set_latency(self, latency: float) -> None:
        """Record a timing. If it shows that the replica has changed, what its requests showed is forgotten."""
        if self.latency and not 1 / _OTHER_SPEED < latency / self.latency < _OTHER_SPEED:
            self.current, self.earlier, self.marginal_seconds = Totals(), Totals(), None
        self.latency = latency

    def set_batch_latency(self, batch_latency: float, batch_size: int) -> None:
        """Record the timing of a batch, after that of one request. A small difference may be noise, and counts as 0."""
        latency = self.latency or batch_latency
        is_slower = batch_latency > _SLOWER_BATCH * latency
        self.marginal_seconds = (batch_latency - latency) / (batch_size - 1) if is_slower else 0.0

    def end_period(self) -> None:
        """Let the responses so far count for less."""
        if self.latency and self.current.tokens:  # If they beat the timing, the engine was still warming up then.
            self.latency = min(self.latency, self.current.seconds / self.current.tokens)
        self.current, self.earlier = Totals(), self.current.merge_older(self.earlier)


def find_doubtful(speeds: Sequence[Speed]) -> list[bool]:
    """Whether each replica should be timed again: in this period it had no request, or lagged behind the others."""
    latencies = [speed.current.seconds / speed.current.tokens if speed.current.tokens else 0.0 for speed in speeds]
    usual = statistics.median_low([each for each in latencies if each] or [0.0])
    return [not each or each > _OTHER_SPEED * usual for each in latencies]


class Forecast(NamedTuple):
    """What to expect of one replica."""

    batch_size: int  # The most requests that it gains from decoding at once.
    latency: float  # Seconds for each token of a request that runs alone, or 0 if the fleet is not timed.
    seconds_per_request: float  # The inverse of its throughput.
    mean_length: float
    shortest: float
    longest: float

    def seconds_for(self, num_requests: float) -> float:
        """When it would finish so many: no sooner than its throughput allows, nor than the longest of them can."""
        tokens = self.longest
        if (num_queued := num_requests - self.batch_size) > 0:
            tokens += max(self.shortest, num_queued * self.mean_length / self.batch_size)
        return max(tokens * self.latency, num_requests * self.seconds_per_request)

    def count_remaining(self, speed: Speed, now: float) -> float:
        """What the requests in flight amount to, in new ones. Even the longest response has only so far to go."""
        is_measured = self.latency or speed.current.tokens or speed.earlier.tokens
        done = speed.measure_unfinished(now) / self.seconds_per_request if is_measured else 0.0
        return min(max(speed.in_flight * self.longest / self.mean_length - done, 0), speed.in_flight)


def forecast(speeds: Sequence[Speed], limits: Sequence[int], lengths: Lengths, num_requests: int) -> list[Forecast]:
    """Each replica's forecast, for `num_requests` on all together. `limits` are the most that each decodes at once."""
    timed = [speed.latency for speed in speeds if speed.latency]
    untimed = statistics.median_low(timed) / (_UNTIMED_SPEEDUP if 2 * len(timed) < len(speeds) else 1) if timed else 0.0
    latencies = _even_out([speed.latency or untimed for speed in speeds])
    mean, shortest, longest = lengths.mean, lengths.shortest, lengths.longest
    # Whole periods, if any is known: where an engine has a queue, the first requests to end flatter it.
    has_earlier = any(speed.earlier.tokens for speed in speeds)
    observed = [speed.earlier if has_earlier else speed.current for speed in speeds]
    token_seconds = _estimate_token_seconds(observed, latencies, _PRIOR_REQUESTS * mean)
    even_share, forecasts = max(num_requests / len(speeds), 1), []
    marginals = _estimate_marginal_seconds(speeds, latencies)
    for totals, limit, latency, seconds, marginal in zip(
        observed, limits, latencies, token_seconds, marginals, strict=True
    ):
        if totals.seconds > _SATURATED_SLOWDOWN / 2 * latency * totals.tokens > 0:  # It was close to saturated.
            marginal = seconds
        elif seconds:  # A batch that was timed while the engine compiled for it must not keep its batches small.
            marginal = min(marginal, seconds)
        if marginal:
            limit = min(limit, math.ceil(_SATURATED_SLOWDOWN * max(latency / marginal, 1)))
        # No replica is assumed to take more than an even share at no cost, or a slightly faster one would get all.
        seconds_per_request = max((seconds or marginal) * mean, latency * longest / even_share) or 1.0
        forecasts.append(Forecast(limit, latency, seconds_per_request, mean, shortest, longest))
    return forecasts


def _estimate_token_seconds(totals: Sequence[Totals], latencies: Sequence[float], prior_tokens: float) -> list[float]:
    """The inverse of each replica's throughput, or zeros before any response. The prior is in proportion to latency."""
    pairs = [(each, latency or 1.0) for each, latency in zip(totals, latencies, strict=True)]
    seconds_alone = sum(each.tokens * latency for each, latency in pairs)
    ratio = sum(each.busy_seconds for each in totals) / seconds_alone if seconds_alone else 0.0
    estimates = [
        (each.busy_seconds + prior_tokens * ratio * latency) / (each.tokens + prior_tokens) for each, latency in pairs
    ]
    return _even_out(estimates)


def _estimate_marginal_seconds(speeds: Sequence[Speed], latencies: Sequence[float]) -> list[float]:
    """Each replica's `marginal_seconds`. An unknown one is taken to be in the same proportion to latency as others."""
    pairs = [(speed.marginal_seconds, latency) for speed, latency in zip(speeds, latencies, strict=True)]
    ratio = statistics.median_low([seconds / latency for seconds, latency in pairs if seconds is not None] or [0.0])
    return _even_out([ratio * latency if seconds is None else seconds for seconds, latency in pairs])


def _even_out(estimates: Sequence[float]) -> list[float]:
    """Replace the estimates that are close to the median by it."""
    usual = statistics.median_low(estimates)
    return [usual if usual / _SAME_SPEED < each < usual * _SAME_SPEED else each for each in estimates]
