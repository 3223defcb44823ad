"""Grammar matchers on each kind of tokenizer, by random walks through their masks."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import constraints, tiny
from tests.support.constraints import CHOICE, REGEX, SCHEMA, VOCAB_SIZE, fits
from verl_like.chat.constraints import ConstraintError, build_constraint
from verl_like.rollout.grammar.matcher import GrammarCompiler, apply_masks
from verl_like.rollout.grammar.vllm import GrammarLogitsProcessor, build_extra_args
from verl_like.rollout.requests import SamplingParams

TOKENIZERS = {"byte_level": constraints.byte_level_tokenizer(), "sentencepiece": constraints.sentencepiece_tokenizer()}
STOP_IDS = frozenset({tiny.EOS, 4})


def list_allowed(matcher):
    logits = torch.zeros(1, VOCAB_SIZE)
    apply_masks(logits, torch.from_numpy(matcher.compute_mask())[None])
    return logits[0].isfinite().nonzero()[:, 0].tolist()


def walk(matcher, rng, stop_ids=STOP_IDS):
    """Return random allowed tokens up to a stop token, without that."""
    token_ids = []
    while (token := rng.choice(list_allowed(matcher))) not in stop_ids:
        matcher.advance([token])
        token_ids.append(token)
    matcher.advance([token])
    matcher.check()
    return token_ids


def compiler_for(tokenizer):
    return GrammarCompiler(lambda: tokenizer, VOCAB_SIZE)


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("constraint", [SCHEMA, REGEX, CHOICE], ids=lambda each: each.kind)
def test_every_walk_decodes_to_a_text_that_fits(kind, constraint):
    tokenizer, rng = TOKENIZERS[kind], random.Random(0)
    compiler = compiler_for(tokenizer)
    walks = [walk(compiler.start(constraint, STOP_IDS, ()), rng) for _ in range(150)]
    texts = set(tokenizer.batch_decode(walks))
    assert [text for text in texts if not fits(constraint, text)] == []
    assert all(len(tiny.SPECIAL) <= token < len(tokenizer) for token_ids in walks for token in token_ids)
    assert texts == set(CHOICE.value) if constraint == CHOICE else len(texts) > 100


def test_sentencepiece_may_start_with_or_without_its_space():
    tokenizer = TOKENIZERS["sentencepiece"]
    matcher = compiler_for(tokenizer).start(build_constraint("choice", ["yes", "no"]), STOP_IDS, ())
    assert {"▁yes", "y"} <= set(tokenizer.convert_ids_to_tokens(list_allowed(matcher)))


def test_forced_text_has_the_tokens_that_the_model_knows():
    tokenizer, text = TOKENIZERS["byte_level"], 'yes, twice "count": mug'
    matcher = compiler_for(tokenizer).start(build_constraint("choice", [text]), STOP_IDS, ())
    assert walk(matcher, random.Random(0)) == tokenizer.encode(text, add_special_tokens=False)


def test_a_stop_token_that_is_text_comes_only_after_a_whole_response():
    tokenizer, rng = tiny.tokenizer(), random.Random(0)
    stop_ids, constraint = {tokenizer.convert_tokens_to_ids("b")}, build_constraint("regex", "[a-c]{3}")
    walks = [walk(compiler_for(tokenizer).start(constraint, stop_ids, ()), rng, stop_ids) for _ in range(20)]
    assert all(len(text) == 3 and "b" not in text for text in tokenizer.batch_decode(walks))


def test_a_draft_leaves_the_matcher_where_it_was():
    tokenizer = TOKENIZERS["byte_level"]
    compiler = compiler_for(tokenizer)
    whole = [*walk(compiler.start(REGEX, STOP_IDS, ()), random.Random(1)), tiny.EOS]
    matcher = compiler.start(REGEX, STOP_IDS, whole[:1])
    expected = [compiler.start(REGEX, STOP_IDS, whole[:end]).compute_mask() for end in range(1, len(whole) + 1)]
    for wrong_draft in ([whole[1], tokenizer.convert_tokens_to_ids("!"), whole[2]], [tiny.EOS, 7], [VOCAB_SIZE - 1]):
        matcher.compute_masks(wrong_draft)
        np.testing.assert_array_equal(matcher.compute_masks(whole[1:]), expected)
    matcher.check()


def test_the_masks_of_a_rejected_draft_are_forgotten():
    """Both texts end in the same state of llguidance's lexer, by which it caches a mask."""
    tokenizer = TOKENIZERS["byte_level"]
    start, drafted, sampled = map(tokenizer.encode, ('{"item":"mug","count":1,"code":"A11","', 'sizes":', 'note":'))
    matcher = compiler_for(tokenizer).start(SCHEMA, STOP_IDS, start)
    matcher.compute_masks(drafted)
    matcher.advance(sampled)
    allowed = tokenizer.convert_ids_to_tokens(list_allowed(matcher))
    assert '"' in allowed and "[" not in allowed


def test_vllms_processor_follows_chunked_prefills_and_drafts():
    """vLLM's build for CPUs cannot speculate, so these steps are made by hand, with the rows of its `LogitsContext`."""
    compiler, prompt = compiler_for(TOKENIZERS["byte_level"]), [1, 50, 60, 70]
    response = walk(compiler.start(SCHEMA, STOP_IDS, ()), random.Random(0))
    sequence = prompt + response
    processor = GrammarLogitsProcessor(compiler, lambda _, start, stop: sequence[start:stop])
    extra_args = build_extra_args(prompt, SamplingParams(9, constraint=SCHEMA))
    assert processor.add_request(3, SimpleNamespace(extra_args=extra_args, stop_token_ids=list(STOP_IDS)))
    assert not processor.add_request(0, SimpleNamespace(extra_args=None))
    for position, num_drafted in ((1, 0), (3, 0), (4, 3), (5, 3), (9, 0), (10, 2)):
        positions = list(range(position, position + 1 + num_drafted))
        context = SimpleNamespace(
            idx_mapping_np=np.array([0, 3]),
            expanded_idx_mapping=torch.tensor([0] + [3] * len(positions)),
            pos=torch.tensor([7, *positions]),
            input_ids=torch.tensor([9, *(sequence[each] for each in positions)]),
        )
        free, *rows = processor.apply(torch.zeros(1 + len(positions), VOCAB_SIZE), context).isfinite()
        assert free.all()
        for row, last in zip(rows, positions, strict=True):
            expected = list_allowed(compiler.start(SCHEMA, STOP_IDS, sequence[len(prompt) : last + 1]))
            assert row.nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("pattern", ["ab1", "1", "a[0-9]", "ab1c"])
def test_a_text_that_the_tokenizer_cannot_write_is_an_error(pattern):
    matcher = compiler_for(tiny.tokenizer()).start(build_constraint("regex", pattern), STOP_IDS, ())
    with pytest.raises(ConstraintError, match="none of the model's tokens continues"):
        walk(matcher, random.Random(0))
