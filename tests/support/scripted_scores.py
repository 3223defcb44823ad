"""Runs whose validations get scores from a list."""

import json

from tests.support.runs import write_lines

REWARD = """\
import json, zlib
from pathlib import Path

def compute_score(solution_str, extra_info, scores):
    if not extra_info:
        return zlib.crc32(solution_str.encode()) / 2**32
    first, *rest = json.loads(Path(scores).read_text())
    Path(scores).write_text(json.dumps(rest))
    return {"score": first, "other": -first}
"""


def script_validation_scores(run, *scores):
    """Return the settings under which the next validations get these scores, in order."""
    beside = run.directory.parent
    (beside / "reward.py").write_text(REWARD)
    (beside / "scores.json").write_text(json.dumps(scores))
    rows = write_lines(beside / "val.jsonl", [{"data_source": "letters", "prompt": "ox", "extra_info": {"a": 1}}])
    reward = [f"path={beside / 'reward.py'}", f"reward_kwargs.scores={beside / 'scores.json'}"]
    return [f"data.val_files={rows}", *(f"++custom_reward_function.{each}" for each in reward)]


def steps(count):
    return f"trainer.total_training_steps={count}"


def best_step(run):
    return json.loads((run.directory / "best_model/best.json").read_text())["step"]
