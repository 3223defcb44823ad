"""Writing samples as JSON Lines: each step's batch under `trainer.rollout_data_dir`, and validation generations."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from verl_like.batch import Batch
from verl_like.chat.images import ImageStore, find_image_keys
from verl_like.chat.template import ChatTemplate
from verl_like.sampling.source import ValGenerations
from verl_like.tracking.metrics import to_jsonable

_PER_SEQUENCE = (
    *("input", "output", "gts", "score", "scored", "group", "branch", "num_turns", "temperature", "greedy_score"),
    *("greedy_scored", "chosen", "trained", "prompt_ids", "teacher_prompt_ids"),
)
_PER_TOKEN = (
    *("rollout_log_probs", "advantages", "values", "returns"),
    *("token_rewards", "turn_rewards", "process_rewards", "teacher_log_probs", "version"),
)


class RunOutput(Protocol):
    """The part of the run directory that a stream writes to."""

    @property
    def path(self) -> Path:
        """The run directory."""

    @property
    def rollout_data_dir(self) -> Path | None:
        """The directory for dumped batches, if they are wanted."""

    def write(self, path: Path, content: bytes) -> None:
        """Write a file. A full disk does not end the run."""


class SampleDumper:
    """Writes a stream's samples to the run's files."""

    def __init__(self, output: RunOutput, template: ChatTemplate, image_store: ImageStore) -> None:
        self._output, self._template, self._image_store = output, template, image_store

    def dump_batches(self, batches: Mapping[str, Sequence[Batch]], step: int) -> None:
        """Write a line for each sample of each stream, if dumps are on, with enough to recompute the advantages.

        An image's tokens get the model's own placeholder id, and its file is copied beside the lines.
        """
        if directory := self._output.rollout_data_dir:
            lines = [
                line | {"stream": name}
                for name, same_stream in batches.items()
                for batch in same_stream
                for line in self._build_lines(batch, directory)
            ]
            self._write_lines(directory / f"{step}.jsonl", lines)

    def _build_lines(self, batch: Batch, directory: Path) -> list[dict[str, Any]]:
        columns, lines = self._columns(batch), []
        for row, info in enumerate(batch.get("reward_info", [{}] * len(batch))):
            info = {f"reward/{name}" if name in (*columns, "stream") else name: value for name, value in info.items()}
            line = to_jsonable({**info, **{name: column[row] for name, column in columns.items()}})
            images = [
                self._image_store.path(key) for key in find_image_keys([*line["prompt_ids"], *line["response_ids"]])
            ]
            if images:
                line["images"] = [f"images/{image.name}" for image in images]
                line |= {name: self._template.to_model_token_ids(line[name]) for name in ("prompt_ids", "response_ids")}
            for image in images:  # Its name is a hash of its content.
                if not (copy := directory / "images" / image.name).exists():
                    self._output.write(copy, image.read_bytes())
            lines.append(line)
        return lines

    def dump_val_generations(self, generations: ValGenerations, step: int) -> None:
        """Write what the model generated at a supervised run's validation."""
        self._write_lines(self._output.path / "validation_samples" / f"{step}.jsonl", generations)

    def _columns(self, batch: Batch) -> dict[str, Any]:
        """The columns to dump, each with one entry for each sample."""
        per_token = {"response_ids": batch["response_ids"], "response_mask": batch.mask.int()}
        if "rollout_log_probs" in batch:
            per_token["advantages"] = torch.zeros_like(batch["rollout_log_probs"])
        per_token |= {name: batch.masked(batch[name]) for name in _PER_TOKEN if name in batch}
        columns: dict[str, Any] = {name: batch.split(values) for name, values in per_token.items()}
        if "output" not in batch:  # Supervised data.
            columns["input"] = list(map(self._template.decode_prompt, batch["prompt_ids"]))
            columns["output"] = [self._template.decode(ids.tolist()) for ids in columns["response_ids"]]
        return columns | {name: batch[name] for name in _PER_SEQUENCE if name in batch}

    def _write_lines(self, path: Path, lines: list[dict[str, Any]]) -> None:
        self._output.write(path, "".join(json.dumps(line) + "\n" for line in lines).encode())
