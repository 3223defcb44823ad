"""Turns a reward model's logits into rewards."""

from collections.abc import Callable

from torch import Tensor

from verl_like.errors import ConfigError
from verl_like.models.loading import ModelSource

_KEY = "reward.reward_model.output"


def build_logits_to_reward(source: ModelSource) -> Callable[[Tensor], Tensor]:
    """Build the function from a sequence classifier's logits, `[batch_size, num_labels]`, to rewards, `[batch_size]`.

    The reward is the chosen label's probability for a classifier, and its logit for a regression model.
    """
    config = source.config()
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    problem_type = config.problem_type or ("single_label_classification" if len(labels) == 2 else "regression")
    label_indices = {str(index): index for index in range(len(labels))}
    label_indices |= {label: index for index, label in enumerate(labels)}
    if source.output is None and len(labels) > 1 and problem_type != "single_label_classification":
        raise ConfigError(
            f"{source.key}={source.path} has {len(labels)} outputs: {', '.join(labels):.500}. Name the one that is "
            f"the reward with {_KEY}."
        )
    if source.output is not None and source.output not in label_indices:
        raise ConfigError(
            f"{_KEY}={source.output} is none of {', '.join(labels):.500}, nor a number below {len(labels)}."
        )
    column = -1 if source.output is None else label_indices[source.output]
    if len(labels) == 1 or problem_type == "regression":
        return lambda logits: logits[:, column]
    if problem_type == "multi_label_classification":
        return lambda logits: logits[:, column].sigmoid()
    return lambda logits: logits.softmax(1)[:, column]
