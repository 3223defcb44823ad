"""`verl-like check`: validates a run's config, data, rewards, memory and disk, without loading a weight."""

import asyncio
import math
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.checkpoint.retention import MAX_TIMED_CHECKPOINTS, get_retention_limit
from verl_like.config import Config
from verl_like.config.files.relocation import restore_missing_code
from verl_like.config.schema import scores_samples
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.config.sections.data import is_supervised
from verl_like.config.sections.trainer import TrainerConfig
from verl_like.config.sections.training import TrainedRoleConfig
from verl_like.data.prompts import Prompt
from verl_like.data.rows import Row
from verl_like.job.placement import pool_shape, rollout_pool
from verl_like.job.role_checks import check_role
from verl_like.plugins import is_import_path, load_callable
from verl_like.preflight.data_report import report_data
from verl_like.preflight.hardware import BFLOAT16_BYTES, FLOAT32_BYTES, GIB, TargetDevice, resolve_target_device
from verl_like.preflight.plan import make_plan
from verl_like.preflight.reward_probe import RewardProbe
from verl_like.preflight.rollout_footprint import load_model_size
from verl_like.preflight.truth_lengths import report_truth_lengths
from verl_like.preflight.workload import Workload, find_workload
from verl_like.rewards.code.scorer import CodeScorer
from verl_like.rewards.pool import RewardPool
from verl_like.roles.specs import lora_adapter, role_settings, role_source
from verl_like.rollout.selection import build_rollout_spec
from verl_like.sampling.inputs import Inputs, read_inputs
from verl_like.tracking.console import sanitize_line

_MAX_DATA_SOURCES_SCORED = 20
_ITEMSIZES = {"bfloat16": BFLOAT16_BYTES, "float16": BFLOAT16_BYTES, "float32": FLOAT32_BYTES}
_TRAINING_STATE_BYTES = 3 * FLOAT32_BYTES  # For each trained parameter: its master weight and Adam's two moments.


def check(config: Config) -> Iterator[str]:
    """Yield the lines of the report. Raise UserError for a mistake that would stop the run."""
    config = ModelResolver.for_preflight(restore_missing_code(config)).config
    _import_plugins(config)
    yield "Config: valid"

    inputs = read_inputs(config, cache_tokens=True)
    workload = find_workload(config, inputs)
    for role in workload.roles:
        source = role_source(config, role)
        check_role(config, role, source if role.head == "score" else inputs.align_with_actor(source), inputs)
    yield f"Roles: {', '.join(role.name for role in workload.roles)}"
    yield from report_data(config, inputs)
    if is_supervised(config.data):
        scored_prompts, group_size = inputs.scored_val_prompts, config.rollout.val_kwargs.n
        batch_unit = "rows"
    else:
        scored_prompts, group_size = [*inputs.val_prompts, *inputs.order.prompts], workload.group_size
        batch_unit = f"prompts x {group_size} samples"
    if scores_samples(config):
        yield from _report_rewards(config, inputs, scored_prompts, group_size)
        yield from report_truth_lengths(config, inputs.template, scored_prompts)
    batch_size = config.data.train_batch_size
    steps_per_epoch = math.ceil(inputs.order.epoch_size / batch_size)
    yield f"Steps: {inputs.total_steps}, of {batch_size} {batch_unit} ({steps_per_epoch} an epoch)"

    device = resolve_target_device(config)
    yield from _report_memory(config, inputs, workload, device)
    yield from _report_disk(config, inputs, workload, device)


def _import_plugins(config: Config) -> None:
    """Import the user's own dataflow, advantage estimator and loss, so that a wrong path shows now."""
    names = {
        "algorithm.dataflow": config.algorithm.dataflow,
        "algorithm.adv_estimator": config.algorithm.adv_estimator,
        "actor.policy_loss.loss_mode": config.actor.policy_loss.loss_mode,
    }
    for key, name in names.items():
        if is_import_path(name):
            load_callable(name, key)


def _report_rewards(config: Config, inputs: Inputs, prompts: list[Prompt], group_size: int) -> Iterator[str]:
    """Name the agents and the judge, and try the rule-based reward on the first row of each data source."""
    mix, agents = inputs.rewards, inputs.agents
    first_rows: dict[str, Row] = {}
    for prompt in reversed(prompts):  # An earlier row replaces a later one.
        if "rule" in mix.select_components(prompt.row, agents.can_score(prompt.row)):
            first_rows[prompt.row.data_source] = prompt.row
    rows = list(first_rows.values())[:_MAX_DATA_SOURCES_SCORED]
    if agents.used - {SINGLE_TURN}:
        yield f"Agents: {', '.join(sorted(agents.used))}; tools: {', '.join(agents.toolbox.tools) or 'none'}"
    if mix.rubric:
        yield f"Judge: rubric {sanitize_line(mix.rubric.version)} ({mix.rubric.hash[:12]}), not asked"

    async def probe_all() -> list[str]:
        reward = config.reward
        with closing(RewardPool(reward.custom_reward_function, 1, reward.timeout, code=CodeScorer(reward))) as pool:
            probe = RewardProbe(inputs, pool, group_size)
            return [line for row in rows for line in await probe.report(row)]

    yield from asyncio.run(probe_all())


def _report_memory(config: Config, inputs: Inputs, workload: Workload, device: TargetDevice) -> Iterator[str]:
    """Report the rollout engine, and the plan's peak for the data's longest prompt."""
    platform = device.platform
    plan = make_plan(config, inputs.longest_prompt, workload)
    if workload.policies:
        pool = pool_shape(config, rollout_pool(config, workload.policies[0].pool), platform)
        source = replace(role_source(config, workload.policies[0]), images=inputs.source.images)
        spec = build_rollout_spec(config, source, platform, pool=pool, max_model_len=inputs.longest_prompt)
        fleets = [
            f"{fleet.replicas} replica(s)"
            + ("" if fleet.policies == ["actor"] else f" for {' and '.join(fleet.policies)}")
            for fleet in plan.fleets
        ]
        yield f"Engine: {', '.join([spec.engine, *fleets])}"
    fullest = max(plan.phases, key=attrgetter("total"))
    yield f"Memory: {fullest.total / GIB:.2f} GiB a device in the {fullest.name}, of {device.memory / GIB:.1f}"
    if not platform.is_cpu:
        yield f"Host memory: {max(phase.host for phase in plan.phases) / GIB:.1f} GiB a node"
    if plan.shortage:
        yield f"Warning: it does not fit: {plan.shortage}. See `verl-like plan`."


def _report_disk(config: Config, inputs: Inputs, workload: Workload, device: TargetDevice) -> Iterator[str]:
    """Compare the checkpoints and exported models that exist at once with the free space."""
    trainer = config.trainer
    checkpoint_bytes, export_bytes = _estimate_saved_bytes(config, workload, device.itemsize)
    keeps_best = trainer.keep_best and bool(inputs.val_prompts)
    num_checkpoints = _count_peak_checkpoints(trainer, inputs.total_steps, keeps_best)
    exports = list(export_bytes.values()) if trainer.final_model else []
    if keeps_best and "actor" in export_bytes:
        exports.append(export_bytes["actor"])
    all_checkpoints = checkpoint_bytes * num_checkpoints
    all_models, num_models = sum(exports), len(exports)

    directory = Path(trainer.default_local_dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
    yield (
        f"Disk: {checkpoint_bytes / GIB:.2f} GiB a checkpoint, {all_checkpoints / GIB:.2f} for the {num_checkpoints} "
        f"that exist at once, and {all_models / GIB:.2f} for {num_models} exported model(s); {free / GIB:.0f} free"
    )
    if all_checkpoints + all_models > free:
        yield "Warning: the disk will fill. Set trainer.max_actor_ckpt_to_keep, or another trainer.default_local_dir."


def _estimate_saved_bytes(config: Config, workload: Workload, itemsize: int) -> tuple[int, dict[str, int]]:
    """Return the size of one checkpoint of all trained roles, and that of each one's export."""
    checkpoint_bytes, export_bytes = 0, {}
    for role in workload.roles:
        if not isinstance(role_settings(config, role), TrainedRoleConfig):
            continue
        source = role_source(config, role)
        num_parameters = load_model_size(source, role.head).total
        if adapter := lora_adapter(config, role, source):
            # The adapter is also saved by itself, and the merged model is exported in float32.
            state_bytes = (_TRAINING_STATE_BYTES + FLOAT32_BYTES) * sum(map(math.prod, adapter.shapes.values()))
            export_itemsize = FLOAT32_BYTES
        else:
            state_bytes = _TRAINING_STATE_BYTES * num_parameters
            export_itemsize = itemsize
        checkpoint_bytes += state_bytes + export_itemsize * num_parameters
        export_bytes[role.name] = _ITEMSIZES.get(config.export.dtype or "", export_itemsize) * num_parameters
    return checkpoint_bytes, export_bytes


def _count_peak_checkpoints(trainer: TrainerConfig, total_steps: int, keeps_best: bool) -> int:
    """Return the most checkpoints that are on disk at once, in a run that is never stopped."""
    save_freq, num_kept = trainer.save_freq, get_retention_limit(trainer)
    if save_freq is None:  # Saves go by the clock, so any step may have one.
        save_freq, num_kept = 1, num_kept or MAX_TIMED_CHECKPOINTS
    num_saves = math.ceil(total_steps / save_freq) if save_freq > 0 else 0
    if not num_kept:
        return num_saves
    peak = num_kept + 1  # A new checkpoint is complete before an old one is removed.
    if keeps_best:
        peak += 1
    if trainer.keep_every:
        peak += total_steps // trainer.keep_every
    return min(num_saves, peak)
