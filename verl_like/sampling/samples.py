"""Scored episodes as a Batch, and a Batch as lines of a file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from verl_like.agents.conversation import Conversation
from verl_like.batch import Batch, flatten, host_tensor
from verl_like.chat.images import images_in
from verl_like.checkpoint.run_directory import RunDirectory
from verl_like.data.supervised import Demonstrated
from verl_like.rewards.function import Score
from verl_like.sampling.inputs import Inputs
from verl_like.sampling.prompt_order import Draw
from verl_like.sampling.scoring import Parts
from verl_like.tracking.metrics import plain

_PER_SEQUENCE = (
    *("input", "output", "gts", "score", "scored", "group", "branch", "num_turns", "temperature", "greedy_score"),
    *("greedy_scored", "chosen", "prompt_ids", "teacher_prompt_ids"),
)
_PER_TOKEN = (
    *("rollout_log_probs", "advantages", "values", "returns"),
    *("token_rewards", "process_rewards", "teacher_log_probs", "version"),
)


@dataclass(frozen=True)
class Sample:
    draw: Draw
    temperature: float
    conversation: Conversation
    parts: Parts
    generated_at: float


def as_batch(samples: Sequence[Sample], scores: Sequence[Score]) -> Batch:
    """A row for each branch. An episode's rows lie together, and the one with `branch` 0 holds its answer."""
    numbered = [(at, *branch) for at, sample in enumerate(samples) for branch in enumerate(sample.conversation.spoken)]
    owners, numbers, branches = zip(*numbered, strict=True)
    episodes, template = [branch.episode for branch in branches], samples[0].conversation.template
    batch = Batch.of([b.prompt_ids for b in branches], [e.token_ids for e in episodes], [e.mask for e in episodes])
    batch["rollout_log_probs"] = flatten((episode.log_probs for episode in episodes), torch.float)
    batch["version"] = flatten((episode.versions for episode in episodes), torch.long)
    batch["truncated"] = host_tensor([episode.truncated for episode in episodes], torch.bool)
    batch["branch"] = host_tensor(numbers, torch.long)
    inputs = {ids: template.decode(ids) for ids in set(batch["prompt_ids"])}
    batch["input"] = [inputs[ids] for ids in batch["prompt_ids"]]
    batch["output"] = [samples[at].conversation.text_of(branch) for at, branch in zip(owners, branches, strict=True)]

    def share(name: str, values: Sequence[Any], dtype: torch.dtype | None = None) -> None:
        column = [values[owner] for owner in owners]
        batch[name] = host_tensor(column, dtype) if dtype else column

    if isinstance(samples[0].draw.prompt, Demonstrated):
        prompts = cast(list[Demonstrated], [sample.draw.prompt for sample in samples])
        share("teacher_prompt_ids", [tuple(prompt.teacher_ids) for prompt in prompts])
    share("group", [sample.draw.position for sample in samples], torch.long)
    share("temperature", [sample.temperature for sample in samples], torch.double)
    share("num_turns", [sample.conversation.turns for sample in samples], torch.long)
    # With no reply in it, an answer is all the model's own, and its tokens need not be walked again.
    own = [
        text if all(branch.episode.mask) else samples[at].conversation.own_text
        for (at, number, branch), text in zip(numbered, batch["output"], strict=True)
        if not number
    ]
    share("own_output", own)
    share("episode_info", [sample.conversation.metrics for sample in samples])
    share("score", [score.value for score in scores], torch.double)
    share("acc", list(map(_accuracy, scores)), torch.double)
    share("scored", [not (score.failure or score.is_absent) for score in scores], torch.bool)
    share("failure", [score.failure for score in scores])
    share("reward_info", [score.info for score in scores])
    for name, attribute in (("data_source", "data_source"), ("gts", "ground_truth"), ("extra_info", "extra_info")):
        share(name, [getattr(sample.conversation.row, attribute) for sample in samples])
    return batch


def _accuracy(score: Score) -> float:
    accuracy: Any = score.info.get("acc")
    return float(accuracy) if isinstance(accuracy, int | float) else score.value


def dump_samples(batch: Batch, step: int, inputs: Inputs, directory: RunDirectory) -> None:
    """An image's tokens get the model's own id for them, and its file is copied beside the lines."""
    assert directory.dumps
    per_token = {"response_ids": batch["response_ids"], "response_mask": batch.mask.int()}
    if "rollout_log_probs" in batch:
        per_token["advantages"] = torch.zeros_like(batch["rollout_log_probs"])
    # With the dataflow's own columns: enough to work the advantages out again.
    per_token |= {name: batch.masked(batch[name]) for name in _PER_TOKEN if name in batch}
    columns = {name: batch.split(values) for name, values in per_token.items()}
    columns |= {name: batch[name] for name in _PER_SEQUENCE if name in batch}
    lines = []
    for row, info in enumerate(batch.get("reward_info", [{}] * len(batch))):
        line = plain({**info, **{name: column[row] for name, column in columns.items()}})
        if images := [inputs.store.path(key) for key in images_in([*line["prompt_ids"], *line["response_ids"]])]:
            line["images"] = [f"images/{image.name}" for image in images]
            line |= {name: inputs.template.plain_ids(line[name]) for name in ("prompt_ids", "response_ids")}
        for image in images:  # Its name is a hash of its content.
            if not (copy := directory.dumps / "images" / image.name).exists():
                directory.write(copy, image.read_bytes())
        lines.append(json.dumps(line) + "\n")
    directory.write(directory.dumps / f"{step}.jsonl", "".join(lines).encode())
