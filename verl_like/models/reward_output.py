"""Which of a sequence classifier's outputs is the reward, and how it is read."""

from collections.abc import Callable

from torch import Tensor

from verl_like.errors import ConfigError
from verl_like.models.loading import ModelSource

_KEY = "reward.reward_model.output"


def reward_output(source: ModelSource) -> Callable[[Tensor], Tensor]:
    """From logits [sequences, labels] to rewards [sequences]: a classifier's probability, or else the logit itself."""
    config = source.config()
    labels = [str(config.id2label[number]) for number in range(config.num_labels)]
    kind = config.problem_type or ("single_label_classification" if len(labels) == 2 else "regression")
    numbers = {str(number): number for number in range(len(labels))} | {name: at for at, name in enumerate(labels)}
    if source.output is None and len(labels) > 1 and kind != "single_label_classification":
        raise ConfigError(
            f"{source.key}={source.path} has {len(labels)} outputs: {', '.join(labels):.500}. Name the one that is "
            f"the reward with {_KEY}."
        )
    if source.output is not None and source.output not in numbers:
        raise ConfigError(
            f"{_KEY}={source.output} is none of {', '.join(labels):.500}, nor a number below {len(labels)}."
        )
    at = -1 if source.output is None else numbers[source.output]
    if len(labels) == 1 or kind == "regression":
        return lambda logits: logits[:, at]
    if kind == "multi_label_classification":
        return lambda logits: logits[:, at].sigmoid()
    return lambda logits: logits.softmax(1)[:, at]
