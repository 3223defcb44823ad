"""Finding the one final answer in a response, or in a worked solution."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from verl_like.rewards.answers.latex import has_words, normalize
from verl_like.rewards.answers.numbers import MAX_ANSWER_CHARACTERS, NUMBER_IN_TEXT, Number
from verl_like.rewards.answers.quantities import parse_amount

# The dash in 7-3 is not a sign, and the 2 of cm^2 is not a number.
_NUMBER = re.compile(rf"(?<![\d.])(?<![a-z}}]\^)(?<![a-z}}]\^\{{){NUMBER_IN_TEXT}")
_NUMBER_SUFFIX = re.compile(r" ?\\?%| (?:percent|hundred|thousand|[mb]illion|trillion)\b")
_BETWEEN_ALTERNATIVES = re.compile(r"[$*\s]*(?:[,;]|,? ?(?:or(?: maybe| perhaps| possibly)?|and))[$*\s]*")
# What stands beside a number in a sentence, and makes the two another value.
_QUALIFIER_BEFORE = re.compile(
    r"(?i)(?:\b(?:not|(?:less|more|fewer|greater) than) |\b\d+ ?(?:[+\u00d7^]|\\times|\\cdot) ?|\b\d+[:*])\$?$"
)
_QUALIFIER_AFTER = re.compile(r" (?:squared|cubed|factorial)\b|[xyz]\b")
_MAX_QUALIFIER_CHARACTERS = 20
_SIGN_BEFORE = re.compile(r"(?i)(?:^|(?<=[a-z:] )|(?<=[:$]))(?:\u2013|negative )\$?$")
_AFTER_HASHES = re.compile(rf"####[\s*]*(?:\\\(|\\?\$)?\s?(?:\\boxed\{{)?({NUMBER_IN_TEXT})")
_TITLE_AND_TEXT = re.compile(r"[.)] \S[^\n]{0,200}\n\s*\S")  # What follows the number of a Markdown heading.
_LATEX_LABEL = re.compile(r"(?i)\\text(?:bf)?\{ ?((?:final )?answer ?:[^{}]*)\}")
_JSON_ANSWER = re.compile(r'(?i)"(?:final_)?answer"\s*:\s*(?:"([^"\n]*)"|([-+.\de]+))')
_HASHES = re.compile(r"####(?!#)")
_NUMBERED_TITLE = re.compile(r"[ *]*\d+[.)] \S")
_NUMBER_AND_REMARK = re.compile(rf"[ *$]*({NUMBER_IN_TEXT}%?)[*$]*(?: \(.*[ =].*\)\.?$|, (?!or |and )[a-z]+ )")
_ANSWER_LABEL = re.compile(r"(?i)(?:answer|答案)[*\s]{0,4}[:\uff1a]|final answer[*]{0,2}[ \t]*$", re.MULTILINE)
_ANSWER_PHRASE = re.compile(r"(?i)\b(?:answers?|correct option|correct choice) (?:is|are)\b:?|答案[是为]")
_DELIMITERS = re.compile(r"(?:[\s*$`]|\\[][()]|(?<=```)[a-z]+)*")
_SHORT_WORDS = re.compile(r"[a-zA-Z']{2,} [a-z]{2,} |It's ")  # The start of "It is 72".
_MARKED_SPAN = re.compile(r"\$([^$]+)\$|\\\((.+?)\\\)|\*\*(.+?)\*\*")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])\. (?=[A-Z])|,? (?:because|since) |\. I hope")


class _Candidate(NamedTuple):
    position: int
    text: str


def last_boxed(text: str) -> str | None:
    """Return the content of the last \\boxed{} or \\fbox{}, or None if there is none or it is not closed."""
    start = _find_last_box(text)
    opening = re.match(r"\\(?:boxed|fbox)\s*(\{|[^\s$]+)", text[start:]) if start >= 0 else None
    if opening is None:
        return None
    if opening[1] != "{":
        return opening[1]
    depth = 1
    body = text[start + opening.end() :]
    for brace in re.finditer(r"\\.|[{}]", body):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return body[: brace.start()]
    return None


def join_last_boxes(text: str) -> str | None:
    """Return the last box, and before it those that it is listed with, as in "\\boxed{1} and \\boxed{2}"."""
    items: dict[Number | str, str] = {}  # One value in two spellings is one item.
    while (boxed := last_boxed(text)) is not None and len(boxed) <= MAX_ANSWER_CHARACTERS:
        items.setdefault(parse_amount(normalize(boxed)) or boxed, boxed)
        text = text[: _find_last_box(text)][-MAX_ANSWER_CHARACTERS:]
        previous = last_boxed(text)
        gap = text[_find_last_box(text) :].partition(f"{{{previous}}}")[2]
        if previous is None or not _BETWEEN_ALTERNATIVES.fullmatch(normalize(gap)):
            break
    return ", ".join(reversed(items.values())) if items else boxed


def last_tagged(text: str) -> str | None:
    """Return what the last <answer> and </answer> hold."""
    _, opening, answer = text.rpartition("</answer>")[0].rpartition("<answer>")
    return answer.strip() if opening else None


def last_number_after_hashes(text: str) -> str | None:
    """Return the last number that follows ####, as in GSM8K. A heading's number counts only if all are such."""
    matches = list(_AFTER_HASHES.finditer(text))
    answers = [match for match in matches if not _TITLE_AND_TEXT.match(text, match.end())] or matches
    return answers[-1][1] if answers else None


def last_number(text: str) -> str | None:
    """Return the last number."""
    numbers = _find_last_numbers(text)
    return numbers[-1][0] if numbers else None


def find_labeled_answer(text: str, is_numeric: bool) -> str | None:
    """Find the answer after the last "Answer:", or in the last box.

    A later box wins, unless the label's own line holds an answer and nothing else.
    """
    text = _simplify_labels(text)
    if label := _last(_ANSWER_LABEL.finditer(text)):
        line = text[label.end() :].partition("\n")[0]
        if _find_last_box(line) < 0 and len(line) < MAX_ANSWER_CHARACTERS and parse_amount(normalize(line)):
            return line.strip(" .$*\r")
    boxed = last_boxed(text) if is_numeric else join_last_boxes(text)
    return _choose_last(text, [_read_line_after(text, _ANSWER_LABEL, is_numeric)], boxed, is_numeric)


def find_marked_answer(text: str, is_numeric: bool) -> str | None:
    """Find the last answer that is marked as one: by <answer> tags, a box, #### or "Answer:", or else "answer is".

    `is_numeric` says that a number is expected, which is then picked out of a sentence.
    """
    if (tagged := last_tagged(text)) is not None:
        return find_marked_answer(tagged.replace("</answer>", ""), is_numeric) or _narrow(tagged, is_numeric)
    text = _simplify_labels(text)
    lines = [_read_line_after(text, marker, is_numeric) for marker in (_HASHES, _ANSWER_LABEL)]
    if (answer := _choose_last(text, lines, join_last_boxes(text), is_numeric)) is not None:
        return answer
    phrase = _read_line_after(text, _ANSWER_PHRASE, is_numeric)
    return phrase.text if phrase else None


def find_final_answer(text: str, is_numeric: bool, is_json: bool = False) -> str | None:
    """Find the marked answer. With none, it is the last number if one is expected, and otherwise the last line.

    JSON's "answer" marks one too, unless `is_json` says that a whole object is expected.
    """
    if (marked := find_marked_answer(text, is_numeric)) is not None:
        return marked
    if not is_json and (field := _last(_JSON_ANSWER.finditer(text))):
        return _narrow("".join(field.groups("")), is_numeric) or None
    if is_numeric:
        numbers = _find_last_numbers(text)
        return _read_number(numbers, -1) if numbers else None
    lines = (line for line in reversed(text.splitlines()) if not _DELIMITERS.fullmatch(line))
    return _narrow(next(lines, ""), is_numeric) or None


def _simplify_labels(text: str) -> str:
    """Write an "Answer:" that is set in LaTeX as plain text. One inside a box is dropped."""
    return re.sub(r"(?i)(?<=\\boxed\{)(?:final )?answer ?: ?", "", _LATEX_LABEL.sub(r"\1", text))


def _find_last_box(text: str) -> int:
    """Find the last box. An empty one, with which a response repeats its instruction, counts only if all are."""
    filled = text.replace("\\boxed{}", " " * len("\\boxed{}"))
    start = max(filled.rfind("\\boxed"), filled.rfind("\\fbox"))
    return start if start >= 0 else text.rfind("\\boxed")


def _last(matches: Iterator[re.Match[str]]) -> re.Match[str] | None:
    return next(iter(deque(matches, maxlen=1)), None)


def _choose_last(text: str, lines: list[_Candidate | None], boxed: str | None, is_numeric: bool) -> str | None:
    """Choose the last of the marked lines and the last box. Words after a box, such as "see above", are a remark."""
    candidates = list(filter(None, lines))
    if boxed is not None:
        if is_numeric or not has_words(boxed):
            candidates = [each for each in candidates if not has_words(each.text)]
        candidates.append(_Candidate(_find_last_box(text), boxed))
    return max(candidates).text if candidates else None


def _read_line_after(text: str, marker: re.Pattern[str], is_numeric: bool) -> _Candidate | None:
    """Read the first line with any content after the last marker. Returns None if it cannot be an answer."""
    if not (match := _last(marker.finditer(text))):
        return None
    lines = (line for line in text[match.end() :].splitlines() if not _DELIMITERS.fullmatch(line))
    line = next(lines, "")
    if "\n" in text[match.end() : text.find(line, match.end())]:
        line = line.removeprefix("> ")  # Markdown's quotation.
    # Markdown's headings start with #### too. One has a title, and text under it.
    is_heading = marker is _HASHES and (has_words(line) or _NUMBERED_TITLE.match(line)) and next(lines, None)
    if not line or (is_heading and not re.match(rf"[ *$]*{NUMBER_IN_TEXT}(?![.)\d])", line)):
        return None
    if is_numeric and not re.search(r"\d|\\", line):
        return None
    return _Candidate(match.start(), _narrow(line, is_numeric))


def _narrow(text: str, is_numeric: bool) -> str:
    """Pick the answer out of a sentence. A formula or a list of alternatives stays whole."""
    text = _SENTENCE_END.split(text.strip(), maxsplit=1)[0]
    if len(text) > MAX_ANSWER_CHARACTERS:
        return text
    if is_numeric and (remarked := _NUMBER_AND_REMARK.match(text)):
        return remarked[1]
    if has_words(text) or _SHORT_WORDS.match(text):
        if (span := _join_last_spans(text)) and (not is_numeric or (re.search(r"\d", span) and not has_words(span))):
            return span
        result = text.rpartition("=")[2]
        if is_numeric and not parse_amount(normalize(result)) and (numbers := list(_NUMBER.finditer(result))):
            starts_with_number = _DELIMITERS.fullmatch(result[: numbers[0].start()])
            return _read_number(numbers, 0 if starts_with_number else -1)
    return text.strip(" $*").removesuffix(".").strip(" $*") if not text.endswith("...") else text


def _join_last_spans(sentence: str) -> str:
    """Return the last formula or bold text of a sentence, and before it those that it is listed with."""
    items: list[str] = []
    end = 0
    for span in _MARKED_SPAN.finditer(sentence):
        if not _BETWEEN_ALTERNATIVES.fullmatch(sentence[end : span.start()]):
            items.clear()
        items.append("".join(span.groups("")).strip())
        end = span.end()
    return ", ".join(items)


def _find_last_numbers(text: str) -> list[re.Match[str]]:
    """Find the numbers near a text's last digit, so that a long text takes no longer."""
    last_digit = re.search(r"\d", text[::-1])
    start = len(text) - last_digit.start() - 2 * MAX_ANSWER_CHARACTERS if last_digit else len(text)
    return list(_NUMBER.finditer(text, max(start, 0)))


def _read_number(numbers: list[re.Match[str]], index: int) -> str:
    """Return the first (0) or the last (-1) number, with its percent sign, or the formula or phrase around it.

    In "7 or 8", both are the answer.
    """
    number, text = numbers[index], numbers[index].string
    if len(numbers) > 1:
        first, second = numbers[:2] if index == 0 else numbers[-2:]
        if _BETWEEN_ALTERNATIVES.fullmatch(text[first.end() : second.start()]):
            return text[first.start() : second.end()]
    before = re.split(r"[\s=]", text[max(number.start() - MAX_ANSWER_CHARACTERS, 0) : number.start()])[-1]
    after = re.split(r"[\s=]", text[number.end() : number.end() + MAX_ANSWER_CHARACTERS])[0]
    if re.search(r"\\(?:sqrt|[dt]?frac|pi)|[√π]|\d\^[{\d-]", before + number[0] + after):
        return (before + number[0] + after).rstrip(".,")
    lead = text[max(number.start() - _MAX_QUALIFIER_CHARACTERS, 0) : number.start()]
    qualifier = _QUALIFIER_BEFORE.search(lead)
    prefix = qualifier[0] if qualifier else "-" if _SIGN_BEFORE.search(lead) else ""
    suffix = _NUMBER_SUFFIX.match(text, number.end()) or _QUALIFIER_AFTER.match(text, number.end())
    return prefix + number[0] + (suffix[0] if suffix else "")
