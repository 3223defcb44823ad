"""All that can be learnt of a run without loading a weight."""

import asyncio
import math
import shutil
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import cast

import numpy as np

from verl_like.checkpoint.retention import CLOCK_SAVES_KEPT, checkpoints_kept
from verl_like.config import Config
from verl_like.config.schema import TrainedConfig, TrainerConfig, is_supervised
from verl_like.config.sections.episodes import SINGLE_TURN
from verl_like.data.rows import Row
from verl_like.data.supervised import SupervisedExample
from verl_like.errors import UserError
from verl_like.job.placement import pool_shape
from verl_like.plugins import is_import_path, load_callable
from verl_like.preflight.plan import make_plan, shape_of, target
from verl_like.preflight.workload import Workload, find_workload
from verl_like.rewards.pool import RewardPool
from verl_like.roles.specs import lora_adapter, role_settings, role_source
from verl_like.rollout.selection import build_rollout_spec
from verl_like.sampling.inputs import Inputs, read_inputs
from verl_like.tracking.console import sanitize_line

# The forms in which the built-in scorers, and most others, look for an answer.
_ANSWER = "Answer: {0}\n\\boxed{{{0}}}\n#### {0}"
_BYTES = {"bfloat16": 2, "float32": 4}


def check(config: Config) -> Iterator[str]:
    """Lines of a report. A fault raises UserError."""
    named = config.algorithm.dataflow, config.algorithm.adv_estimator, config.actor.policy_loss.loss_mode
    for name, key in zip(
        named, ("algorithm.dataflow", "algorithm.adv_estimator", "actor.policy_loss.loss_mode"), strict=True
    ):
        if is_import_path(name):
            load_callable(name, key)
    workload = find_workload(config)
    yield "Config: valid"
    yield f"Roles: {', '.join(role.name for role in workload.roles) or 'none'}"
    inputs = read_inputs(config, cache_tokens=True)
    yield from _data(config, inputs)
    if not (is_given := is_supervised(config.data)):
        yield from _rewards(config, inputs)
    each = "rows" if is_given else f"prompts x {workload.group_size} samples"
    size = config.data.train_batch_size
    yield f"Steps: {inputs.total_steps}, of {size} {each} ({math.ceil(inputs.order.epoch_size / size)} an epoch)"
    yield from _room(config, inputs, workload)


def _data(config: Config, inputs: Inputs) -> Iterator[str]:
    prompts = list(inputs.order.prompts)
    dropped = inputs.fingerprint.num_train_rows - len(prompts)
    yield f"Data: {len(prompts)} training prompts, {dropped} rows dropped, {len(inputs.val_prompts)} held out"
    if prompts and isinstance(prompts[0], SupervisedExample):
        yield from _answers(config, inputs, cast(list[SupervisedExample], prompts))
    elif prompts:
        lengths = np.percentile([len(prompt.token_ids) for prompt in prompts], [50, 90, 99, 100], method="higher")
        yield (
            "Prompt tokens: median {}, 90% {}, 99% {}, longest {}".format(*lengths)
            + f" (limit {config.data.max_prompt_length})"
        )
        yield f"The first prompt, as the model gets it ({prompts[0].row.location}):"
        yield from (
            f"  | {sanitize_line(line, 400)}"
            for line in inputs.template.decode(prompts[0].token_ids, special=True).split("\n")
        )


def _answers(config: Config, inputs: Inputs, examples: list[SupervisedExample]) -> Iterator[str]:
    answers = [answer for example in examples for answer in example.sequences]
    lengths, trained = [len(answer.token_ids) for answer in answers], sum(sum(answer.mask) for answer in answers)
    yield f"Tokens: {sum(lengths)}, of which {trained} are trained"
    yield f"Longest: {max(lengths)} (limit {config.data.max_length})"
    yield f"The first sequence, with what is trained in [[ ]] ({examples[0].row.location}):"
    marks, text = zip(answers[0].token_ids, bytes(answers[0].prompt_length) + answers[0].mask, strict=True), ""
    for is_trained, run in groupby(marks, itemgetter(1)):
        piece = inputs.template.decode([token for token, _ in run], special=True)
        text += f"[[{piece}]]" if is_trained else piece
    yield from (f"  | {sanitize_line(line, 400)}" for line in text.split("\n"))
    if config.data.kind == "completions" and not any(
        inputs.stop_ids & {*each.token_ids[each.prompt_length :]} for each in answers
    ):
        yield "Warning: no answer holds a token that ends a response, so the model will not learn to stop."


def _rewards(config: Config, inputs: Inputs) -> Iterator[str]:
    prompts = [*inputs.val_prompts, *inputs.order.prompts][::-1]
    mix, agents = inputs.rewards, inputs.agents
    parts = [
        (each.row, mix.select_components(each.row, agents.get_agent_name(each.row) in agents.environments))
        for each in prompts
    ]
    rows = list({row.data_source: row for row, wanted in parts if "rule" in wanted}.values())[:20]
    if agents.used != {SINGLE_TURN}:
        yield f"Agents: {', '.join(sorted(agents.used))}; tools: {', '.join(agents.toolbox.tools) or 'none'}"
    if mix.rubric:
        yield f"Judge: rubric {sanitize_line(mix.rubric.version)} ({mix.rubric.hash[:12]}), not asked"

    async def score_all() -> list[str]:
        with closing(RewardPool(mix.function, 1, config.reward.timeout)) as pool:
            return [line for row in rows for line in await _try_reward(pool, row)]

    yield from asyncio.run(score_all())


async def _try_reward(pool: RewardPool, row: Row) -> list[str]:
    truth = sanitize_line(str(row.ground_truth))
    rights = [await pool.score(row, answer) for answer in (_ANSWER.format(row.ground_truth), str(row.ground_truth))]
    wrong = await pool.score(row, _ANSWER.format("-987654321"))
    if all(score.failure for score in (*rights, wrong)):
        raise UserError(
            f"{wrong.failure}\nThe reward function failed on every answer that was tried, for {row.location}."
        )
    right = max((score.value for score in rights if not score.failure), default=math.nan)
    scores = f"{right:g} for its ground truth ({truth}), {wrong.value:g} for a wrong answer"
    lines = [f"Reward, {sanitize_line(row.data_source)}: {scores}"]
    if failure := next((score.failure for score in (*rights, wrong) if score.failure), None):
        lines.append(f"Warning: it failed on one answer: {sanitize_line(failure)}")
    elif right <= wrong.value:
        lines.append(
            "Warning: the ground truth scored no higher. That is a fault, unless it expects another form of answer."
        )
    return lines


def _room(config: Config, inputs: Inputs, workload: Workload) -> Iterator[str]:
    platform, memory, width = target(config)
    plan = make_plan(config, inputs.longest_prompt, workload)
    fullest = max(plan.phases, key=lambda phase: phase.total)
    if workload.policy:
        shape = pool_shape(config, "rollout", platform)
        engine = build_rollout_spec(config, inputs.source, platform, shape, inputs.longest_prompt).engine
        yield f"Engine: {engine}, {plan.replicas} replica(s)"
    yield f"Memory: {fullest.total / 2**30:.2f} GiB a device in the {fullest.name}, of {memory / 2**30:.1f}"
    if not platform.is_cpu:
        yield f"Host memory: {max(phase.host for phase in plan.phases) / 2**30:.1f} GiB a node"
    if plan.shortage:
        yield f"Warning: it does not fit: {plan.shortage}. See `verl-like plan`."

    # Master weights, two moments and the export, for each role that is trained.
    size = model = 0
    for role in workload.roles:
        if not isinstance(role_settings(config, role), TrainedConfig):
            continue
        source = role_source(config, role)
        total, adapter = shape_of(source, role.head).total, lora_adapter(config, role, source)
        trained = 16 * sum(map(math.prod, adapter.shapes.values())) if adapter else 12 * total
        size += trained + (4 if adapter else width) * total
        exported = _BYTES.get(config.export.dtype or "", 4 if adapter else width)
        model += exported * total if role.name == "actor" else 0
    trainer, directory = config.trainer, Path(config.trainer.default_local_dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
    keeps_best = trainer.keep_best and bool(inputs.val_prompts)
    saves, models = _saves_at_once(trainer, inputs.total_steps, keeps_best), trainer.final_model + keeps_best
    yield (
        f"Disk: {size / 2**30:.2f} GiB a checkpoint, {size * saves / 2**30:.2f} for the {saves} that exist at once, "
        f"and {model * models / 2**30:.2f} for {models} exported model(s); {free / 2**30:.0f} free"
    )
    if size * saves + model * models > free:
        yield "Warning: the disk will fill. Set trainer.max_actor_ckpt_to_keep, or another trainer.default_local_dir."


def _saves_at_once(trainer: TrainerConfig, steps: int, keeps_best: bool) -> int:
    """The most checkpoints of a run that is never stopped. A new one is whole before an old one goes."""
    every, kept = trainer.save_freq, checkpoints_kept(trainer)
    if every is None:
        every, kept = 1, kept or CLOCK_SAVES_KEPT
    saves = math.ceil(steps / every) if every > 0 else 0
    if not kept:
        return saves
    return min(saves, kept + 1 + keeps_best + (steps // trainer.keep_every if trainer.keep_every else 0))
