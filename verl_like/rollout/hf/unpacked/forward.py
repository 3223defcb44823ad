"""A model's own forward pass, as a function from tokens and a cache to logits and the next cache."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import transformers
from torch import Tensor

from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.transfer import upload

# Families and versions name their cache differently, but take it back under the name that they return it by.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MROPE_DELTA = "rope_deltas"  # How far an image has moved the positions of the text after it.


class CachedOutput(NamedTuple):
    """The logits after each row's last token, `[batch_size, vocab_size]`, and all that the next pass needs."""

    logits: Tensor
    cache: dict[str, Any]


class ModelForward:
    """Calls a model with only those arguments that it takes, and keeps no sequence's state in it between calls."""

    def __init__(self, wrapper: HFModelWrapper) -> None:
        self._wrapper = wrapper
        self._model = wrapper.model
        self.device = wrapper.platform.device
        self.has_mrope = hasattr(self._model.base_model, _MROPE_DELTA)
        self._parameters = inspect.signature(self._model.forward).parameters
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}
        self._cache_names = [name for name in _CACHE_NAMES if name in self._parameters]
        self._needs_empty_cache = False
        self._module_states: list[tuple[Any, str]] = []  # The modules and attributes that hold a sequence's state.

    def find_states(self, token_ids: Sequence[int]) -> None:
        """Find out where the model keeps its state. Some return no cache, and write to attributes of their layers."""
        if not self._cache_names:
            raise NotImplementedError("its forward pass takes no cache")
        shapes = []
        for batch_size in (1, 2):
            cache = self.prefill([token_ids] * batch_size).cache
            attributes = ((module, *item) for module in self._model.modules() for item in vars(module).items())
            shapes.append({(module, name): each.shape for module, name, each in attributes if isinstance(each, Tensor)})
        self._module_states = [
            key for key, shape in shapes[1].items() if shapes[0].get(key) != shape and key[1] != _MROPE_DELTA
        ]
        self._needs_empty_cache = not cache["arguments"]

    def prefill(self, sequences: Sequence[Sequence[int]]) -> CachedOutput:
        """Run sequences of one length from their start."""
        arguments = {}
        if self._needs_empty_cache:
            arguments[self._cache_names[0]] = transformers.DynamicCache(config=self._model.config)
        empty = {"arguments": arguments, "modules": [None] * len(self._module_states)}
        self._forget_mrope_delta()
        return self._run_cached(np.array(sequences), [len(ids) for ids in sequences], empty, {})

    def read_mrope_delta(self) -> int:
        """Return what to add to the index of a token after the last prefill's sequence, to get its position."""
        delta = getattr(self._model.base_model, _MROPE_DELTA, None)
        return 0 if delta is None else int(delta)

    def decode(
        self,
        token_ids: list[int],
        lengths: list[int],
        cache: dict[str, Any],
        positions: list[int] | None,
        is_masked: bool,
    ) -> CachedOutput:
        """Run one more token of each row of a cache. `lengths` includes that token.

        With `is_masked`, rows that are shorter than the longest get an attention mask.
        """
        inputs = {}
        width = max(lengths)
        if is_masked and min(lengths) < width and "attention_mask" in self._parameters:
            inputs["attention_mask"] = (np.arange(width, 0, -1) <= np.array(lengths)[:, None]).astype(np.int64)
        if positions is not None and "position_ids" in self._parameters:
            inputs["position_ids"] = np.array(positions)[:, None]
        return self._run_cached(np.array(token_ids)[:, None], lengths, cache, inputs)

    def run_uncached(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return the logits at every position, `[batch_size, max_length, vocab_size]`.

        Padding is on the right, where a causal model never looks.
        """
        lengths = [len(ids) for ids in sequences]
        padded = np.array([[*ids, *[0] * (max(lengths) - len(ids))] for ids in sequences])
        self._forget_mrope_delta()
        return self._call(padded, lengths, {}, use_cache=False).logits

    def _run_cached(
        self, token_ids: np.ndarray, lengths: list[int], cache: dict[str, Any], inputs: dict[str, np.ndarray]
    ) -> CachedOutput:
        for (module, name), state in zip(self._module_states, cache["modules"], strict=True):
            setattr(module, name, state)
        output = self._call(token_ids, lengths, inputs, use_cache=True, **self._last_logits_only, **cache["arguments"])
        returned = {name: output[name] for name in self._cache_names if name in output}
        states = [getattr(module, name) for module, name in self._module_states]
        for module, name in self._module_states:
            setattr(module, name, None)
        return CachedOutput(
            output.logits[:, -1].float(), {"arguments": returned or cache["arguments"], "modules": states}
        )

    def _call(self, token_ids: np.ndarray, lengths: list[int], inputs: dict[str, np.ndarray], **options: Any) -> Any:
        vision, rope = self._wrapper.vision, self._wrapper.rope
        input_ids, *values = upload([token_ids, *inputs.values()], self.device)
        tokens = vision.padded_inputs(input_ids) if vision else {"input_ids": input_ids}
        with rope.with_lengths(lengths) if rope else nullcontext():
            return self._model(**tokens, **dict(zip(inputs, values, strict=True)), **options)

    def _forget_mrope_delta(self) -> None:
        if self.has_mrope:
            setattr(self._model.base_model, _MROPE_DELTA, None)
