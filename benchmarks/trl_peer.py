"""Run TRL's GRPOTrainer on a workload, and write its step times to metrics.jsonl.

trl_peer.py MODEL WORKLOAD transformers|vllm|continuous auto|bfloat16|float32 PROMPTS.json STEPS DIRECTORY

WORKLOAD is a JSON object with the fields of a Workload.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.generation.continuous_batching import PagedAttentionCache
from workloads import Workload, compute_score


class Recorder(TrainerCallback):
    """A callback that writes each step's time and mean response length under verl_like's metric names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lengths = [0]
        self.last = time.perf_counter()

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Score a step's responses, and remember their lengths."""
        self.lengths = [len(ids) for ids in completion_ids]
        return [compute_score(messages[0]["content"]) for messages in completions]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        line = {"timing_s/step": now - self.last, "response_length/mean": sum(self.lengths) / len(self.lengths)}
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)
        self.last = now


def generation_settings(generation: str, on_gpu: bool, bf16: bool) -> dict[str, Any]:
    """Prepare a generation backend, and return its GRPOConfig settings. On a CPU, each needs its KV cache's size."""
    if generation == "continuous":
        # Under autocast, Accelerate takes the cache among the model's outputs for a tensor, and calls this.
        PagedAttentionCache.float = lambda cache: cache
        cache = {} if on_gpu else {"num_blocks": 512, "page_size": 32, "max_batch_tokens": 256}
        return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    if generation == "transformers":
        return {}
    if not on_gpu:
        os.environ["VLLM_TARGET_DEVICE"], os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "cpu", "nobind"
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        options = {"dtype": "bfloat16" if bf16 else "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**30}
        vllm.LLM = partial(vllm.LLM, **options)
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048}


def main(model: str, shape: str, generation: str, dtype: str, prompts: str, steps: str, directory: str) -> None:
    workload, recorder = Workload(**json.loads(shape)), Recorder(Path(directory, "metrics.jsonl"))
    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu or torch.cpu._is_avx512_bf16_supported()
    bf16 = has_bf16 if dtype == "auto" else dtype == "bfloat16"
    settings = generation_settings(generation, on_gpu, bf16)
    if workload.ignore_eos:
        settings["generation_kwargs"] = {"min_new_tokens": workload.response_tokens}
    from trl import GRPOConfig, GRPOTrainer  # Only now, since it takes vLLM's class as it is imported.

    config = GRPOConfig(
        output_dir=directory,
        max_steps=int(steps),
        # The same step as ours: one AdamW update of float32 weights, in the same compute dtype, with no KL.
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not on_gpu,
        bf16=bf16,
        learning_rate=1e-6,
        beta=0.0,
        num_generations=workload.samples,
        max_completion_length=workload.response_tokens,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // workload.trl_micro_batch,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        disable_tqdm=True,
        logging_strategy="no",
        report_to="none",
        save_strategy="no",
        **settings,
    )
    dataset = Dataset.from_list(json.loads(Path(prompts).read_text()))
    GRPOTrainer(model, recorder.reward, config, train_dataset=dataset, callbacks=[recorder]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
