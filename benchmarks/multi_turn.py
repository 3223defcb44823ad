"""Time a GRPO step on episodes of many turns with short fixed replies, in verl_like and in plain Transformers.

transformers calls `generate` on the whole conversation at each turn. transformers_cached also hands it the last turn's
KV cache, which is simple here because all episodes have the same lengths.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import workloads
from step_time import DTYPES, processor
from transformers_peer import TimedStep, TransformersGRPO
from workloads import format_ratio, format_spread

from verl_like import load_config
from verl_like.cli.bench import run_timed_steps
from verl_like.platforms import Platform, get_platform
from verl_like.roles import Rollout
from verl_like.rollout.requests import Generate, Generation, SamplingParams

SYSTEMS = ("verl_like", "transformers", "transformers_cached")
REPLY = "That record is not on this shelf."
MAX_TEMPLATE_TOKENS = 64  # More than a chat template puts around a message.


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """A multi-turn workload."""

    batches: list[list[str]]  # Each step's prompts, all with the same number of tokens. The first step is warm-up.
    samples: int
    turns: int
    turn_tokens: int
    reply: str


@dataclass
class _Episode:
    """Gives the turns of one episode a fixed length, and times them.

    In a run, only a stop token ends a turn. Its place would be random, and padding would then penalize the peers.
    """

    generate: Generate
    turn_tokens: int
    times: list[float] = field(default_factory=list)  # When it began, and when each turn ended.
    new_tokens: list[int] = field(default_factory=list)  # Of the prompt, and then of each reply.
    length: int = 0

    async def __call__(self, prompt_ids: Sequence[int], params: SamplingParams) -> Generation:
        self.times = self.times or [time.perf_counter()]
        turn = await self.generate(prompt_ids, replace(params, max_tokens=self.turn_tokens, stop_ids=frozenset()))
        self.times.append(time.perf_counter())
        self.new_tokens.append(len(prompt_ids) - self.length)
        self.length = len(prompt_ids) + len(turn.token_ids)
        return replace(turn, finish_reason="stop")


@contextmanager
def _fixed_turns(turn_tokens: int) -> Iterator[list[list[list[_Episode]]]]:
    """Put an `_Episode` between each episode of a run and its engine, and list them by step and group."""
    groups_by_step: list[list[list[_Episode]]] = []
    route = Rollout.route

    def route_fixed_turns(rollout: Rollout, *arguments: Any) -> list[list[_Episode]]:
        groups = [[_Episode(each, turn_tokens) for each in group] for group in route(rollout, *arguments)]
        groups_by_step.append(groups)
        return groups

    Rollout.route = route_fixed_turns
    try:
        yield groups_by_step
    finally:
        Rollout.route = route


def time_verl_like(model: str | Path, workload: Episodes, overrides: Sequence[str]) -> tuple[list[TimedStep], int]:
    """Return the timed steps, and the tokens that a step must prefill: each group's prompt once, and every reply."""
    with tempfile.TemporaryDirectory() as scratch, _fixed_turns(workload.turn_tokens) as groups_by_step:
        data = Path(scratch, "prompts.json")
        data.write_text(json.dumps([{"prompt": text} for batch in workload.batches for text in batch]))
        config = load_config([*_build_settings(model, data, workload), *overrides])
        with redirect_stdout(sys.stderr):  # Only the results go to stdout.
            records = run_timed_steps(config, len(workload.batches))

    steps = []
    for record, groups in zip(records, groups_by_step[1:], strict=True):
        episodes = [episode for group in groups for episode in group]
        if any(len(episode.new_tokens) != workload.turns for episode in episodes):
            raise RuntimeError(f"An episode ended before its {workload.turns} turns.")
        durations = ([end - start for start, end in pairwise(episode.times)] for episode in episodes)
        steps.append(
            TimedStep(
                seconds=record["timing_s/step"],
                turn_seconds=list(map(statistics.fmean, zip(*durations, strict=True))),
                prefill_tokens=record.get("rollout/prefill_tokens", 0),
                episode_tokens=statistics.fmean(episode.length for episode in episodes),
            )
        )
    prompt_tokens = sum(group[0].new_tokens[0] for group in groups_by_step[-1])
    return steps, prompt_tokens + sum(sum(each.new_tokens[1:]) for group in groups_by_step[-1] for each in group)


def _build_settings(model: str | Path, data: Path, workload: Episodes) -> list[str]:
    longest_turn = workload.turn_tokens + len(workload.reply) + MAX_TEMPLATE_TOKENS
    settings = {
        "algorithm": "grpo",
        "model.path": model,
        "data.train_files": data,
        "data.shuffle": False,
        "data.train_batch_size": len(workload.batches[0]),
        "data.max_response_length": workload.turns * longest_turn,
        "rollout.n": workload.samples,
        "rollout.multi_turn.max_assistant_turns": workload.turns,
        "+rollout.agent.environments.archive.class_name": f"{workloads.__file__}:FixedReply",
        "+rollout.agent.environments.archive.config.reply": json.dumps(workload.reply),
        "trainer.launcher": "local",
    }
    return [f"{key}={value}" for key, value in settings.items()]


def time_transformers(
    model: str | Path, workload: Episodes, platform: Platform, dtype: str, *, keeps_cache: bool = False
) -> list[TimedStep]:
    """Return the timed steps of plain Transformers."""
    peer = TransformersGRPO(
        model,
        platform,
        platform.compute_dtype(dtype),
        samples=workload.samples,
        turn_tokens=workload.turn_tokens,
        turns=workload.turns,
        reply=workload.reply,
        keeps_cache=keeps_cache,
    )
    return list(map(peer.step, workload.batches))[1:]


def format_turn_times(steps: Sequence[TimedStep]) -> tuple[str, str]:
    """Format the mean milliseconds of a turn in the first quarter of those that follow a reply, and in the last."""
    count = max(len(steps[0].turn_seconds) // 4, 1)
    early = [1000 * statistics.fmean(step.turn_seconds[1 : 1 + count]) for step in steps]
    late = [1000 * statistics.fmean(step.turn_seconds[-count:]) for step in steps]
    return format_spread(early, 0), format_spread(late, 0)


def format_prefill(steps: Sequence[TimedStep], needed: int | None) -> str:
    """Format the most tokens that a step prefilled, and their ratio to those needed, if that is known."""
    if not (prefilled := max(step.prefill_tokens for step in steps)):
        return "not reported"
    return f"{prefilled}, {prefilled / needed:.2f}x the {needed} needed" if needed else str(prefilled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up, and is not counted")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="of compute, in every system")
    parser.add_argument("--prompts", type=int, default=2, help="in a step")
    parser.add_argument("--samples", type=int, default=2, help="episodes for each prompt")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--turn-tokens", type=int, default=8)
    parser.add_argument("--overrides", nargs="+", default=[], metavar="key=value", help="for verl_like")
    options = parser.parse_args()
    if min(options.steps, options.samples, options.turns) < 2 or min(options.prompts, options.turn_tokens) < 1:
        parser.error("it needs at least 2 steps, samples and turns, and at least 1 prompt and token in a turn")

    texts = [f"Find record {number:06d} in the archive." for number in range(options.steps * options.prompts)]
    workload = Episodes(
        batches=[texts[step :: options.steps] for step in range(options.steps)],
        samples=options.samples,
        turns=options.turns,
        turn_tokens=options.turn_tokens,
        reply=REPLY,
    )
    overrides = [f"model.dtype={options.dtype}", *options.overrides]
    platform = get_platform(load_config(overrides).trainer.device)
    platform.prepare_worker(1)
    time_peer = partial(time_transformers, options.model, workload, platform, options.dtype)

    print(f"{options.model} on {processor()}, dtype {options.dtype}.")
    print(f"{options.prompts} x {options.samples} episodes of {options.turns} turns of {options.turn_tokens} tokens.")
    print(f"Medians and ranges of {options.steps - 1} step(s), after a warm-up step.\n")
    print("| system | step (s) | episode tokens | prefilled | early turn (ms) | late turn (ms) | verl_like's speedup |")
    print("|---|---|---|---|---|---|---|", flush=True)
    own_seconds, needed = [], None
    for system in sorted(set(options.systems), key=SYSTEMS.index):
        if system == "verl_like":
            steps, needed = time_verl_like(options.model, workload, overrides)
        else:
            steps = time_peer(keeps_cache=system == "transformers_cached")
        seconds = [step.seconds for step in steps]
        cells = [system, format_spread(seconds, 1), f"{steps[-1].episode_tokens:.0f}", format_prefill(steps, needed)]
        cells += [*format_turn_times(steps), format_ratio(seconds, own_seconds) if own_seconds else ""]
        print(f"| {' | '.join(cells)} |", flush=True)
        if system == "verl_like":
            own_seconds = seconds
        gc.collect()
        platform.release_memory()


if __name__ == "__main__":
    main()
