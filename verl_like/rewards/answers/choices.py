"""Answers to multiple-choice questions, which give an option's letter, its text, or both."""

import re

from verl_like.rewards.answers.latex import normalize, unwrap_text
from verl_like.rewards.answers.time_limit import is_equivalent

_OPTION = re.compile(r"(?:[oO]ption |[cC]hoice )?(?:\(?([A-J])|\(([A-J]) ?\) ?(.*)|([A-J])(?:\)|[.:] | - ) ?(.*))")
_ANOTHER_OPTION = re.compile(r"\([A-J]\)|\b[A-J][.):](?: |$)|(?:^|[,/&] ?|\bor |\band )[A-J]$")
_VERDICT_AND_REMARK = re.compile(r"(?i)(yes|no|true|false), (?!.*\b(?:yes|no|true|false)$|or |and )[a-z]+ .*")


def match_choice(truth: str, answer: str) -> bool:
    """Tell whether an answer picks the option that the ground truth names, as in B, (B), "B. 12" or 12."""
    if verdict := _VERDICT_AND_REMARK.fullmatch(normalize(answer)):  # As in "Yes, it is".
        return verdict[1].lower() == unwrap_text(normalize(truth)).lower()
    expected, given = _parse_option(truth), _parse_option(answer)
    if not expected:  # Without its bracket, the letter may be an initial.
        is_bracketed = re.match(r"\(?[A-J] ?\)", unwrap_text(normalize(answer)))
        return bool(is_bracketed and given and given[1] and is_equivalent(truth, given[1]))
    if given:
        has_texts = expected[1] and given[1]  # They tell A. Lincoln from A. Hamilton.
        return given[0] == expected[0] and (not has_texts or is_equivalent(expected[1], given[1]))
    return bool(expected[1]) and is_equivalent(expected[1], answer)


def _parse_option(text: str) -> tuple[str, str] | None:
    """Return an option's letter and its text. Returns None if the text names no option, or more than one."""
    if not (match := _OPTION.fullmatch(unwrap_text(normalize(text)))):
        return None
    letter, rest = match[1] or match[2] or match[4], match[3] or match[5] or ""
    return None if _ANOTHER_OPTION.search(rest) else (letter, rest)
