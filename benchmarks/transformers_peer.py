"""A GRPO step in plain Transformers: `generate` for each turn, padded micro-batches, and float32 AdamW."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import compute_score

from verl_like.platforms import Platform

MICRO_BATCH_TOKENS = 16384
# cuDNN's attention, which torch prefers on Hopper, builds a kernel for each new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, kw_only=True)
class TimedStep:
    """What one GRPO step took."""

    seconds: float
    turn_seconds: list[float]  # Of the episodes' first turn, their second, and so on.
    prefill_tokens: int
    episode_tokens: float  # The mean length of an episode, with its prompt.


class TransformersGRPO:
    """Trains on groups of `samples` episodes, in which every turn has `turn_tokens` tokens and gets the same reply.

    Each turn prefills the whole conversation, unless `keeps_cache` hands `generate` the last turn's KV cache.
    """

    def __init__(
        self,
        path: str | Path,
        platform: Platform,
        dtype: torch.dtype,
        *,
        samples: int,
        turn_tokens: int,
        turns: int = 1,
        reply: str = "",
        keeps_cache: bool = False,
    ) -> None:
        self._platform, self._dtype = platform, dtype
        self._samples, self._turn_tokens, self._turns, self._keeps_cache = samples, turn_tokens, turns, keeps_cache
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self._policy = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(platform.device)
        self._sampler = self._policy if dtype == torch.float32 else copy.deepcopy(self._policy).to(dtype)
        self._optimizer = torch.optim.AdamW(self._policy.parameters(), lr=1e-6, fused=True)
        self._reply_ids = torch.tensor(self._encode_reply(reply), device=platform.device)

    def step(self, texts: Sequence[str]) -> TimedStep:
        """Sample and train on prompts that all have the same number of tokens."""
        started = time.perf_counter()
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
        rows = prompts["input_ids"].repeat_interleave(self._samples, 0).to(self._platform.device)
        if self._sampler is not self._policy:
            self._sampler.load_state_dict(self._policy.state_dict())
        cache = transformers.DynamicCache(config=self._sampler.config) if self._keeps_cache else None
        sampled_positions, turn_seconds, prefill_tokens = [], [], 0
        with sdpa_kernel(BACKENDS):
            for turn in range(self._turns):
                turn_started = time.perf_counter()
                if turn:
                    rows = torch.cat([rows, self._reply_ids.expand(len(rows), -1)], 1)
                prefill_tokens += len(rows) * (rows.shape[1] - (0 if cache is None else cache.get_seq_length()))
                sampled_positions += range(rows.shape[1], rows.shape[1] + self._turn_tokens)
                rows = self._generate(rows, cache)
                turn_seconds.append(time.perf_counter() - turn_started)
            del cache
            self._update(rows, torch.tensor(sampled_positions, device=rows.device))
        return TimedStep(
            seconds=time.perf_counter() - started,
            turn_seconds=turn_seconds,
            prefill_tokens=prefill_tokens,
            episode_tokens=rows.shape[1],
        )

    def _encode_reply(self, reply: str) -> list[int]:
        """The tokens between two turns of the assistant. A turn's last token stands for its EOS."""
        mark = "TURN"
        contents = {"role": "user", "content": "a"}, {"role": "assistant", "content": mark}
        chat = [*contents, {"role": "user", "content": reply}]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        between = text.partition(mark)[2].removeprefix(self._tokenizer.eos_token)
        return self._tokenizer.encode(between, add_special_tokens=False)

    def _generate(self, rows: Tensor, cache: transformers.Cache | None) -> Tensor:
        """Append one turn to `[episodes, length]` token ids."""
        rows = self._sampler.generate(
            rows,
            attention_mask=torch.ones_like(rows),
            do_sample=True,
            top_k=0,
            max_new_tokens=self._turn_tokens,
            eos_token_id=None,
            **({} if cache is None else {"past_key_values": cache}),
        )
        self._platform.synchronize()
        return rows

    def _update(self, rows: Tensor, sampled_positions: Tensor) -> None:
        """Score `[episodes, length]` token ids, and make one update on the tokens that were sampled."""
        responses = self._tokenizer.batch_decode(rows[:, sampled_positions])
        scores = torch.tensor(list(map(compute_score, responses)), device=rows.device).view(-1, self._samples)
        advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        micro_batch = max(MICRO_BATCH_TOKENS // rows.shape[1], 1)
        for input_ids, advantage in zip(rows.split(micro_batch), advantages.split(micro_batch), strict=True):
            with torch.autocast(rows.device.type, self._dtype, enabled=self._dtype != torch.float32):
                logits = self._policy(input_ids[:, :-1], logits_to_keep=sampled_positions - 1, use_cache=False).logits
            targets = input_ids[:, sampled_positions, None]
            log_probs = logits.log_softmax(-1, dtype=torch.float).gather(2, targets)[..., 0]
            # One update on fresh samples, so the ratio is 1 and is never clipped.
            ratio = (log_probs - log_probs.detach()).exp()
            (-(advantage * ratio).sum() / (len(rows) * len(sampled_positions))).backward()
        torch.nn.utils.clip_grad_norm_(self._policy.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._platform.synchronize()
