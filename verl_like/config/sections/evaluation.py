"""The keys of the commands eval and generate."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import MAX_SAMPLES, key


@dataclass
class EvalConfig:
    """The `eval` section, for `verl-like eval`, `verl-like generate` and the evaluation after training."""

    checkpoint: str | None = key(
        None, "The run, checkpoint or model that verl-like eval and generate load; null is model.path."
    )
    against: str | None = key(None, "A second run, checkpoint or model, to compare with prompt by prompt.")
    files: Any = key(None, "The files of prompts to evaluate or generate on; null is data.val_files.")
    output: str | None = key(
        None,
        "The output directory of eval, or the output file of generate: Parquet, or by its suffix JSON Lines or JSON.",
    )
    n: int = key(
        4,
        "The number of responses to each prompt: the k of mean@k, pass@k and majority@k.",
        at_least=1,
        at_most=MAX_SAMPLES,
    )
    temperature: float | None = key(
        None, "The sampling temperature of eval and generate; 0 is greedy, and null is rollout.temperature.", at_least=0
    )
    confidence: float = key(0.95, "The confidence level of the reported intervals.", above=0, at_most=0.999)
    watch: bool = key(False, "Evaluate each checkpoint of a run as it appears, until the run ends.")
    after_training: bool = key(False, "Evaluate final_model when training ends.")
