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
    models: Any = key(
        {},
        "The models that verl-like eval compares in one table: a list, or +eval.models.LABEL=MODEL for each. An entry "
        "may be a dict: a path, or a hosted endpoint's url, model and api_key_env, and a json_schema, regex or choice.",
    )
    against: str | None = key(
        None, "The baseline to compare with prompt by prompt: a label of eval.models, or a run, checkpoint or model."
    )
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
    json_schema: Any = key(None, "A JSON schema that each response of eval and generate must fit: a file, or its JSON.")
    regex: str | None = key(None, "A regular expression that each whole response of eval and generate must match.")
    choice: list[str] | None = key(None, "The texts of which each response of eval and generate must be one.")
    confidence: float = key(0.95, "The confidence level of the reported intervals.", above=0, at_most=0.999)
    metric: str | None = key(
        None,
        "The metric of eval's slices, worse prompts and thresholds, such as pass@4 or a key of the reward; null is "
        "mean@n. Higher must be better.",
    )
    slice_by: str | None = key(None, "A column of the data, or a key of extra_info, by which eval splits eval.metric.")
    min_value: float | None = key(None, "Exit with status 1 if eval.candidate's eval.metric is below this.")
    max_drop: float | None = key(
        None, "Exit with status 1 if eval.candidate's eval.metric is more than this below eval.against's.", at_least=0
    )
    candidate: str | None = key(
        None, "The label of the model that eval.min_value and eval.max_drop judge; null is the last but the baseline."
    )
    watch: bool = key(False, "Evaluate each checkpoint of a run as it appears, until the run ends.")
    after_training: bool = key(False, "Evaluate final_model when training ends.")
