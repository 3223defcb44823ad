"""Picks a model's decoder at start-up: the fastest whose logits are those of the model's pass over whole sequences.

Like the packing probe, it runs on the wrapper's dummy weights, in float32.
"""

import logging

import torch
from torch import Tensor

from verl_like.errors import describe_error
from verl_like.models.config_fields import get_declared
from verl_like.models.rope import find_rope_switch
from verl_like.models.wrapper import HFModelWrapper
from verl_like.platforms.precision import ieee_float32
from verl_like.rollout.hf.unpacked.cache_layout import CacheLayout, iterate_leaves
from verl_like.rollout.hf.unpacked.decoders import Batching, CachedDecoder, Decoder, UncachedDecoder
from verl_like.rollout.hf.unpacked.forward import ModelForward

logger = logging.getLogger(__name__)

_CANDIDATES = (  # The fastest first. The second value is whether the model is given its positions.
    (Batching.ANY_LENGTHS, True),
    (Batching.EQUAL_LENGTHS, True),
    (Batching.EQUAL_LENGTHS, False),
    (Batching.NONE, True),
    (Batching.NONE, False),
)
_SHORT_TOKENS = (3, 7, 4)  # So few that a sliding window's keys still grow.
# Each group's prompt length, the step in which it joins, and how many tokens each of its samples then decodes. So the
# longest row leaves first, and rows of its own length and of others join a cache that has decoded and been trimmed.
_GROUPS = ((21, 0, (1,)), (6, 0, (4, 2)), (1, 0, (3,)), (8, 2, (2,)))
_TOLERANCE = 1e-3  # Of the error of a row of logits, relative to their spread.


@torch.no_grad()
@ieee_float32()
def select_decoder(wrapper: HFModelWrapper, longest_sequence: int) -> Decoder:
    """Return the decoder for a model that still has its dummy weights, and warn if that is a slow one."""
    forward = ModelForward(wrapper)
    try:
        layout = _find_layout(forward)
    except Exception as error:
        return _fall_back(wrapper, forward, _describe_failure(wrapper, error))
    sequences = _build_sequences(find_rope_switch(wrapper.model.config))
    expected = dict(zip(sequences, forward.run_uncached(list(sequences.values())).float(), strict=True))
    last_problem = None
    for batching, gives_positions in _CANDIDATES:
        if forward.has_mrope and not gives_positions:  # Its positions depend on the images, which the probe lacks.
            continue
        decoder = CachedDecoder(forward, layout, batching, gives_positions)
        try:
            problem = _find_mismatch(decoder, sequences, expected)
            if not problem and batching is Batching.ANY_LENGTHS:
                problem = _find_padding_effect(forward, layout) or _check_query_scale(wrapper, longest_sequence)
        except Exception as error:
            problem = _describe_failure(wrapper, error)
        if not problem:
            if last_problem:
                logger.warning("This model decodes %s, and so slower: %s.", batching.value, last_problem)
            decoder.decode({})
            return decoder
        last_problem = problem
    return _fall_back(wrapper, forward, last_problem)


def _fall_back(wrapper: HFModelWrapper, forward: ModelForward, problem: str | None) -> Decoder:
    logger.warning("This model decodes without a cache, and so much slower: %s.", problem)
    return UncachedDecoder(forward, wrapper.platform.saturating_tokens)


def _find_layout(forward: ModelForward) -> CacheLayout:
    short = _SHORT_TOKENS[:-1]
    forward.find_states(short)
    return CacheLayout(*(forward.prefill(batch).cache for batch in ([short], [short, short], [_SHORT_TOKENS])))


def _find_padding_effect(forward: ModelForward, layout: CacheLayout) -> str | None:
    """Check that a padded row's cache takes a token as it does alone.

    This sees what the logits of short sequences cannot: a sparse attention's index decides nothing until there are more
    keys than it selects.
    """
    token, length = _SHORT_TOKENS[0], len(_SHORT_TOKENS) + 1
    wide, narrow = (forward.prefill([ids]).cache for ids in (_SHORT_TOKENS * 2, _SHORT_TOKENS))
    lengths = [2 * length - 1, length]
    positions = [each - 1 for each in lengths]
    joined = forward.decode([token] * 2, lengths, layout.join([wide, narrow]), positions, layout.has_length).cache
    alone = forward.decode([token], lengths[1:], narrow, positions[1:], layout.has_length).cache
    padded = layout.trim(layout.select(joined, torch.tensor([1], device=forward.device), 2), *lengths)
    for (path, found), (_, wanted) in zip(iterate_leaves(padded), iterate_leaves(alone), strict=True):
        is_state = isinstance(wanted, Tensor) and wanted.is_floating_point()
        if is_state and (found.shape != wanted.shape or (found - wanted).norm() > _TOLERANCE * wanted.norm()):
            return f"padding changes its cache at {'.'.join(map(str, path[1:]))}"
    return None


def _check_query_scale(wrapper: HFModelWrapper, longest_sequence: int) -> str | None:
    """Attention temperature tuning counts padding, and takes effect at a length that no probe reaches."""
    config = wrapper.model.config.get_text_config()
    is_tuned = get_declared(config, "attn_temperature_tuning") and longest_sequence >= config.floor_scale
    return "padding would change the scale of its queries" if is_tuned else None


def _build_sequences(rope_switch: int | None) -> dict[tuple[int, int], list[int]]:
    """Return the tokens of each sample, by the indices of its group and of itself. None passes the RoPE switch."""
    sequences = {}
    for group, (prompt_length, _, response_lengths) in enumerate(_GROUPS):
        if rope_switch:
            prompt_length = max(min(prompt_length, rope_switch - max(response_lengths)), 1)
        prompt = [3 + (index * index + group) % 7 for index in range(prompt_length)]
        for sample, length in enumerate(response_lengths):
            sequences[group, sample] = prompt + [3 + (3 * index + 2 * sample + group) % 7 for index in range(length)]
    return sequences


def _find_mismatch(
    decoder: Decoder, sequences: dict[tuple[int, int], list[int]], expected: dict[tuple[int, int], Tensor]
) -> str | None:
    """Decode the sequences, and compare each step's logits with the `[length, vocab_size]` that are expected."""
    lengths: dict[tuple[int, int], int] = {}
    errors = []
    for step in range(1 + max(first_step + max(decoded) for _, first_step, decoded in _GROUPS)):
        lengths = {key: length + 1 for key, length in lengths.items() if length < len(sequences[key])}
        logits = decoder.decode({key: sequences[key][length - 1] for key, length in lengths.items()})
        for group, (_, first_step, response_lengths) in enumerate(_GROUPS):
            if first_step == step:
                keys = [(group, sample) for sample in range(len(response_lengths))]
                prompt = sequences[keys[0]][: -response_lengths[0]]
                logits |= dict.fromkeys(keys, decoder.prefill(keys, prompt))
                lengths |= dict.fromkeys(keys, len(prompt))
        for key, length in lengths.items():
            wanted = expected[key][length - 1]
            errors.append((logits[key] - wanted).std() / wanted.std())
    error = torch.stack(errors).max().item()
    return None if error < _TOLERANCE else f"its cached logits differ from its own by {error:.2g} of their spread"


def _describe_failure(wrapper: HFModelWrapper, error: Exception) -> str:
    """Describe an error of the cache. The model has run without one, so whatever this is, the cache caused it."""
    if wrapper.platform.is_out_of_memory(error):
        raise error
    return describe_error(error).splitlines()[0]
