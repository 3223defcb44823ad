"""What a generation engine provides. Token ids go in and come out; it never sees text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from verl_like.config.keys import AUTO
from verl_like.config.sections.serving import SpeculationConfig
from verl_like.errors import UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import Adapter
from verl_like.rollout.requests import Generation, SamplingParams

REMOTE = "remote"
# It refuses a higher one, and raises a lower one without saying so to its caller.
_VLLM_TEMPERATURES = 0.01, 2.0


@dataclass(frozen=True)
class RolloutSpec:
    source: ModelSource
    dtype: str = AUTO
    max_num_seqs: int = 256
    memory_share: float = 0.5
    engine: str = "hf"
    python: str | None = None  # With None, hf runs inside the worker.
    tensor_parallel: int = 1
    longest_sequence: int = 1024
    sleeps: bool = True  # Whether it gives up the device while another role has it.
    bucket_bytes: int = 2**28
    options: Mapping[str, Any] = field(default_factory=dict)
    log_directory: Path | None = None
    adapter: Adapter | None = None  # With one, it reads the base from its files, and is sent the adapter alone.
    speculation: SpeculationConfig | None = None
    per_request_seed: bool = True


class RolloutEngine(Protocol):
    """An engine starts with no weights. It generates after `load_weights` and `wake`, until `sleep`."""

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Requests that are made together are batched together, and equal prompts among them are computed once.

        A call that is cancelled ends its request.
        """

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        """The log-prob of each token after the first."""

    async def likeliest(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        """In the place of each token after the first: the likeliest one, and its log-prob."""

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Abort, take every weight under its Hugging Face name, and forget cached prompts.

        A tensor need only last until the next is asked for. After an error the engine has no weights.
        """

    async def wake(self) -> None:
        """Take the memory for the cache."""

    async def abort(self) -> None:
        """End every request now, with the tokens that it has."""

    async def sleep(self) -> None:
        """Abort, and give up the cache and the weights."""

    def close(self) -> None: ...


def temperature_fault(engine: str, temperature: float) -> str | None:
    """Why the engine would not sample at this temperature, if it would not. Every engine takes 0, which is greedy."""
    lowest, highest = _VLLM_TEMPERATURES
    if engine == "vllm" and temperature and not lowest <= temperature <= highest:
        return f"vLLM samples at temperatures from {lowest:g} up to {highest:g}, or at 0, and not at {temperature:g}."
    return None


def check_request(prompt_ids: Sequence[int], vocabulary: int, version: int | None, spec: RolloutSpec) -> int:
    """The version of the weights that will answer."""
    if version is None:
        raise RuntimeError("the engine has no weights: it is new or has slept, and has not been sent new ones")
    if not prompt_ids or (min(prompt_ids) < 0 and not spec.source.images) or max(prompt_ids) >= vocabulary:
        raise UserError(f"A prompt needs at least one token, and ids below the model's {vocabulary}.")
    return version
