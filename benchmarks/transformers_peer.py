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

MICRO_BATCH = 32  # In rows. It holds as many tokens as a micro-batch of verl_like's.
# cuDNN's attention, which torch prefers on Hopper, builds a kernel for each new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def step_times(path: Path, batches: list[list[str]], samples: int, tokens: int, platform: Platform) -> Iterator[float]:
    """Yield the seconds of a GRPO step on each batch of prompts. All prompts must have the same length."""
    device, tokenizer = platform.device, transformers.AutoTokenizer.from_pretrained(path)
    policy = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(device)
    sampler = copy.deepcopy(policy).bfloat16()
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6, fused=True)
    for texts in batches:
        started = time.perf_counter()
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        prompts = prompts.repeat_interleave(samples, 0).to(device)
        sampler.load_state_dict(policy.state_dict())
        with sdpa_kernel(BACKENDS):
            rows = sampler.generate(prompts, do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=None)
            responses = tokenizer.batch_decode(rows[:, -tokens:])
            scores = torch.tensor(list(map(compute_score, responses)), device=device).view(-1, samples)
            advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).view(-1, 1)
            for input_ids, advantage in zip(rows.split(MICRO_BATCH), advantages.split(MICRO_BATCH), strict=True):
                with torch.autocast(device.type, torch.bfloat16):
                    logits = policy(input_ids[:, :-1], logits_to_keep=tokens, use_cache=False).logits
                log_probs = logits.log_softmax(-1, dtype=torch.float).gather(2, input_ids[:, -tokens:, None])[..., 0]
                # One update on fresh samples, so the ratio is 1 and is never clipped.
                ratio = (log_probs - log_probs.detach()).exp()
                (-(advantage * ratio).sum() / (len(rows) * tokens)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        platform.synchronize()
        yield time.perf_counter() - started
