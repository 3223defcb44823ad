"""Gradient parity: the gradient of one update of a Model role, against the same one from plain Transformers."""

import random
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import oracle, tiny
from verl_like import Batch
from verl_like.algorithms import KL, ClippedPolicy, ClippedValue, Entropy, Reduction
from verl_like.config.sections.training import MegatronConfig, OptimConfig, TrainedRoleConfig
from verl_like.models.loading import ModelSource
from verl_like.parallel.dims import ParallelDims
from verl_like.roles import Model
from verl_like.tracking.metrics import StepMetrics
from verl_like.training.engine import TrainEngineSpec

TEMPERATURE = 0.7
DIVISOR = 11


# With no momentum, Adam moves a weight by lr * g / (|g| + eps), from which any backend's gradient can be read.
_EPSILON, _LR = 100.0, 1e4


def build(pool, path, name="actor", lr=0.0, head="lm", dtype="float32", recompute=False, optim=None, **settings):
    """Build a Model role. `settings` are keys of the actor's config, or of its `megatron` section."""
    optim = optim or OptimConfig(lr=lr, betas=[0.0, 0.0], eps=_EPSILON, weight_decay=0.0, clip_grad=1e9)
    if settings.get("strategy") == "megatron":
        pytest.importorskip("megatron.core")
    megatron = {name: settings.pop(name) for name in vars(MegatronConfig()) if name in settings}
    routed_experts = settings.pop("routed_experts", "ignore")
    config = TrainedRoleConfig(optim=optim, megatron=MegatronConfig(**megatron), **settings)
    spec = TrainEngineSpec(
        ModelSource(path),
        head=head,
        optim=optim,
        dtype=dtype,
        gradient_checkpointing=recompute,
        use_torch_compile=config.use_torch_compile,
        parallel=ParallelDims.from_config("actor", config, pool.size),
        routed_experts=routed_experts,
    )
    return Model.start(name, pool, spec, config=config, total_steps=10, metrics=StepMetrics())


class ProcessGroupCleaner:
    """A worker that destroys the process groups of dissolved roles. Hundreds of polling threads take whole cores."""

    def __init__(self, platform):
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD and not group.group_desc.startswith("mesh"):  # DTensor caches meshes.
                dist.destroy_process_group(group)


def ragged_batch(prompts=5, seed=0):
    """Build a batch of four responses per prompt, with the edge cases of sequence packing.

    It has a very long response, an empty one, one that is only EOS, a masked span, and EOS inside each prompt.
    """
    rng = random.Random(seed)

    def ids(length):
        return [rng.randrange(tiny.VOCABULARY) for _ in range(length)]

    prompt_ids = [[*ids(rng.randint(1, 9)), tiny.EOS, *ids(2)] for _ in range(prompts)]
    responses = [[*ids(rng.randint(1, 8)), tiny.EOS] for _ in range(4 * prompts)]
    responses[:4] = [ids(45), [tiny.EOS], [], ids(6)]
    masks = [[1] * len(response) for response in responses]
    masks[3] = [1, 1, 0, 0, 1, 1]
    batch = Batch.from_token_ids([prompt for prompt in prompt_ids for _ in range(4)], responses, masks)
    generator = torch.Generator().manual_seed(seed)
    batch["temperature"] = torch.full([len(batch)], TEMPERATURE)
    batch["advantages"] = torch.randn(len(batch), generator=generator)
    batch["ref_log_probs"] = -3 + torch.randn(batch.token_count, generator=generator)
    return batch


def grpo_loss(mode="token-mean", kl=0.1, bonus=0.05):
    """Return the clipped policy loss with a KL penalty and an entropy bonus."""
    reduction = Reduction(mode, DIVISOR)
    return ClippedPolicy(reduction=reduction) + kl * KL("k2", reduction) - bonus * Entropy(reduction)


def hf_loss(model, batch, mode="token-mean", kl=0.1, bonus=0.05):
    """Compute `grpo_loss` on a Transformers model, one sequence at a time."""
    terms = []
    for row in (batch.select([index]) for index in range(len(batch))):
        sequence = row["prompt_ids"][0], row["response_ids"].tolist(), TEMPERATURE
        log_probs = oracle.log_probs(model, *sequence)
        policy = -row["advantages"] * (log_probs - log_probs.detach()).exp()
        penalty = (log_probs - row["ref_log_probs"]) ** 2 / 2
        terms.append((policy + kl * penalty - bonus * oracle.entropy(model, *sequence))[row.mask])
    return oracle.aggregate(terms, mode, DIVISOR)


def hf_gradient(path, batch, **settings):
    """Compute the gradient of `grpo_loss` with Transformers alone."""
    model = oracle.load(path)
    return oracle.gradient(model, hf_loss(model, batch, **settings))


def assert_z_loss_matches_hf(build, path, directory):
    """Check the gradient of the router z-loss. The advantages are zero, so that it alone moves the weights."""
    model, batch, logits, terms = oracle.load(path), ragged_batch(), [], []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda gate, inputs, _: logits.append(inputs[0] @ gate.weight.T))
    for row in (batch.select([index]) for index in range(len(batch))):
        model(torch.tensor([[*row["prompt_ids"][0], *row["response_ids"].tolist()]]))
        squares = sum(logits.pop().logsumexp(-1).square().flatten() for _ in model.model.layers)
        terms.append(0.5 * squares[len(row["prompt_ids"][0]) - 1 : -1][row.mask])
    batch["advantages"] = torch.zeros(len(batch))
    actor = build(path, override_transformer_config={"moe_z_loss_coeff": 0.5}, ppo_max_token_len_per_gpu=30)
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    assert_gradient(expected, actor, batch, ClippedPolicy(), directory)


def gradient_of_update(role, batch, loss, directory):
    """Return the gradient that an update applies, and the update's metrics. The role is then restored."""
    state = role.checkpointer.save(directory / "before")
    role.spec.optim.lr = _LR
    metrics = role.update(batch.select_columns(batch.names), loss)
    role.spec.optim.lr = 0.0
    role.checkpointer.save(directory / "after")
    role.checkpointer.load(directory / "before", state | {"token_budget": role.runner.token_budget})
    load = oracle.load if role.spec.head == "lm" else oracle.load_critic
    before, after = (load(directory / when / "huggingface").float().state_dict() for when in ("before", "after"))
    steps = {name: (before[name] - after[name]) / _LR for name in before}
    return {name: _EPSILON * step / (1 - step.abs()) for name, step in steps.items()}, metrics


def assert_gradient(expected, role, batch, loss, directory, tolerance=1e-3):
    """Check that an update applies the `expected` gradient and reports its norm. Return the metrics."""
    actual, metrics = gradient_of_update(role, batch, loss, Path(tempfile.mkdtemp(dir=directory)))
    oracle.assert_same_gradient(actual, expected, tolerance)
    assert abs(metrics["grad_norm"] / oracle.norm(expected) - 1) < tolerance
    return metrics


def assert_critic_matches_hf(build, path, directory):
    """Check the gradient of the value loss against Transformers."""
    model, batch = oracle.load_critic(path, num_labels=1), ragged_batch()
    model.save_pretrained(directory / "critic")  # With a head that is not 0.
    batch["returns"], batch["values"] = batch["ref_log_probs"], torch.zeros(batch.token_count)
    terms = []
    for row in (batch.select([index]) for index in range(len(batch))):
        values = oracle.logits(model, row["prompt_ids"][0], row["response_ids"].tolist())[:, 0]
        terms.append(((values - row["returns"]) ** 2 / 2)[row.mask])
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    assert_gradient(expected, build(str(directory / "critic"), head="value"), batch, ClippedValue(1e6), directory)
