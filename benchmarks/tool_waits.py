"""Measure how long rollout waits for tools: the same episodes with tools that take no time, and that take 1 s."""

import argparse
import json
import os
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from step_time import processor
from tokenizers import Tokenizer, models, pre_tokenizers

CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'


def wait() -> str:
    """It blocks, as most tools do."""
    time.sleep(float(os.environ["TOOL_SECONDS"]))
    return "done"


def compute_score(solution_str: str) -> float:
    return 0.0


def save_tool_calling_model(directory: str) -> None:
    """Save a model whose every turn is one tool call. The call is a single token that follows any other, then EOS."""
    vocab = ["</s>", CALL, *string.ascii_lowercase]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocab)}, "a"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{% if tools %}t{% endif %}a"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    ).save_pretrained(directory)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(vocab), eos_token_id=0, **shape))
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(torch.eye(16)[[1, 0, *[1] * 26]])
        model.lm_head.weight.copy_(torch.eye(len(vocab), 16) * 9)
    model.save_pretrained(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3, help="tool calls in each episode")
    options = parser.parse_args()
    print(f"{processor()}\n\n| a call (s) | calls | sampling (s) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        save_tool_calling_model(scratch)
        Path(scratch, "rows.json").write_text(json.dumps([{"prompt": "go"}] * (options.episodes // 8)))
        settings = [f"model.path={scratch}", f"data.train_files={scratch}/rows.json", "algorithm=grpo", "rollout.n=8"]
        settings += [f"data.train_batch_size={options.episodes // 8}", "trainer.total_training_steps=1"]
        settings += [f"rollout.multi_turn.tools={__file__}:wait", f"rollout.multi_turn.max_user_turns={options.turns}"]
        settings += [f"reward.custom_reward_function.path={__file__}", "reward.num_workers=0", "trainer.save_freq=-1"]
        for seconds in ("0", "1"):
            command = [sys.executable, "-m", "main_ppo", *settings, f"trainer.default_local_dir={scratch}/{seconds}"]
            subprocess.run(command, check=True, capture_output=True, env=os.environ | {"TOOL_SECONDS": seconds})
            step = json.loads(Path(scratch, seconds, "metrics.jsonl").read_text())
            print(f"| {seconds} | {step['tools/calls']} | {step['timing_s/gen']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
