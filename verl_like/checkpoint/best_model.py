"""`best_model/`: the actor at its best validation."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from verl_like.checkpoint.history import latest, reward_inputs, scoring_settings
from verl_like.checkpoint.manager import CheckpointManager, Progress
from verl_like.checkpoint.run_directory import BEST_RECORD, RunDirectory
from verl_like.checkpoint.state import Damaged, checkpoints_in, read_state, verified_state
from verl_like.config import Config, settings
from verl_like.config.files.run_config import BEST
from verl_like.errors import ConfigError, SaveFailed, did_you_mean
from verl_like.output import move_to_backup
from verl_like.sampling.inputs import Inputs
from verl_like.tracking.console import sanitize_line
from verl_like.tracking.metrics import to_jsonable
from verl_like.tracking.recoveries import Recoveries

_A_LOSS = re.compile(r"validation/(\w+_)?(loss|nll|divergence)|val-aux/.+/(\w+_)?loss/mean@\d+")


@dataclass(frozen=True)
class HeldOutScore:
    """The one number by which a validation is compared with others."""

    step: int
    metric: str
    value: float

    @classmethod
    def among(cls, metrics: Mapping[str, float], step: int, best_metric: str | None) -> "HeldOutScore | None":
        """`best_metric`, or else the mean of val-core, or else the loss. None if that is not a number."""
        if best_metric and best_metric not in metrics:
            raise ConfigError(
                f"trainer.best_metric={best_metric} is none of a validation's: {', '.join(metrics):.1000}."
                + did_you_mean(best_metric, metrics)
            )
        core = [name for name in metrics if name.startswith("val-core/")]
        names = [best_metric] if best_metric else core or [name for name in metrics if name == "validation/loss"]
        if not names or not math.isfinite(value := fmean(metrics[name] for name in names)):
            return None
        return cls(step, names[0] if len(names) == 1 else "mean of val-core", value)

    @classmethod
    def of(cls, progress: Progress, usual_metric: str = "held-out score") -> "HeldOutScore | None":
        """Format 1 does not name its metric."""
        if progress.held_out_score is None:
            return None
        metric = progress.held_out_metric or usual_metric
        return cls(progress.step, metric, _sign(metric) * progress.held_out_score)

    @property
    def merit(self) -> float:
        """Higher is better."""
        return _sign(self.metric) * self.value

    def __str__(self) -> str:
        return f"{sanitize_line(self.metric)} {self.value:.3f} at step {self.step}"


def _sign(metric: str) -> int:
    return -1 if _A_LOSS.fullmatch(metric) else 1


def _checksum(config: Config, inputs: Inputs) -> int:
    """Of which rows are held out, and how they are sampled and scored. Files count by their content."""
    scoring = {name: value for name, value in scoring_settings(config).items() if not name.endswith(("path", "rubric"))}
    sampling = asdict(config.rollout.val_kwargs), config.data.max_response_length
    how = inputs.fingerprint.val_rows, len(inputs.val_prompts), sampling, scoring, reward_inputs(config)
    return zlib.crc32(json.dumps(to_jsonable(how)).encode())


class BestModel:
    """Keeps `best_model/` up to date. The folder holds its own score, so the two agree after any crash."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        directory: RunDirectory,
        checkpoints: CheckpointManager,
        recoveries: Recoveries,
    ) -> None:
        self._directory, self._checkpoints, self._recoveries = directory, checkpoints, recoveries
        self._is_on = config.trainer.keep_best and not config.trainer.val_only
        self._val_files, self.validation = settings.as_dict(config)["data.val_files"], _checksum(config, inputs)

    @property
    def score(self) -> HeldOutScore | None:
        with suppress(KeyError, TypeError, ValueError):
            record = self._directory.best_record()
            return HeldOutScore(int(record["step"]), str(record["metric"]), float(record["value"]))
        return None

    def consider(self, score: HeldOutScore | None) -> None:
        """Of the actor as it is now. A tie keeps the earlier. A write that fails ends no run."""
        if not (score and self._is_on and "actor" in self._checkpoints.models):
            return
        best, checkpoint = self.score, None
        if best and (best.metric, self._directory.best_record().get("validation")) != (score.metric, self.validation):
            move_to_backup([self._directory.path / BEST], self._directory.path)
        elif best and best.merit >= score.merit:
            return
        elif not best and (saved := self._best_checkpoint(score.metric)) and saved[0].merit >= score.merit:
            score, checkpoint = saved
        record = json.dumps({**asdict(score), "validation": self.validation}, indent=1) + "\n"
        try:
            self._checkpoints.write_actor(BEST, lambda new: (new / BEST_RECORD).write_text(record), checkpoint)
        except SaveFailed as error:
            self._recoveries.record("failed_saves", str(error), "Training goes on")

    def _best_checkpoint(self, metric: str) -> tuple[HeldOutScore, Path] | None:
        """A run that went back to a step, or that has no best model yet, may have saved a better one than this."""
        resumed, found = self._checkpoints.resumed_from, []
        for path in [resumed, *checkpoints_in(self._directory.path).values()] if resumed else ():
            with suppress(Damaged):
                state = read_state(path)
                score = HeldOutScore.of(progress := Progress(**state["progress"]), metric)
                if progress.validation is None:  # Format 1 has only the names of the files.
                    is_comparable = latest(state["history"])["settings"]["data.val_files"] == self._val_files
                else:
                    is_comparable = progress.validation == self.validation
                found += [(score, path)] if score and score.metric == metric and is_comparable else []
        for score, path in sorted(found, key=lambda each: (-each[0].merit, each[0].step)):
            with suppress(Damaged):
                verified_state(path, with_optimizers=False)
                return score, path
        return None
