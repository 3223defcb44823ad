"""A Transformers model as a function from a Batch to per-token outputs."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.errors import cause_of
from verl_like.models.attention import IMPLEMENTATION, hidden_states, register_attention
from verl_like.models.context_parallel.sharding import Context
from verl_like.models.fusion import fuse, unfuse
from verl_like.models.lm_head.chunked import LogitTransform, Projection
from verl_like.models.lm_head.divergence import TeacherHead
from verl_like.models.lm_head.outputs import LanguageHead
from verl_like.models.loading import Head, ModelSource, quiet_transformers
from verl_like.models.packing import padded
from verl_like.models.reward_output import reward_output
from verl_like.models.vision.embeddings import PACKABLE, Vision
from verl_like.models.vision.processor import has_vision
from verl_like.models.weights.dummy import give_stand_ins, replace_parameters
from verl_like.platforms import Platform
from verl_like.platforms.precision import ieee_float32

_PROBE_PROMPTS = [(3, 7, 4, 9, 5), (3, 7, 4, 9, 5), (8, 6)]
_PROBE_RESPONSES = [[6, 3, 8, 4], [9, 5, 7], [4, 7, 3]]


class Network(nn.Module):
    """Takes the packed path once it has matched the model's own on a probe, and plain rows if it cannot.

    The probe runs in float32, where rounding cannot pass for a fault, or hide one. Its weights are stand-ins, which
    `hollow` takes away for the real ones to be loaded.
    """

    def __init__(self, source: ModelSource, head: Head, platform: Platform) -> None:
        super().__init__()
        register_attention()
        self.model, self.head, self.platform = source.skeleton(head), head, platform
        self.transform, self.context = LogitTransform.of(self.model.config), Context()
        self.teacher: TeacherHead | None = None
        if head == "score":
            self._reward_output = reward_output(source)
        give_stand_ins(self.model, platform.device)
        self._experts = self.model.config._experts_implementation
        self.model.config._experts_implementation = "eager"  # Grouped products want dense weights.
        processor = source.image_processor()
        self.packs, self.vision = False, Vision(self.model, processor) if processor else None
        self.obstacle = _known_obstacle(self.model, head, bool(processor)) or self._try_packing()

    def hollow(self, dtype: torch.dtype, trains: bool, device: torch.device | str = "meta") -> None:
        """Buffers, such as rotary frequencies, stay exact."""
        replace_parameters(self.model, lambda like: torch.empty(like.shape, dtype=dtype, device=device))
        self.model.config._experts_implementation = self._experts
        if not trains:
            self.requires_grad_(False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Entry t is computed from the tokens before t: its `log_probs` and `entropy`, or its `values`."""
        if self.head == "score":
            return {"values": self._score(batch)}
        outputs = self._packed(batch) if self.packs else self._plain(batch)
        return self.vision.touch(outputs) if self.vision else outputs

    def _plain(self, batch: Batch) -> dict[str, Tensor]:
        token_ids, predictors = padded(batch, self.platform.device)
        inputs = self.vision.plain_inputs(token_ids) if self.vision else {"input_ids": token_ids}
        if self.head == "reward":  # Its own forward pass keeps only the last token.
            hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state
            return {"values": self._project(hidden[predictors])[:, 0].clone()}
        if self.head == "value":
            logits = self.model(**inputs, use_cache=False).logits[predictors]
            return {"values": (self._project(logits) if self.model.can_generate() else logits.float())[:, 0].clone()}
        read: list[Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0])):
            logits = self.model(**inputs, use_cache=False).logits[predictors]
        return self._language_head(batch).of_logits(logits, read[0][predictors])

    def _language_head(self, batch: Batch) -> LanguageHead:
        linear = self.model.get_output_embeddings()
        words = Projection(linear.weight, linear.bias)
        return LanguageHead(batch, words, self.transform, self.platform, self.teacher)

    def _project(self, hidden: Tensor) -> Tensor:
        score = self.model.score if hasattr(self.model, "score") else self.model.classifier
        return F.linear(hidden.float(), score.weight.float(), None if score.bias is None else score.bias.float())

    def _score(self, batch: Batch) -> Tensor:
        """Of each prompt, for each token of its response: the reward."""
        device, prompts = self.platform.device, batch["prompt_ids"]
        if self.packs:
            pad = (
                self.model.config.get_text_config().pad_token_id
            )  # The model itself reads the last token that is none.
            ends = [max((at for at, token in enumerate(ids) if token != pad), default=0) + 1 for ids in prompts]
            whole = Batch.of([ids[:end] for ids, end in zip(prompts, ends, strict=True)], [[0]] * len(prompts))
            layout = self.context.lay_out(whole, self.platform, device)
            logits = self._project(hidden_states(self.model, layout)[layout.predictors])
        else:  # One at a time, since families differ in how they take padding. A micro-batch has one distinct prompt.
            found = {}
            for ids, types in dict(zip(prompts, batch.get("token_types", [None] * len(prompts)), strict=True)).items():
                inputs = {"input_ids": ids} | ({"token_type_ids": types} if types and any(types) else {})
                found[ids] = self.model(
                    **{name: torch.tensor([row], device=device) for name, row in inputs.items()}
                ).logits
            logits = torch.cat([found[ids] for ids in prompts]).float()
        return self._reward_output(logits)[batch.sequence_of_token.to(device)]

    def _packed(self, batch: Batch) -> dict[str, Tensor]:
        def values(hidden: Tensor, _: Tensor) -> dict[str, Tensor]:
            return {"values": self._project(hidden)[:, 0].clone()}

        layout = self.context.lay_out(batch, self.platform, self.platform.device)
        hidden = hidden_states(self.model, layout, self.vision)
        return layout.outputs(hidden, self._language_head(batch) if self.head == "lm" else values)

    @torch.no_grad()
    @ieee_float32()
    def _try_packing(self) -> str | None:
        probe, original = (
            Batch.of(_PROBE_PROMPTS, _PROBE_RESPONSES),
            self.model.config.get_text_config()._attn_implementation,
        )
        if getattr(self.model.config.get_text_config(), "attn_logit_softcapping", None):
            original = "eager"  # The default attention leaves the cap out.
        self._use(original)
        expected = self(probe)
        fused = fuse(self.model.get_decoder() if has_vision(self.model.config) else self.model, self.platform.kernels)
        if obstacle := self._packed_differs(probe, expected):
            unfuse(fused)
            obstacle = self._packed_differs(probe, expected)
        if obstacle:
            self._use(original)
        return obstacle

    def _packed_differs(self, probe: Batch, expected: dict[str, Tensor]) -> str | None:
        try:
            self._use(IMPLEMENTATION)
            error = max((value - expected[name]).abs().mean().item() for name, value in self(probe).items())
        except Exception as failure:  # Its own path has just run, so whatever this is, packing caused it.
            if self.platform.is_out_of_memory(failure):
                raise
            return cause_of(failure).splitlines()[0]
        return None if error < 1e-3 else f"packed outputs differ from its own by {error:.2g}"

    def _use(self, implementation: str) -> None:
        with quiet_transformers():
            self.model.set_attn_implementation(
                {"text_config": implementation} if has_vision(self.model.config) else implementation
            )
        self.packs = implementation == IMPLEMENTATION


def repeated_layers(model: Any, names: Collection[str] | None = None) -> list[nn.Module]:
    """The blocks that are gathered and recomputed one at a time. The outermost, where they nest.

    An image encoder's are none of them, since ranks differ in how often they run it.
    """
    if names is None and has_vision(model.config):
        model = model.get_decoder()
    names = model._no_split_modules or () if names is None else names
    if type(model).__name__ in names:
        return [model]
    return [layer for child in model.children() for layer in repeated_layers(child, names)]


def _known_obstacle(model: Any, head: Head, sees_images: bool) -> str | None:
    """What a short probe might not show."""
    if head == "score" and not hasattr(model, "score"):
        return "it is an encoder"
    if sees_images and model.config.model_type not in PACKABLE:
        return "its family may treat an image's tokens otherwise than text"
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers or getattr(model, "_is_stateful", False):
        return f"it has {', '.join(sorted(other_layers)) or 'recurrent'} layers"
    if not (model.get_decoder() if has_vision(model.config) else model).is_backend_compatible():
        return "its attention cannot be replaced"
    return None
