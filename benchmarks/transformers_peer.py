"""A GRPO step in plain Transformers: `generate`, padded micro-batches, bfloat16 compute and float32 AdamW."""

import copy
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import compute_score

from verl_like.platforms import Platform

MICRO_BATCH = 32  # Rows. It has as many tokens as ours.
# cuDNN's attention, which torch prefers on Hopper, builds a kernel for each new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def step_times(path: Path, batches: list[list[str]], samples: int, tokens: int, platform: Platform) -> Iterator[float]:
    """The seconds of one step on each batch of prompts, which all have one length."""
    device, tokenizer = platform.device, transformers.AutoTokenizer.from_pretrained(path)
    policy = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(device)
    sampler = copy.deepcopy(policy).bfloat16()
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6, fused=True)
    for texts in batches:
        started, chats = time.perf_counter(), [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        prompts = prompts.repeat_interleave(samples, 0).to(device)
        sampler.load_state_dict(policy.state_dict())
        with sdpa_kernel(BACKENDS):
            rows = sampler.generate(prompts, do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=None)
            answers = tokenizer.batch_decode(rows[:, -tokens:])
            scores = torch.tensor(list(map(compute_score, answers)), device=device).view(-1, samples)
            advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).view(-1, 1)
            for some, advantage in zip(rows.split(MICRO_BATCH), advantages.split(MICRO_BATCH), strict=True):
                with torch.autocast(device.type, torch.bfloat16):
                    logits = policy(some[:, :-1], logits_to_keep=tokens, use_cache=False).logits
                log_probs = logits.log_softmax(-1, dtype=torch.float).gather(2, some[:, -tokens:, None])[..., 0]
                # One update on fresh samples, so the ratio is 1 and is never clipped.
                (-(advantage * (log_probs - log_probs.detach()).exp()).sum() / (len(rows) * tokens)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        platform.synchronize()
        yield time.perf_counter() - started
