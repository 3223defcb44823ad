"""What to generate for one `reasoning_gym:NAME` of the config."""

from dataclasses import dataclass
from typing import Any, Literal

from verl_like.config.sections.data import REASONING_GYM_PREFIX, TASK_KEYS, ReasoningGymConfig

Use = Literal["train", "validation"]

# reasoning-gym seeds item i with seed + i, so nearby seeds give the same items. No training seed reaches this one.
_VALIDATION_SEED = 2**31


@dataclass(frozen=True, kw_only=True)
class Request:
    """One split of one task."""

    name: str  # What follows the prefix: the task, or the user's own name for it with its settings.
    task: str
    settings: dict[str, Any]
    use: Use
    seed: int
    size: int

    @property
    def label(self) -> str:
        """The name as the user wrote it."""
        return f"{REASONING_GYM_PREFIX}{self.name}"


def build_request(source: str, use: Use, config: ReasoningGymConfig) -> Request:
    """Resolve `reasoning_gym:NAME` with the keys of data.reasoning_gym."""
    name = source.removeprefix(REASONING_GYM_PREFIX)
    given = config.tasks.get(name, {})
    is_training = use == "train"
    return Request(
        name=name,
        task=given.get("task", name),
        settings={key: value for key, value in sorted(given.items()) if key not in TASK_KEYS},
        use=use,
        seed=given.get("seed", config.seed) if is_training else _VALIDATION_SEED,
        size=given.get("size", config.size) if is_training else given.get("val_size", config.val_size),
    )
