"""What `verl-like check` says of ground truths that no response within the length limit could give."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from verl_like.chat.template import ChatTemplate
from verl_like.config import Config
from verl_like.config.schema import max_rollout_length
from verl_like.data.prompts import Prompt
from verl_like.rewards.answers.truths import read_answers
from verl_like.rewards.code.scorer import CODE_SOURCES
from verl_like.rewards.json_answers import format_json_truth


def report_truth_lengths(config: Config, template: ChatTemplate, prompts: Sequence[Prompt]) -> Iterator[str]:
    """Warn of the rows whose shortest right response, with its stop token, is longer than a response may be."""

    @cache
    def count_tokens(text: str) -> int:
        return len(template.tokenizer.encode(text, add_special_tokens=False, verbose=False)) + 1

    overlong: list[tuple[int, Prompt]] = []
    for prompt in prompts:
        row, prompt_length = prompt.row, len(prompt.token_ids)
        if row.ground_truth is None or row.data_source in CODE_SOURCES:  # Tests are no answer.
            continue
        limit = max_rollout_length(config, prompt_length) - prompt_length
        as_json = format_json_truth(row.ground_truth, row.data_source)
        answers = [as_json or str(row.ground_truth)]
        if len(answers[0].encode(errors="replace")) + 1 < limit:  # Each token has a byte, but for a leading one.
            continue
        if not as_json:
            with suppress(ValueError):  # Of a worked solution, only the answer that it marks is needed.
                answers = read_answers(row.ground_truth)
        if (length := min(map(count_tokens, answers))) > limit:
            overlong.append((length, prompt))
    if overlong:
        longest, prompt = max(overlong, key=lambda entry: entry[0])
        limits = f"data.max_response_length={config.data.max_response_length}"
        if max_model_len := config.rollout.max_model_len:
            limits += f" and rollout.max_model_len={max_model_len}"
        yield (
            f"Warning: {len(overlong)} of {len(prompts)} ground truths do not fit {limits}, so a right response would "
            f"be cut off. The longest takes {longest} tokens with its stop token ({prompt.row.location})."
        )
