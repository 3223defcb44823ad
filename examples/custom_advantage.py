"""An advantage of your own: among equally good responses, prefer the shorter."""

from verl_like import AdvantageInputs, AdvantageOutputs


def shorter_wins(inputs: AdvantageInputs, cost: float = 0.1) -> AdvantageOutputs:
    rewards = inputs.rewards - cost * inputs.completion_lengths / inputs.completion_lengths.max()
    return AdvantageOutputs(rewards - rewards.mean())
