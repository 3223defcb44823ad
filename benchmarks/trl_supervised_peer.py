"""Run TRL's SFTTrainer or DPOTrainer, and write its step times to metrics.jsonl.

trl_supervised_peer.py ALGORITHM MODEL ROWS.json DIRECTORY SETTINGS_AS_JSON
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback


class Recorder(TrainerCallback):
    """A callback that writes each step's time and token count under verl_like's metric names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = 0
        self.last = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            now, tokens = time.perf_counter(), logs["num_tokens"]
            line = {"timing_s/step": now - self.last, "perf/total_num_tokens": tokens - self.tokens}
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)
            self.last, self.tokens = now, int(tokens)


def main(algorithm: str, model: str, rows: str, directory: str, settings: str) -> None:
    on_gpu = torch.cuda.is_available()
    config = getattr(trl, f"{algorithm.upper()}Config")(
        output_dir=directory,
        # The same step as ours: AdamW on float32 weights, in bfloat16 where that is native.
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not on_gpu,
        bf16=on_gpu or torch.cpu._is_avx512_bf16_supported(),
        gradient_checkpointing=False,
        disable_tqdm=True,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **json.loads(settings),
    )
    dataset = Dataset.from_list(json.loads(Path(rows).read_text()))
    recorder = Recorder(Path(directory, "metrics.jsonl"))
    getattr(trl, f"{algorithm.upper()}Trainer")(model, args=config, train_dataset=dataset, callbacks=[recorder]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
