"""Transformers' private conversions between a model's weights in its files and in memory.

Publicly only `from_pretrained` and `save_pretrained` run them, and those hold the whole model at once.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from verl_like.compat.transformers import resolve

_LOADING = "transformers.core_model_loading"


@dataclass
class WeightConversion:
    """Makes one or more of a model's weights from stored tensors: it renames, stacks, concatenates or splits them."""

    model: Any
    name: str  # Of the first weight that it makes.
    converter: Any  # None if the one tensor is only renamed.
    patterns: dict[str, Any] = field(default_factory=dict)  # By a stored key, the converter's pattern that it matches.

    def run(self, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Return the weights by their names in the state dict. `load` gives the tensor of a stored key."""
        if self.converter is None:
            return {self.name: load(next(iter(self.patterns)))}
        converter = copy.deepcopy(self.converter)  # It collects its inputs in itself.
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, load(key))
        weights = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: weight[0] if isinstance(weight, list) else weight for name, weight in weights.items()}


class StoredKeys:
    """What `from_pretrained` does with the keys in a model's files."""

    def __init__(self, model: Any) -> None:
        self._model, self._state = model, model.state_dict()
        transforms = resolve("transformers.conversion_mapping", "get_model_conversion_mapping")(model)
        self._renamings = [each for each in transforms if isinstance(each, resolve(_LOADING, "WeightRenaming"))]
        self._converters = [each for each in transforms if isinstance(each, resolve(_LOADING, "WeightConverter"))]

    def rename(self, key: str) -> str:
        """Return the name that is looked up in the state dict for a key. If that has none, the key is not loaded."""
        return self._match(key)[0]

    def plan_conversions(self, keys: Iterable[str]) -> list[WeightConversion]:
        """Group the keys that are loaded by the conversion that takes them."""
        converters = {pattern: each for each in self._converters for pattern in each.source_patterns}
        conversions: dict[str, WeightConversion] = {}
        for key in sorted(keys, key=resolve(_LOADING, "dot_natural_key")):  # So that expert 10 follows expert 9.
            name, pattern = self._match(key)
            if name in self._state:
                conversion = conversions.setdefault(name, WeightConversion(self._model, name, converters.get(pattern)))
                conversion.patterns[key] = pattern
        return list(conversions.values())

    def _match(self, key: str) -> tuple[str, str | None]:
        rename = resolve(_LOADING, "rename_source_key")
        name, pattern = rename(key, self._renamings, self._converters, self._model.base_model_prefix, self._state)
        return (key, None) if name not in self._state and key in self._state else (name, pattern)


def revert_weight_conversion(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert weights from a model's in-memory names and shapes to those of its files on the Hub."""
    return resolve(_LOADING, "revert_weight_conversion")(model, weights)


def forget_weight_conversions(model: Any) -> None:
    """Make `revert_weight_conversion` use the family's default names, not those of the files that were loaded."""
    model._weight_conversions = None
