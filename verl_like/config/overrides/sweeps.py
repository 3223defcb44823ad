"""Expands the sweeps among a command's overrides into one list of overrides for each run, in Hydra's order."""

import math
import random
import re
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.types import Glob, Override, RangeSweep

from verl_like.config import verl_keys
from verl_like.config.overrides.parsing import is_prose, parse_override, redact_override, split_commas
from verl_like.config.presets import PRESETS
from verl_like.errors import ConfigError

MAX_RUNS = 1000


def expand_sweeps(overrides: Sequence[str]) -> tuple[list[tuple[str, ...]], set[str]]:
    """Return the overrides of each combination, and the native names of the keys that are swept.

    The last sweep varies fastest. As in Hydra, a later override of a key replaces an earlier one, sweep or not.
    """
    axes: list[tuple[str, list[str], bool]] = []
    for text in overrides:
        override = parse_override(text)
        name, values = native_key(override.key_or_group), _list_values(text, override)
        axes = [(other, texts, is_swept) for other, texts, is_swept in axes if not (is_swept and other == name)]
        if values is None:
            axes.append((name, [text], False))
        else:
            axes.append((name, [f"{override.get_key_element()}={value}" for value in values], True))
    swept = {name for name, _, is_swept in axes if is_swept}
    if math.prod(len(texts) for _, texts, _ in axes) > MAX_RUNS:
        raise ConfigError(
            f"The sweep over {', '.join(sorted(swept))} has more than {MAX_RUNS} runs, one for each combination. "
            "Sweep fewer values."
        )
    return list(product(*(texts for _, texts, _ in axes))), swept


def native_key(written: str) -> str:
    """Return the one name that all spellings of a key share."""
    name = verl_keys.native_name(written)
    return "algorithm" if name == "algorithm.name" else name


def _list_values(text: str, override: Override) -> list[str] | None:
    """Return a sweep's values as they would be typed, but only one past the limit. Return None for a single value."""
    written = text.partition("=")[2]
    # A list of plain words is taken as written, since it may hold ~/paths and ranges like 0.5_5, which Hydra cannot.
    if not is_prose(text) and not re.search(r"""['"\\]""", written) and len(words := split_commas(written)) > 1:
        return words
    if not override.is_sweep_override():
        return None
    sweep: Any = override.value()  # Hydra's annotation leaves out Glob.
    if isinstance(sweep, RangeSweep) and _has_an_end(sweep):
        # Rounded, so that range(0.1,0.35,0.1) ends at 0.3 and not at 0.30000000000000004.
        numbers = islice(sweep.range(), MAX_RUNS + 1)
        values = [str(number if isinstance(number, int) else float(f"{number:.12g}")) for number in numbers]
        if sweep.shuffle:
            random.Random().shuffle(values)
    elif isinstance(sweep, Glob) and native_key(override.key_or_group) == "algorithm":
        values = sweep.filter(list(PRESETS))
    elif override.is_choice_sweep() and not isinstance(sweep, Glob):
        values = list(override.sweep_string_iterator())
    else:
        raise ConfigError(
            f"{redact_override(text)} has no list of values to train with. Write a,b,c or range(START,STOP,STEP)."
        )
    if not values:
        raise ConfigError(f"{redact_override(text)} gives no value, so there is nothing to train. Give at least one.")
    return values


def _has_an_end(sweep: RangeSweep) -> bool:
    return sweep.step != 0 and all(math.isfinite(number or 0) for number in (sweep.start, sweep.stop, sweep.step))
