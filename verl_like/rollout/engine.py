"""The interface of a rollout engine, and its settings. Token ids go in and come out: an engine tokenizes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from verl_like.config.keys import AUTO
from verl_like.config.sections.inference import SpeculationConfig
from verl_like.errors import UserError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.rollout.traits import BUILTIN_ENGINE, ENGINE_TRAITS

REMOTE = "remote"  # The `rollout.name` of inference servers that the run does not start.


@dataclass(frozen=True)
class RolloutSpec:
    """Everything that a worker needs to build its rollout engine."""

    source: ModelSource
    dtype: str = AUTO
    max_num_seqs: int = 256
    gpu_memory_utilization: float = 0.5  # The device's fraction for the weights and the KV cache.
    engine: str = BUILTIN_ENGINE
    python: str | None = None  # The engine's interpreter. With None, the built-in engine runs inside the worker.
    tp_size: int = 1
    max_model_len: int = 1024  # The most tokens in a prompt and its response together.
    enable_sleep_mode: bool = True  # Whether it frees the device while a colocated role runs.
    bucket_bytes: int = 2**28  # The size of a weight sync bucket.
    engine_kwargs: Mapping[str, Any] = field(default_factory=dict)
    log_directory: Path | None = None
    adapter: LoraAdapter | None = None  # If set, it loads the base model itself, and weight sync sends only LoRA.
    speculation: SpeculationConfig | None = None
    per_request_seed: bool = True
    returns_routed_experts: bool = False  # Whether a request may ask for them, by `routed_experts_start`.

    @property
    def is_builtin(self) -> bool:
        """Whether this is the built-in engine, started by the run itself."""
        return self.engine == BUILTIN_ENGINE


class RolloutEngine(Protocol):
    """An inference engine. It starts with no weights, and generates after `load_weights` and `wake`, until `sleep`."""

    async def generate(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        """Sample one response to a prompt. Cancelling the call aborts its request.

        Concurrent requests are batched together. A prefix that is in the prefix cache is not prefilled again.
        The first request with stop strings or a constraint loads the model's tokenizer. A request whose constraint
        cannot be enforced raises ConstraintError, and harms no other.
        """

    async def score(self, token_ids: Sequence[int]) -> list[float]:
        """Return the log-prob of each token after the first (vLLM's prompt log-probs)."""

    async def score_top1(self, token_ids: Sequence[int]) -> list[tuple[int, float]]:
        """Return the top-1 token id and its log-prob at each position after the first."""

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Abort all requests, load every weight under its Hugging Face name, and reset the prefix cache.

        A tensor need only stay valid until the next is asked for. After an error the engine has no weights.
        """

    async def reset_prefix_cache(self) -> None:
        """Forget every cached prefix, so that no later result depends on an earlier request, even by rounding.

        Only the built-in engine is asked to, since the others' rounding depends on timing anyway.
        """

    async def wake(self) -> None:
        """Take the device memory for the KV cache."""

    async def abort(self) -> None:
        """Finish every request now, with the tokens that it has so far. Partial rollout goes on from those."""

    async def sleep(self) -> None:
        """Abort all requests, and free the KV cache and the weights."""

    def close(self) -> None:
        """Free the engine's memory, and end its processes."""


def find_temperature_error(engine: str, temperature: float) -> str | None:
    """Return why the engine cannot sample at this temperature, or None if it can. Every engine takes 0 (greedy)."""
    traits = ENGINE_TRAITS[engine]
    if traits.temperature_range is None or temperature == 0:
        return None
    lowest, highest = traits.temperature_range
    if lowest <= temperature <= highest:
        return None
    return (
        f"{traits.display_name} samples at temperatures from {lowest:g} up to {highest:g}, or at 0, "
        f"and not at {temperature:g}."
    )


def check_request(prompt_ids: Sequence[int], vocab_size: int, version: int | None, spec: RolloutSpec) -> int:
    """Check that the engine has weights and can read the prompt, and return the weights' version."""
    if version is None:
        raise RuntimeError("the engine has no weights: it is new or has slept, and has not been sent new ones")
    # Only an image's tokens have negative ids.
    if not prompt_ids or (min(prompt_ids) < 0 and not spec.source.images) or max(prompt_ids) >= vocab_size:
        raise UserError(f"A prompt needs at least one token, and ids below the model's {vocab_size}.")
    return version
