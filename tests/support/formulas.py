"""Reference implementations of each preset's advantage and loss, on a run's dumped samples. None calls verl_like."""

import math
from statistics import mean, stdev, variance

import torch

from tests.support import oracle

MAX_RESPONSE_LENGTH = 10


def siblings(sample, samples):
    """The samples of this sample's group, itself included."""
    return [other for other in samples if other["group"] == sample["group"]]


def others(sample, samples):
    """The other samples of this sample's group."""
    return [other for other in siblings(sample, samples) if other is not sample]


def scores(samples):
    return [sample["score"] for sample in samples]


def length(sample):
    return len(sample["response_ids"])


def whitened(rows):
    flat = [value for values in rows for value in values]
    center, std = mean(flat), math.sqrt(variance(flat) + 1e-8)
    return [[(value - center) / std for value in values] for values in rows]


def per_sequence(formula):
    """Turn a formula of (score, group's scores, sample, samples) into per-token advantages for all samples."""
    return lambda samples: [
        [formula(s["score"], scores(siblings(s, samples)), s, samples)] * length(s) for s in samples
    ]


grpo = per_sequence(lambda r, group, *_: (r - mean(group)) / (stdev(group) + 1e-6))
centered = per_sequence(lambda r, group, *_: r - mean(group))
rloo = per_sequence(lambda r, _, sample, samples: r - mean(scores(others(sample, samples))))


@per_sequence
def opo(r, _, sample, samples):
    group = siblings(sample, samples)
    return r - sum(length(s) * s["score"] for s in group) / sum(map(length, group))


@per_sequence
def spin(r, group, sample, samples):
    index = [s is sample for s in siblings(sample, samples)].index(True)
    return (index == group.index(max(group))) - (index == group.index(min(group)))


def gae(samples, gamma=1.0, lam=1.0):
    """GAE, before whitening."""
    rows = []
    for sample in samples:
        rewards, values = list(sample.get("token_rewards", [0] * length(sample))), [*sample["values"], 0]
        rewards[-1] += sample["score"]
        deltas = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
        rows.append([sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))])
    return rows


def prime(samples):
    largest = max(abs(sum(s["process_rewards"][t:])) for s in samples for t in range(length(s))) + 1e-6
    rows = []
    for sample, outcome in zip(samples, rloo(samples), strict=True):
        baseline = mean(mean(other["process_rewards"]) for other in others(sample, samples))
        process = [(reward - baseline) / largest for reward in sample["process_rewards"]]
        rows.append([5 * sum(process[t:]) + 5 * outcome[t] for t in range(length(sample))])
    return whitened(rows)


ADVANTAGES = {
    **dict.fromkeys(("grpo", "dapo", "gmpo", "gspo", "cispo", "sapo"), grpo),
    "ppo": lambda samples: whitened(gae(samples)),
    "drgrpo": centered,
    "gpg": per_sequence(
        lambda r, group, _, samples: (r - mean(group)) * len(samples) / sum(map(bool, scores(samples)))
    ),
    "rloo": rloo,
    "opo": opo,
    "grpo_passk": per_sequence(
        lambda r, group, *_: (r == max(group)) * (r - sorted(group)[-2]) / (stdev(group) + 1e-6)
    ),
    "reinforce_pp": lambda samples: whitened([[s["score"]] * length(s) for s in samples]),
    "reinforce_pp_baseline": lambda samples: whitened(centered(samples)),
    "remax": per_sequence(lambda r, _, sample, __: r - sample["greedy_score"]),
    "prime": prime,
    "spin": spin,
    "sppo": per_sequence(lambda r, _, __, samples: r - math.log(mean(map(math.exp, scores(samples))))),
}


def clipped(new, old, advantage, high=0.2, dual=3):
    """PPO's dual-clip loss, per token."""
    ratio = (new - old).exp()
    objective = torch.min(ratio * advantage, ratio.clamp(0.8, 1 + high) * advantage)
    return -torch.where(advantage < 0, torch.max(objective, dual * advantage), objective)


def gspo(new, old, advantage):
    ratio = (new - old).mean().exp()
    return -torch.min(ratio * advantage, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantage)


def gmpo(new, old, advantage):
    sign = advantage.sign()
    return -(sign * torch.min(sign * (new - old), (sign * (new - old)).clamp(-0.4, 0.4))).mean().exp() * advantage


def sapo(new, old, advantage):
    tau = 1.0 if advantage[0] > 0 else 1.05
    return -4 / tau * torch.sigmoid(tau * ((new - old).exp() - 1)) * advantage


TOKEN_LOSSES = {
    "drgrpo": (clipped, "seq-mean-token-sum-norm"),
    "dapo": (lambda *row: clipped(*row, high=0.28, dual=10), "token-mean"),
    "gspo": (gspo, "seq-mean-token-mean"),
    "gmpo": (gmpo, "seq-mean-token-mean"),
    "sapo": (sapo, "seq-mean-token-mean"),
    "cispo": (lambda new, old, a: -(new - old).exp().clamp(max=1.2).detach() * a * new, "token-mean"),
    "gpg": (lambda new, _, a: -a * new, "token-mean"),
    "sppo": (lambda new, old, a: ((new - old).sum() - a[:1]) ** 2, "token-mean"),
}


def log_probs(model, samples):
    """Each sample's response log-probs under a plain Transformers model."""
    return [oracle.log_probs(model, s["prompt_ids"], s["response_ids"], s["temperature"]) for s in samples]


def loss(preset, samples, new, old):
    """A preset's scalar loss from the current and the old log-probs. `old` also serves as the reference."""
    rows = [(n, o.detach(), torch.tensor(s["advantages"])) for n, o, s in zip(new, old, samples, strict=True)]
    if preset == "spin":
        margins = {}
        for (new_row, old_row, sign), sample in zip(rows, samples, strict=True):
            if sign[0]:
                margins[sample["group"]] = margins.get(sample["group"], 0) + sign[0] * (new_row - old_row).sum()
        return -torch.sigmoid(0.1 * torch.stack(list(margins.values()))).log().mean()
    term, mode = TOKEN_LOSSES.get(preset, (clipped, "token-mean"))
    return oracle.aggregate([term(*row) for row in rows], mode, MAX_RESPONSE_LENGTH)
