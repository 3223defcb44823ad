"""The speed workloads. Every system that is timed gets these prompts and this reward, and is reported in one way."""

import json
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    """The shape of one GRPO step."""

    prompts: int
    samples: int  # Responses per prompt.
    response_tokens: int
    shots: int  # Few-shot examples before the question.
    trl_micro_batch: int  # On `long`, 4 rows take 14.5 GiB.
    ignore_eos: bool = False  # Whether every response has `response_tokens` tokens.


WORKLOADS = {
    "short": Workload(prompts=8, samples=8, response_tokens=128, shots=0, trl_micro_batch=8),
    "long": Workload(prompts=4, samples=8, response_tokens=64, shots=3, trl_micro_batch=2),
}


def compute_score(solution_str: str) -> float:
    """Hash the response. That varies within every group, so no system can skip a group for having no signal."""
    return zlib.crc32(solution_str.encode()) / 2**32


class FixedReply:
    """An environment that answers every turn with the same text, as a quick tool would."""

    def __init__(self, reply: str) -> None:
        self._reply = reply

    async def step(self, answer: str) -> tuple[str, float, bool]:
        return self._reply, compute_score(answer), False


def format_spread(values: Sequence[float], decimals: int = 2) -> str:
    """Format the median of some measurements, and their range."""
    return f"{statistics.median(values):.{decimals}f} ({min(values):.{decimals}f} to {max(values):.{decimals}f})"


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the ratio of two medians, and the range of ratios that single measurements give."""
    median = statistics.median(numerators) / statistics.median(denominators)
    return f"{median:.2f}x ({min(numerators) / max(denominators):.2f} to {max(numerators) / min(denominators):.2f})"


def prompts(workload: Workload, gsm8k: Path, steps: int) -> list[dict[str, Any]]:
    """Build the prompt rows for some steps of a workload, from GSM8K's train.jsonl."""
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    rows, stride = [], workload.shots + 1
    for start in range(0, workload.prompts * steps * stride, stride):
        parts = [
            f"Question: {shot['question']}\nAnswer: {shot['answer']}" for shot in problems[start:][: workload.shots]
        ]
        question = problems[start + workload.shots]["question"]
        parts.append(f"Question: {question}\nThink step by step and end with '#### <number>'.")
        rows.append({"prompt": [{"role": "user", "content": "\n\n".join(parts)}]})
    return rows
