"""Wraps a Hugging Face model as a function from a Batch to per-token outputs, with sequence packing where it works."""

import math
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.batch.routed_experts import ROUTING_MISMATCH
from verl_like.compat.transformers import get_attn_implementation, no_split_class_names, swap_experts_implementation
from verl_like.config.roles import HeadType
from verl_like.errors import describe_error
from verl_like.models.attention import ATTN_IMPLEMENTATION, compute_hidden_states, register_attention
from verl_like.models.attention_layers import adapt_attention_layers, needs_eager_attention
from verl_like.models.context_parallel.sharding import ContextParallel
from verl_like.models.fusion import fuse, unfuse
from verl_like.models.lm_head.chunked import LMHeadShard, LogitTransform
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.lm_head.outputs import LMHead
from verl_like.models.loading import ModelSource, quiet_transformers
from verl_like.models.packing import pad_batch
from verl_like.models.packing_support import describe_unpackable_model, get_text_model
from verl_like.models.recurrent.mixers import adapt_mixers, reference_mixers
from verl_like.models.reward_output import build_logits_to_reward
from verl_like.models.rope import PerSequenceRope, describe_rope_switch
from verl_like.models.routing.replay import RouterReplay
from verl_like.models.score_head import ScoreHead, get_backbone
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.models.vision.processor import has_vision
from verl_like.models.weights.dummy import init_dummy_weights, replace_parameters
from verl_like.platforms import Platform
from verl_like.platforms.precision import ieee_float32
from verl_like.platforms.transfer import upload

_PROBE_PROMPTS = [(3, 7, 4, 9, 5), (3, 7, 4, 9, 5), (8, 6)]
_PROBE_RESPONSES = [[6, 3, 8, 4], [9, 5, 7], [4, 7, 3]]
_PROBE_TOLERANCE = 1e-3
_CAUSALITY_RESPONSES = [[6, 3, 8, 4, 9, 5], [6, 7, 4, 9, 3, 8]]
_CAUSALITY_TOLERANCE = 1e-4


class HFModelWrapper(nn.Module):
    """A Hugging Face model with its head, for the FSDP backend and the built-in rollout engine.

    Sequence packing and fused kernels are used only if they match the model's own forward pass on a probe batch.
    Otherwise the model runs on padded batches, and `packing_unsupported_reason` says why. The probe runs in float32,
    where rounding can neither pass for a bug nor hide one, and on dummy weights: call `init_empty_weights` before
    loading the real ones. `longest_sequence` bounds the length of a prompt with its response.
    """

    def __init__(
        self, source: ModelSource, head: HeadType, platform: Platform, longest_sequence: float = math.inf
    ) -> None:
        super().__init__()
        register_attention()
        self.model = source.build_skeleton(head)
        self.head = head
        self.platform = platform
        self.transform = LogitTransform.from_config(self.model.config)
        self.context_parallel = ContextParallel()
        self._teacher_head: TeacherHead | None = None
        self._router_replay: RouterReplay | None = None
        if head == "score":
            self._logits_to_reward = build_logits_to_reward(source)
        init_dummy_weights(self.model, platform.device)
        # Grouped GEMM needs dense weights, and the dummy weights are strided views.
        self._experts_implementation = swap_experts_implementation(self.model.config, "eager")
        processor = source.image_processor()
        self.vision = VisionEmbedder(self.model, processor) if processor else None
        self.uses_packing = False
        # A reward model reads its own tokens, whose number the run's limits do not bound.
        reason = describe_rope_switch(self.model.config, math.inf if head == "score" else longest_sequence)
        self.rope = PerSequenceRope(self.model) if reason else None
        reason = reason or describe_unpackable_model(self.model, head, processor)
        self.packing_unsupported_reason = reason or self._try_packing()
        if self.packing_unsupported_reason and head != "score" and self._sees_later_tokens():
            raise source.not_causal_error("changing a token changes the outputs before it")

    def init_empty_weights(self, dtype: torch.dtype, trainable: bool, device: torch.device | str = "meta") -> None:
        """Replace the dummy weights with uninitialized ones. Unlike `to_empty`, this keeps buffers such as RoPE's."""
        replace_parameters(self.model, lambda old: torch.empty(old.shape, dtype=dtype, device=device))
        swap_experts_implementation(self.model.config, self._experts_implementation)
        if not trainable:
            self.requires_grad_(False)

    def cast_matrix_buffers(self, dtype: torch.dtype) -> None:
        """Cast the stored buffers that multiply activations, such as MiniMax's decays, as `from_pretrained` does.

        Vectors, such as a router's bias, stay in float32.
        """
        for buffer in self.model.state_dict(keep_vars=True).values():
            if not isinstance(buffer, nn.Parameter) and buffer.is_floating_point() and buffer.ndim > 1:
                buffer.data = buffer.to(dtype)

    def set_context_parallel(self, context_parallel: ContextParallel) -> None:
        """Shard the tokens of every later batch over a context-parallel group."""
        self.context_parallel = context_parallel

    def set_teacher_head(self, teacher: TeacherHead) -> None:
        """Add the output `divergence` for batches that have `teacher_hidden`."""
        self._teacher_head = teacher

    def enable_router_replay(self, only_compares: bool = False) -> None:
        """Route by a batch's `routed_experts`, and output `routing_mismatch`. Call it before `init_empty_weights`."""
        self._router_replay = RouterReplay(self, find_decoder_layers(self.model), only_compares)

    def forward(self, batch: Batch, return_hidden: bool = False) -> dict[str, Tensor]:
        """Return `LM_OUTPUTS`, or `values` for any other head, each `[num_response_tokens]`.

        The entry of a response token is computed from the tokens before it. `return_hidden` adds `hidden`, the LM
        head's input.
        """
        if self.head == "score":
            return {"values": self._score_prompts(batch)}
        run = self._forward_packed if self.uses_packing else self._forward_padded
        with self.rope.with_lengths(_sequence_lengths(batch)) if self.rope else nullcontext():
            outputs = run(batch, return_hidden)
        return self.vision.add_zero_gradients(outputs) if self.vision else outputs

    def _forward_packed(self, batch: Batch, return_hidden: bool) -> dict[str, Tensor]:
        def value_head(hidden: Tensor, _: Tensor) -> dict[str, Tensor]:
            return {"values": self._apply_score_layer(hidden)[:, 0].clone()}

        packed = self.context_parallel.pack_and_shard(batch, self.platform, self.platform.device)
        if replay := self._router_replay:
            replay.set_experts(packed.upload_routed_experts())
        hidden = compute_hidden_states(self.model, packed, self.vision)
        head = self._build_lm_head(batch, return_hidden) if self.head == "lm" else value_head
        outputs = packed.apply_head(hidden, head)
        if replay and (mismatch := replay.compute_mismatch()) is not None:
            outputs |= packed.apply_head(mismatch[:, None], lambda rows, _: {ROUTING_MISMATCH: rows[:, 0]})
        return outputs

    def _forward_padded(self, batch: Batch, return_hidden: bool) -> dict[str, Tensor]:
        token_ids, indices = pad_batch(batch, self.platform.device)
        inputs = self.vision.padded_inputs(token_ids) if self.vision else {"input_ids": token_ids}
        # A sequence classifier's own forward pass keeps only the last token, and no classifier's is in float32.
        if self.head == "reward" or isinstance(self.model, ScoreHead):
            hidden = get_backbone(self.model)(**inputs, use_cache=False).last_hidden_state
            return {"values": self._apply_score_layer(hidden[indices])[:, 0].clone()}
        if self.head == "value":
            return {"values": self.model(**inputs, use_cache=False).logits[indices][:, 0].float().clone()}
        if replay := self._router_replay:
            replay.set_padded_experts(batch, token_ids)
        head_inputs: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            logits = self.model(**inputs, use_cache=False).logits[indices]
        outputs = self._build_lm_head(batch, return_hidden).outputs_from_logits(logits, head_inputs[0][indices])
        if replay and (mismatch := replay.compute_mismatch()) is not None:
            outputs[ROUTING_MISMATCH] = mismatch.view(token_ids.shape)[indices]
        return outputs

    def _build_lm_head(self, batch: Batch, return_hidden: bool) -> LMHead:
        linear = self.model.get_output_embeddings()
        shard = LMHeadShard(linear.weight, linear.bias)
        return LMHead(
            batch,
            shard,
            self.transform,
            platform=self.platform,
            teacher=self._teacher_head,
            return_hidden=return_hidden,
        )

    def _apply_score_layer(self, hidden: Tensor) -> Tensor:
        """Map `[num_tokens, hidden_size]` to `[num_tokens, num_labels]`, in float32."""
        score = self.model.score if hasattr(self.model, "score") else self.model.classifier
        return F.linear(hidden.float(), score.weight.float(), None if score.bias is None else score.bias.float())

    def _score_prompts(self, batch: Batch) -> Tensor:
        """Run a reward model on each prompt, and repeat the reward for each token of that prompt's response."""
        logits = self._classify_packed(batch) if self.uses_packing else self._classify_one_by_one(batch)
        return self._logits_to_reward(logits)[upload([batch.token_to_sequence], self.platform.device)[0]]

    def _classify_packed(self, batch: Batch) -> Tensor:
        """Return logits of `[batch_size, num_labels]`, read at the last non-padding token as Transformers does."""
        pad_token_id = self.model.config.get_text_config().pad_token_id
        prompts = []
        for ids in batch["prompt_ids"]:
            last = next((index for index in reversed(range(len(ids))) if ids[index] != pad_token_id), 0)
            prompts.append(ids[: last + 1])
        unpadded = Batch.from_token_ids(prompts, [[0]] * len(prompts))
        packed = self.context_parallel.pack_and_shard(unpadded, self.platform, self.platform.device)
        hidden = compute_hidden_states(self.model, packed)
        return packed.apply_head(hidden, lambda last, _: {"logits": self._apply_score_layer(last)})["logits"]

    def _classify_one_by_one(self, batch: Batch) -> Tensor:
        """Return logits of `[batch_size, num_labels]` without batching, since families differ in how they pad.

        On this path a micro-batch has only one distinct prompt anyway.
        """
        prompts = batch["prompt_ids"]
        token_types = batch.get("token_types", [None] * len(prompts))
        logits = {}
        for ids, types in dict(zip(prompts, token_types, strict=True)).items():
            inputs = {"input_ids": torch.tensor([ids], device=self.platform.device)}
            if types and any(types):
                inputs["token_type_ids"] = torch.tensor([types], device=self.platform.device)
            logits[ids] = self.model(**inputs).logits
        return torch.cat([logits[ids] for ids in prompts]).float()

    @torch.no_grad()
    @ieee_float32()
    def _try_packing(self) -> str | None:
        """Switch to sequence packing, with fused kernels if possible. If the probe fails, switch back and say why."""
        probe = Batch.from_token_ids(_PROBE_PROMPTS, _PROBE_RESPONSES)
        text_model, text_config = get_text_model(self.model), self.model.config.get_text_config()
        original = "eager" if needs_eager_attention(self.model) else get_attn_implementation(text_config)
        self._set_attn_implementation(original)
        with reference_mixers(self.model), quiet_transformers():  # It would warn that its kernels are missing.
            expected = self(probe)
        undo_mixers, undo_attention = adapt_mixers(self.model), adapt_attention_layers(text_model)
        fused = fuse(text_model, self.platform.kernels)
        if reason := self._find_packing_mismatch(probe, expected):
            unfuse(fused)
            reason = self._find_packing_mismatch(probe, expected)
        if reason:
            undo_attention()
            undo_mixers()
            self._set_attn_implementation(original)
        return reason

    @torch.no_grad()
    @ieee_float32()
    def _sees_later_tokens(self) -> bool:
        """Whether the model is bidirectional, as an encoder is. One that passed the packing probe is not."""
        name = "entropy" if self.head == "lm" else "values"
        batches = [Batch.from_token_ids(_PROBE_PROMPTS[:1], [response]) for response in _CAUSALITY_RESPONSES]
        with reference_mixers(self.model):
            first, second = (self(batch)[name][0] for batch in batches)
        return bool((first - second).abs() > _CAUSALITY_TOLERANCE)

    def _find_packing_mismatch(self, probe: Batch, expected: dict[str, Tensor]) -> str | None:
        try:
            self._set_attn_implementation(ATTN_IMPLEMENTATION)
            difference = max((value - expected[name]).abs().mean().item() for name, value in self(probe).items())
        except Exception as error:  # The padded path has just run, so whatever this is, packing caused it.
            if self.platform.is_out_of_memory(error):
                raise
            return describe_error(error).splitlines()[0]
        return None if difference < _PROBE_TOLERANCE else f"packed outputs differ from its own by {difference:.2g}"

    def _set_attn_implementation(self, implementation: str) -> None:
        with quiet_transformers():
            self.model.set_attn_implementation(
                {"text_config": implementation} if has_vision(self.model.config) else implementation
            )
        self.uses_packing = implementation == ATTN_IMPLEMENTATION


def find_decoder_layers(model: Any) -> list[nn.Module]:
    """Return the transformer blocks, the units of FSDP wrapping and activation recomputation. The outermost, if nested.

    A vision tower's blocks are left out, since ranks run it different numbers of times.
    """
    text_model = get_text_model(model)
    return _find_outermost(text_model, no_split_class_names(text_model))


def _sequence_lengths(batch: Batch) -> list[int]:
    return [len(prompt) + length for prompt, length in zip(batch["prompt_ids"], batch.lengths.tolist(), strict=True)]


def _find_outermost(module: nn.Module, class_names: Collection[str]) -> list[nn.Module]:
    if type(module).__name__ in class_names:
        return [module]
    return [layer for child in module.children() for layer in _find_outermost(child, class_names)]
