"""The keys of what comes before and after RL: given answers, distillation, export and evaluation."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import MOST_SAMPLES, MOST_TOKENS, key


@dataclass
class DPOConfig:
    loss_type: str = key("sigmoid", "DPO's loss.", choices=("sigmoid", "robust", "ipo"))
    label_smoothing: float = key(0.0, "The share of pairs that are taken to be swapped.", at_least=0, at_most=0.49)


@dataclass
class KTOConfig:
    beta: float = key(0.1, "Scales the log-ratio to the reference into a reward.", above=0)
    desirable_weight: float = key(1.0, "Of rows whose label is true.", at_least=0)
    undesirable_weight: float = key(1.0, "Of the others.", at_least=0)


@dataclass
class RMConfig:
    center_rewards_coefficient: float = key(0.0, "Draws the sum of a pair's rewards to 0.", at_least=0)


@dataclass
class DistillConfig:
    over: str = key(
        "samples", "What is compared: the sampled tokens, or the whole vocabulary.", choices=("samples", "vocabulary")
    )
    beta: float = key(1.0, "Over the vocabulary: 0 is forward KL, 1 is reverse.", at_least=0, at_most=1)
    teacher_coef: float = key(1.0, "The weight of the teacher.", at_least=0)
    reward_coef: float = key(0.0, "The weight of the reward's advantage.", at_least=0)
    refresh_freq: int = key(-1, "Steps between copies of the actor to the teacher; -1 is never.", at_least=-1)
    demonstration_template: str = key(
        "{question}\n\nHere is a correct answer:\n{demonstration}\n\nNow answer in your own words.",
        "What the teacher reads in place of the last message.",
    )


@dataclass
class TeacherEndpoint:
    url: str | None = key(None, "An OpenAI-compatible endpoint that echoes log-probs, up to /v1.")
    model: str | None = key(None, "The model's name there.")
    api_key_env: str = key("TEACHER_API_KEY", "The environment variable that holds its key, if it needs one.")
    max_concurrent: int = key(16, "Requests at once.", at_least=1)
    max_retries: int = key(5, "Further tries after a rate limit, a server's error or silence.", at_least=0)
    timeout: float = key(120.0, "Seconds for one request.", above=0)


@dataclass
class ValidationSamplesConfig:
    enable: bool = key(False, "With given answers: let the model answer too, at each validation.")
    prompts: int = key(8, "So many held-out prompts,", at_least=1)
    max_tokens: int = key(128, "with so many tokens each.", at_least=1, at_most=MOST_TOKENS)


@dataclass
class ExportConfig:
    checkpoint: str | None = key(None, "verl-like export: a global_step_N, or a run directory for its last.")
    output: str | None = key(None, "The directory to make.")
    role: str = key("actor", "Whose weights.")
    adapter: bool = key(False, "Write the LoRA adapter alone, and not the merged model.")
    dtype: str | None = key(
        None, "Of any export; null is model.dtype, or float32 under LoRA.", choices=("bfloat16", "float32")
    )


@dataclass
class EvalConfig:
    checkpoint: str | None = key(
        None, "verl-like eval and generate: a run, a checkpoint or a model; null is model.path."
    )
    against: str | None = key(None, "Another, to compare with prompt by prompt.")
    files: Any = key(None, "The prompts; null is data.val_files.")
    output: str | None = key(None, "eval's directory, or generate's file: Parquet, or by its name JSON Lines or JSON.")
    n: int = key(4, "Samples of each prompt: the k of mean@k, pass@k and majority@k.", at_least=1, at_most=MOST_SAMPLES)
    temperature: float | None = key(None, "0 is greedy; null is rollout.temperature.", at_least=0)
    confidence: float = key(0.95, "Of the intervals.", above=0, at_most=0.999)
    watch: bool = key(False, "Score each checkpoint of a run as it appears, until the run ends.")
    after_training: bool = key(False, "Training ends by scoring final_model.")
