"""`best_model/`: an export of the actor at its best validation score."""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from verl_like.checkpoint.exporter import ModelExporter
from verl_like.checkpoint.history import digest_reward_files, get_latest_setup, select_scoring_settings
from verl_like.checkpoint.manager import CheckpointManager
from verl_like.checkpoint.manifest import digest_contents
from verl_like.checkpoint.progress import Progress
from verl_like.checkpoint.run_directory import BEST_RECORD_FILE, RunDirectory
from verl_like.checkpoint.state import CorruptCheckpoint, list_checkpoints, read_state, verify_checkpoint
from verl_like.config import Config, settings
from verl_like.config.files.run_config import BEST_MODEL_DIR
from verl_like.errors import ConfigError, SaveFailed, did_you_mean
from verl_like.output import move_to_backup
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.console import sanitize_line
from verl_like.tracking.metrics import to_jsonable
from verl_like.tracking.recoveries import Recoveries

_BASIC_SAMPLING_KEYS = ("n", "do_sample", "temperature", "top_p", "top_k")
_LOSS_METRIC = re.compile(r"validation/(\w+_)?(loss|nll|divergence)|val-aux/.+/(\w+_)?loss/mean@\d+")


@dataclass(frozen=True)
class ValidationScore:
    """The one number by which a validation is compared with others. The fields' names are keys in best.json."""

    step: int
    metric: str
    value: float

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float], step: int, best_metric: str | None) -> "ValidationScore | None":
        """Score a validation by `best_metric`, or else by the mean of the val-core metrics, or else by the loss.

        Returns None if there is no such metric, or if its value is not finite.
        """
        if best_metric and best_metric not in metrics:
            raise ConfigError(
                f"trainer.best_metric={best_metric} is none of a validation's: {', '.join(metrics):.1000}."
                + did_you_mean(best_metric, metrics)
            )
        if best_metric:
            names = [best_metric]
        elif core := [name for name in metrics if name.startswith("val-core/")]:
            names = core
        elif "validation/loss" in metrics:
            names = ["validation/loss"]
        else:
            return None
        value = fmean(metrics[name] for name in names)
        if not math.isfinite(value):
            return None
        return cls(step, names[0] if len(names) == 1 else "mean of val-core", value)

    @classmethod
    def from_progress(cls, progress: Progress, default_metric: str = "held-out score") -> "ValidationScore | None":
        """Return the score of the current step, if it was validated. Format 1 did not store the metric's name."""
        if progress.held_out_score is None:
            return None
        metric = progress.held_out_metric or default_metric
        return cls(progress.step, metric, _get_sign(metric) * progress.held_out_score)

    @property
    def signed_value(self) -> float:
        """The value, negated if it is a loss, so that higher is always better."""
        return _get_sign(self.metric) * self.value

    def reaches(self, target: float) -> bool:
        """Whether the value is as good as `target`, up to the rounding of a mean."""
        return self.signed_value >= _get_sign(self.metric) * target or math.isclose(self.value, target)

    def __str__(self) -> str:
        return f"{sanitize_line(self.metric)} {self.value:.3f} at step {self.step}"


def _get_sign(metric: str) -> int:
    return -1 if _LOSS_METRIC.fullmatch(metric) else 1


def _compute_validation_checksum(config: Config, inputs: Inputs) -> int:
    """Checksum the validation's rows, and how they are sampled and scored. Files count by content, not by path."""
    scoring = {
        name: value for name, value in select_scoring_settings(config).items() if not name.endswith(("path", "rubric"))
    }
    options = asdict(config.rollout.val_kwargs) | {"stop": config.rollout.stop}
    # An option that is off changes no sample, so it must not change the checksum that a checkpoint holds.
    options = {name: value for name, value in options.items() if value or name in _BASIC_SAMPLING_KEYS}
    if isinstance(schema := options.get("json_schema"), str) and os.path.isfile(os.path.expanduser(schema)):
        options["json_schema"] = digest_contents(schema)
    sampling = options, config.data.max_response_length
    setup = (
        inputs.fingerprint.val_rows_checksum,
        len(inputs.val_prompts),
        sampling,
        scoring,
        digest_reward_files(config, inputs.rewards.digest),
    )
    return zlib.crc32(json.dumps(to_jsonable(setup)).encode())


class BestModel:
    """Keeps `best_model/` up to date. The directory holds its own score, so the two agree after any crash."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        directory: RunDirectory,
        checkpoints: CheckpointManager,
        recoveries: Recoveries,
    ) -> None:
        self._directory = directory
        self._checkpoints = checkpoints
        self._exporter = ModelExporter(config, directory, checkpoints)
        self._recoveries = recoveries
        self._is_enabled = config.trainer.keep_best and not config.trainer.val_only
        self._val_files = settings.as_dict(config)["data.val_files"]
        self.validation_checksum = _compute_validation_checksum(config, inputs)

    @property
    def score(self) -> ValidationScore | None:
        """The score of the `best_model` that is on disk, if there is one."""
        with suppress(KeyError, TypeError, ValueError):
            record = self._directory.read_best_record()
            return ValidationScore(int(record["step"]), str(record["metric"]), float(record["value"]))
        return None

    def update(self) -> None:
        """Export the current actor if this step's validation is the best so far. A tie keeps the earlier model.

        A best model from another metric or validation setup is moved to a backup. A failed write does not end the run.
        """
        score = ValidationScore.from_progress(self._checkpoints.progress)
        scores_actor = "actor" in self._checkpoints.models and self._checkpoints.validated_role == "actor"
        if not (score and self._is_enabled and scores_actor):
            return
        best = self.score
        checkpoint = None
        if best is None:
            # A run that went back to a step, or that has no best model yet, may have saved a better one than this.
            saved = self._find_best_checkpoint(score.metric)
            if saved and saved[0].signed_value >= score.signed_value:
                score, checkpoint = saved
        elif (
            best.metric != score.metric
            or self._directory.read_best_record().get("validation") != self.validation_checksum
        ):
            move_to_backup([self._directory.path / BEST_MODEL_DIR], self._directory.path)
        elif best.signed_value >= score.signed_value:
            return
        self._export(score, checkpoint)

    def _export(self, score: ValidationScore, checkpoint: Path | None) -> None:
        record = json.dumps({**asdict(score), "validation": self.validation_checksum}, indent=1) + "\n"
        try:
            self._exporter.export(
                BEST_MODEL_DIR,
                add_files=lambda model_dir: (model_dir / BEST_RECORD_FILE).write_text(record),
                checkpoint=checkpoint,
            )
        except SaveFailed as error:
            self._recoveries.record("failed_saves", str(error), "Training goes on")

    def _find_best_checkpoint(self, metric: str) -> tuple[ValidationScore, Path] | None:
        """Return the intact checkpoint with the best comparable score, if the run has resumed and has one."""
        resumed_from = self._checkpoints.resumed_from
        if not resumed_from:
            return None
        candidates = []
        for path in (resumed_from, *list_checkpoints(self._directory.path).values()):
            with suppress(CorruptCheckpoint):
                if score := self._read_comparable_score(path, metric):
                    candidates.append((score, path))
        for score, path in sorted(candidates, key=lambda candidate: (-candidate[0].signed_value, candidate[0].step)):
            with suppress(CorruptCheckpoint):
                verify_checkpoint(path, with_optimizers=False)
                return score, path
        return None

    def _read_comparable_score(self, checkpoint: Path, metric: str) -> ValidationScore | None:
        """Return a checkpoint's score, if it is of this metric and this validation setup."""
        state = read_state(checkpoint)
        progress = Progress(**state["progress"])
        score = ValidationScore.from_progress(progress, metric)
        if progress.validation is None:  # Format 1 has only the names of the files.
            is_comparable = get_latest_setup(state["history"])["settings"]["data.val_files"] == self._val_files
        else:
            is_comparable = progress.validation == self.validation_checksum
        return score if score and score.metric == metric and is_comparable else None
