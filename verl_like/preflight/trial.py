"""A tiny run on the user's own workers, backend and engine."""

import copy
import json
import math
import string
import zlib
from dataclasses import dataclass, fields, replace
from pathlib import Path

import torch
import transformers
from torch import Tensor

from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.load import load_config
from verl_like.config.schema import FrozenConfig
from verl_like.job import Job
from verl_like.job.placement import pool_shape
from verl_like.models.loading import quiet_transformers
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import Platform
from verl_like.preflight.random_model import save_random_model

STEPS = 2
LONGEST_SEQUENCE = 64
# What the trial takes from the user's config, by section. The model, data and algorithm are its own.
_KEPT = {
    "model": ("dtype", "enable_gradient_checkpointing"),
    "actor": (*(entry.name for entry in fields(FrozenConfig)), "optimizer_offload"),
    "rollout": (
        *("name", "python", "tensor_model_parallel_size", "n_gpus_per_node", "nnodes", "weight_transport"),
        *("gpu_memory_utilization", "free_cache_engine", "per_request_seed", "probe_tolerance", "engine_kwargs"),
    ),
    "trainer": ("device", "launcher", "nnodes", "n_gpus_per_node", "heartbeat_timeout"),
}
_PROMPTS = ["a cat", "the long dog", "an ox", "blue whale"]
_PROMPT_IDS, _RESPONSE_IDS = [5, 9, 7, 11], [list(range(6, 22)), list(range(28, 12, -1))]


def compute_score(solution_str: str) -> float:
    """A reward that differs within any group."""
    return zlib.crc32(solution_str.encode()) / 2**32


def trial_config(user: Config, directory: Path) -> Config:
    config = load_config(["algorithm=grpo", "rollout.n=4", "rollout.max_num_seqs=16", "rollout.ignore_eos=true"])
    for section, names in _KEPT.items():
        for name in names:
            setattr(getattr(config, section), name, copy.deepcopy(getattr(getattr(user, section), name)))
    config.actor.megatron = replace(config.actor.megatron, use_dist_checkpointing=False)
    data, trainer = config.data, config.trainer
    config.model.path, data.train_files = str(directory / "model"), [str(directory / "prompts.json")]
    data.train_batch_size, data.max_prompt_length, data.max_response_length = len(_PROMPTS), 32, 8
    config.actor.optim.lr, config.actor.optim.eps = 1e-3, 1e-4  # Or Adam would make whole steps of rounding.
    config.reward.custom_reward_function.path, config.reward.num_workers = __file__, 0
    trainer.default_local_dir, trainer.total_training_steps = str(directory / "run"), STEPS
    trainer.logger, trainer.max_restarts = [], 0
    return config


def write_inputs(config: Config, platform: Platform, directory: Path) -> None:
    """The prompts, and two models of the least size that the layouts divide."""
    parallel = ParallelDims.from_config("actor", config.actor, math.prod(pool_shape(config, "trainer", platform)))
    ways = math.lcm(2, parallel.tp * parallel.cp, parallel.etp, config.rollout.tensor_model_parallel_size)
    width = math.lcm(128, parallel.world_size)
    shape = {"hidden_size": width, "intermediate_size": 64 * ways, "initializer_range": width**-0.5, "vocab_size": 256}
    shape |= {"num_attention_heads": 2 * ways, "num_key_value_heads": ways, "head_dim": 64}
    shape["num_hidden_layers"] = max(parallel.pp * parallel.vpp, 2)
    if parallel.ep > 1:  # Every token takes every expert, so that rounding cannot change its route.
        shape |= dict.fromkeys(("num_experts", "num_experts_per_tok"), parallel.ep)
        shape["moe_intermediate_size"] = math.lcm(width, 64 * ways)
    for seed, name in enumerate(("model", "other_model")):
        family = "qwen3_moe" if parallel.ep > 1 else "qwen3"
        save_random_model(directory / name, family, string.ascii_lowercase + " ", seed, **shape)
    (directory / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in _PROMPTS]))


def sync_weights(job: Job) -> float:
    """Generate with one model's weights and then with another's. Returns the engine's worst mean gap in log-prob.

    The probe that follows each weight update raises if that is too large.
    """
    actor, gaps = job.actor(), []
    other = job.model("other", str(Path(str(job.config.model.path)).with_name("other_model")))
    for batch in job.steps(job.rollout(actor).sample()):
        gaps.append((actor.log_probs(batch) - batch["rollout_log_probs"]).abs().mean().item())
        actor.copy_from(other)
    return max(gaps)


@dataclass(frozen=True)
class Ending:
    """How a run of GRPO ended."""

    grad_norms: list[float]  # Of the steps that it trained, and so none if it resumed at its end.
    dtype: str
    log_probs: Tensor  # Of a fixed batch,
    updated: Tensor  # and after one more update on that, which depends on the optimizer's state.


def train(job: Job) -> Ending:
    actor, loss, norms = job.actor(), ClippedPolicy(), []
    for batch in job.steps(job.rollout(actor).sample()):
        batch["advantages"] = group_normalized(batch)
        norms.append(actor.update(batch, loss)["grad_norm"])
    fixed = Batch.from_token_ids([_PROMPT_IDS] * 2, _RESPONSE_IDS)
    before, fixed["advantages"] = actor.log_probs(fixed), torch.tensor([1.0, -1.0], device="cpu")
    actor.update(fixed, loss)
    return Ending(norms, actor.dtype, before, actor.log_probs(fixed))


@torch.no_grad()
def reference_log_probs(model: Path) -> Tensor:
    """Of that fixed batch, by plain Transformers in float32 on the CPU."""
    with quiet_transformers():
        plain = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", use_kernels=False
        )
    token_ids = torch.tensor([_PROMPT_IDS + response for response in _RESPONSE_IDS], device="cpu")
    log_probs = plain(token_ids).logits[:, :-1].log_softmax(-1).gather(2, token_ids[:, 1:, None])
    return log_probs[:, len(_PROMPT_IDS) - 1 :].flatten()
