"""`verl-like eval`: one model, two side by side, or each checkpoint of a run."""

import json
import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from verl_like.checkpoint.history import reward_inputs, scoring_settings
from verl_like.checkpoint.manifest import contents
from verl_like.checkpoint.state import checkpoints_in
from verl_like.config import Config
from verl_like.config.algorithms import trains_reward_model
from verl_like.config.files.run_config import FINAL, run_of
from verl_like.config.settings import as_dict
from verl_like.errors import ConfigError, UserError
from verl_like.evaluation.sampling import Answered, Subject, answers, check_failures, sampling_config
from verl_like.evaluation.summary import Summary, compare, summarize
from verl_like.output import append_line, describe_disk_error, is_locked, never_replace, write_text
from verl_like.roles.specs import model_source
from verl_like.sampling.inputs import read_inputs
from verl_like.tracking.console import sanitize_line
from verl_like.tracking.metrics import to_jsonable

logger = logging.getLogger(__name__)

_RESULTS = "results.jsonl"
_SECONDS_BETWEEN_LOOKS = 2.0


def evaluate(config: Config) -> list[dict[str, Any]]:
    """The results, which are also logged, and added to `results.jsonl` in the output directory."""
    settings = config.eval
    given = settings.checkpoint or model_source(config).path
    run = run_of(Path(given).expanduser().absolute())
    output = Path(settings.output or (run / "eval" if run else "eval")).expanduser().absolute()
    if settings.watch and run != Path(given).expanduser().absolute():
        raise ConfigError("eval.watch needs a run directory as eval.checkpoint. Start it once the run has begun.")
    other = Subject.of(settings.against, "eval.against") if settings.against else None
    subjects = _arriving(run, output, config) if run and settings.watch else [Subject.asked_for(config)]
    baseline: list[Answered] | None = None
    results = []
    for subject in subjects:
        try:
            result, answered = _score(config, subject, output)
        except UserError:
            if not settings.watch or Path(subject.path).exists():
                raise
            logger.warning("%s was removed before it could be scored.", subject.name)
            continue
        if other:
            if baseline is None:
                own, baseline = _score(config, other, output)
                results.append(_record(own, output))
            result |= {"against": other.path, "difference": compare(answered, baseline, settings.confidence)}
            both = (each.path if subject.name == other.name else each.name for each in (subject, other))
            _show(" less ".join(both), result["difference"], settings.confidence)
        results.append(_record(result, output))
    return results


def check_final_evaluation(config: Config) -> None:
    """Now, and not after days of training."""
    if trains_reward_model(config):
        raise ConfigError("eval.after_training samples answers, which a reward model cannot give. Remove it.")
    read_inputs(sampling_config(config, None, Path(config.trainer.default_local_dir, "eval")))
    if config.eval.against:
        Subject.of(config.eval.against, "eval.against")


def evaluate_final_model(config: Config) -> None:
    final = Path(config.trainer.default_local_dir, FINAL)
    evaluate(replace(config, eval=replace(config.eval, checkpoint=str(final), watch=False)))


def _score(config: Config, subject: Subject, output: Path) -> tuple[dict[str, Any], list[Answered]]:
    own = sampling_config(config, subject, output)
    key, answered = _key(config, subject), list(answers(own, gives_up=True))
    numbered = (output / f"{subject.name}{f'_{number}' if number else ''}.jsonl" for number in count())
    file = next(path for path in numbered if not path.exists() and path.name != _RESULTS)
    lines = (
        {"place": str(each.row.location), "data_source": each.row.data_source, "question": each.row.question}
        | {"gts": to_jsonable(each.row.ground_truth), "samples": each.samples}
        for each in answered
    )
    with _naming_the_disk(file):
        write_text(file, "".join(json.dumps(line) + "\n" for line in lines), never_replace)
    check_failures(answered, own, f"{file} has the answers.")
    summary = summarize(answered, config.eval.confidence)
    _show(subject.name, summary, config.eval.confidence)
    return {**key, "samples": file.name, "sources": summary}, answered


def _key(config: Config, subject: Subject) -> dict[str, Any]:
    """What makes a result the one that is asked for. A run that starts over writes other weights to the same names."""
    own = sampling_config(config, None, Path())
    written, reward = as_dict(config), zlib.crc32(json.dumps(to_jsonable(scoring_settings(own))).encode())
    files = written["eval.files"] or written["data.val_files"]
    asked = {"files": files, **vars(own.rollout.val_kwargs), "max_tokens": own.data.max_response_length}
    inputs = {"data": list(map(contents, own.data.val_files)), **reward_inputs(own), "reward": reward}
    weights = contents(subject.path, "*.safetensors") if Path(subject.path).is_dir() else []
    model = {"name": subject.name, "model": subject.path, "weights": weights}
    model |= {"adapter": subject.adapter} if subject.adapter else {}
    return to_jsonable({**model, "settings": asked, "inputs": inputs})


def _record(result: dict[str, Any], output: Path) -> dict[str, Any]:
    with _naming_the_disk(output / _RESULTS):
        append_line(output / _RESULTS, result)
    return result


@contextmanager
def _naming_the_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {describe_disk_error(path, error)}.") from None


def _arriving(run: Path, output: Path, config: Config) -> Iterator[Subject]:
    """The checkpoints that have no result yet, until the run has ended."""
    done, seen = [], set[Path]()
    for line in (output / _RESULTS).read_bytes().splitlines() if (output / _RESULTS).exists() else ():
        with suppress(ValueError):
            done.append(json.loads(line))
    while True:
        is_running = is_locked(run)  # Asked first, so that its last checkpoint is not missed.
        for checkpoint in (new := [path for path in checkpoints_in(run).values() if path not in seen]):
            seen.add(checkpoint)
            try:
                key = _key(config, subject := Subject.of(str(checkpoint), "eval.checkpoint"))
            except (UserError, OSError) as error:
                logger.warning("%s It is passed over.", error)
                continue
            if not any(isinstance(each, dict) and key.items() <= each.items() for each in done):
                yield subject
        if not new:
            if not is_running:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _show(title: str, summary: Summary, confidence: float) -> None:
    for source, found in summary.items():
        lines = [f"{title} on {sanitize_line(source)}: {found['prompts']} prompts, {confidence:.0%} intervals"]
        for name, metric in found["metrics"].items():
            chance = f"  p = {metric['p']:.3g}" if "p" in metric else ""
            lines.append(
                "  {:<12}{:7.3f}  [{:.3f}, {:.3f}]".format(name, metric["value"], *metric["interval"]) + chance
            )
        if found.get("failures") or found.get("truncated"):
            lines.append(
                f"  {found['truncated']:.0%} of the answers were cut off, and {found['failures']} have no score"
            )
        logger.info("%s", "\n".join(lines))
