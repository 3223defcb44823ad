"""Doctor's smoke tests: tiny runs of a random model on the user's own workers, training backend and rollout engine."""

import copy
import json
import math
import string
import zlib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from verl_like.algorithms import ClippedPolicy, group_normalized
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.load import load_config
from verl_like.config.sections.training import FrozenRoleConfig
from verl_like.job import Job
from verl_like.job.placement import world_size
from verl_like.models.loading import quiet_transformers
from verl_like.parallel.dims import ParallelDims
from verl_like.platforms import Platform
from verl_like.preflight.random_model import save_random_model

NUM_STEPS = 2
MAX_MODEL_LEN = 64
PROMPTS_FILE = "prompts.json"
# The keys that a smoke test takes from the user's config, by section. The model, data and algorithm are its own.
_INHERITED_KEYS = {
    "model": ("dtype", "enable_gradient_checkpointing"),
    "actor": (*(entry.name for entry in fields(FrozenRoleConfig)), "optimizer_offload"),
    "rollout": (
        "name",
        "python",
        "tensor_model_parallel_size",
        "n_gpus_per_node",
        "nnodes",
        "weight_transport",
        "gpu_memory_utilization",
        "free_cache_engine",
        "per_request_seed",
        "probe_tolerance",
        "engine_kwargs",
    ),
    "trainer": ("device", "launcher", "nnodes", "n_gpus_per_node", "heartbeat_timeout"),
}
_PROMPTS = ["a cat", "the long dog", "an ox", "blue whale"]
# A fixed batch of one prompt and two responses, on which two models' log-probs are compared.
_FIXED_PROMPT_IDS = [5, 9, 7, 11]
_FIXED_RESPONSE_IDS = [list(range(6, 22)), list(range(28, 12, -1))]


def compute_score(solution_str: str) -> float:
    """Score a response by its hash, so that the rewards differ within any group."""
    return zlib.crc32(solution_str.encode()) / 2**32


def build_config(user_config: Config, directory: Path) -> Config:
    """Build the config of a tiny GRPO run in `directory`, with the user's cluster, parallelism and engine."""
    config = load_config(["algorithm=grpo", "rollout.n=4", "rollout.max_num_seqs=16", "rollout.ignore_eos=true"])
    for section, names in _INHERITED_KEYS.items():
        for name in names:
            setattr(getattr(config, section), name, copy.deepcopy(getattr(getattr(user_config, section), name)))
    config.model.path = str(directory / "model")
    config.actor.megatron = replace(config.actor.megatron, use_dist_checkpointing=False)
    config.actor.optim.lr = 1e-3
    config.actor.optim.eps = 1e-4  # With a smaller one, Adam would turn rounding errors into whole steps.
    config.data.train_files = [str(directory / PROMPTS_FILE)]
    config.data.train_batch_size = len(_PROMPTS)
    config.data.max_prompt_length = 32
    config.data.max_response_length = 8
    config.reward.custom_reward_function.path = __file__
    config.reward.num_workers = 0
    config.trainer.default_local_dir = str(directory / "run")
    config.trainer.total_training_steps = NUM_STEPS
    config.trainer.logger = []
    config.trainer.max_restarts = 0
    return config


def write_inputs(config: Config, platform: Platform, directory: Path) -> None:
    """Write the prompts, and two random models of the smallest size that the config's parallel dims divide."""
    parallel = ParallelDims.from_config("actor", config.actor, world_size(config, "trainer", platform))
    num_kv_heads = math.lcm(2, parallel.tp * parallel.cp, parallel.etp, config.rollout.tensor_model_parallel_size)
    hidden_size = math.lcm(128, parallel.world_size)
    intermediate_size = 64 * num_kv_heads
    model_type = "qwen3"
    sizes: dict[str, Any] = {
        "vocab_size": 256,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": max(parallel.pp * parallel.vpp, 2),
        "num_attention_heads": 2 * num_kv_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": 64,
        "initializer_range": hidden_size**-0.5,
    }
    if parallel.ep > 1:
        model_type = "qwen3_moe"
        # Every token takes every expert, so that rounding cannot change its routing.
        sizes["num_experts"] = sizes["num_experts_per_tok"] = parallel.ep
        sizes["moe_intermediate_size"] = math.lcm(hidden_size, intermediate_size)
    for seed, name in enumerate(("model", "other_model")):
        save_random_model(directory / name, model_type, string.ascii_lowercase + " ", seed=seed, **sizes)
    (directory / PROMPTS_FILE).write_text(json.dumps([{"prompt": prompt} for prompt in _PROMPTS]))


def run_weight_sync(job: Job) -> float:
    """Generate with one model's weights and then with another's.

    Return the largest mean absolute difference, over the steps, between the engine's log-probs and the trainer's. The
    probe that follows each weight sync raises if the difference is too large.
    """
    actor = job.actor()
    other = job.model("other", str(Path(str(job.config.model.path)).with_name("other_model")))
    differences = []
    for batch in job.steps(job.rollout(actor).sample()):
        differences.append((actor.log_probs(batch) - batch["rollout_log_probs"]).abs().mean().item())
        actor.copy_from(other)
    return max(differences)


@dataclass(frozen=True, kw_only=True)
class SmokeTrainResult:
    """The state in which a smoke run of GRPO left the actor."""

    grad_norms: list[float]  # One for each step that it trained, and so none if it resumed from its last step.
    dtype: str
    log_probs: Tensor  # [num_tokens], of the fixed batch.
    updated_log_probs: Tensor  # [num_tokens], after one more update on that batch, which depends on Adam's moments.


def run_training(job: Job) -> SmokeTrainResult:
    """Train or resume GRPO, and then measure the actor on the fixed batch, before and after one more update."""
    actor, loss = job.actor(), ClippedPolicy()
    grad_norms = []
    for batch in job.steps(job.rollout(actor).sample()):
        batch["advantages"] = group_normalized(batch)
        grad_norms.append(actor.update(batch, loss)["grad_norm"])

    fixed = Batch.from_token_ids([_FIXED_PROMPT_IDS] * 2, _FIXED_RESPONSE_IDS)
    log_probs = actor.log_probs(fixed)
    fixed["advantages"] = torch.tensor([1.0, -1.0], device="cpu")
    actor.update(fixed, loss)
    return SmokeTrainResult(
        grad_norms=grad_norms, dtype=actor.dtype, log_probs=log_probs, updated_log_probs=actor.log_probs(fixed)
    )


@torch.no_grad()
def compute_expected_log_probs(model_path: Path) -> Tensor:
    """Compute the fixed batch's log-probs, `[num_tokens]`, with plain Transformers in float32 on the CPU."""
    with quiet_transformers():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            model_path,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
        )
    token_ids = torch.tensor([_FIXED_PROMPT_IDS + response for response in _FIXED_RESPONSE_IDS], device="cpu")
    log_probs = model(token_ids).logits[:, :-1].log_softmax(-1).gather(2, token_ids[:, 1:, None])
    return log_probs[:, len(_FIXED_PROMPT_IDS) - 1 :].flatten()
