"""Tests that are inputs with their expected outputs, as in APPS, CodeContests and TACO, and their comparison."""

import binascii
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from verl_like.rewards.code.extraction import extract_program
from verl_like.rewards.code.syntax import find_missing_names

_MAX_TESTS_PER_RUN = 32  # A wrong output is noticed only after a run.
_MAX_INPUT_CHARACTERS_PER_RUN = 4 << 20
_MAX_REPORT_BYTES = 32 << 10  # SandboxFusion blocks a program that prints much more.
_SPARE_OUTPUT_BYTES = 16 << 10
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-6
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class InputOutputTests:
    """A program's standard inputs and outputs, or the JSON of a `function`'s arguments and results."""

    driver = "input_output"

    inputs: Sequence[str]
    outputs: Sequence[str]
    function: str | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def extract_program(self, response: str) -> str | None:
        """Return a response's program, or None if it has none."""
        return extract_program(response)

    def build_request(self, program: str, start: int) -> tuple[dict[str, Any], Sequence[str]]:
        """Build the driver's request for some of the tests from `start` on. Also returns their expected outputs."""
        end = min(start + _MAX_TESTS_PER_RUN, len(self))
        while end > start + 1 and (
            sum(map(len, self.inputs[start:end])) > _MAX_INPUT_CHARACTERS_PER_RUN
            or sum(map(len, self.outputs[start:end])) > _MAX_REPORT_BYTES
        ):
            end -= 1
        expected = self.outputs[start:end]
        longest = max(len(output.encode(errors="replace")) for output in expected)
        request = {
            "code": program,
            "missing_names": sorted(find_missing_names(program)),
            "inputs": self.inputs[start:end],
            "function": self.function,
            # Room for more digits than expected. It is rounded up, so that it does not give a length away.
            "max_output_bytes": 1 << (2 * longest + _SPARE_OUTPUT_BYTES).bit_length(),
            "max_report_bytes": _MAX_REPORT_BYTES,
        }
        return request, expected

    def is_right(self, payload: str, expected: str) -> bool:
        """Tell whether a test that finished has passed."""
        try:
            output = binascii.a2b_base64(payload).decode()
            if not self.function:
                return is_same_text(output, expected)
            result, wanted = json.loads(output), json.loads(expected)
            is_wrapped = isinstance(wanted, list) and len(wanted) == 1  # APPS puts many a result in a list.
            return _is_same_value(result, wanted) or (is_wrapped and _is_same_value(result, wanted[0]))
        except (ValueError, RecursionError, OverflowError):
            return False


def read_input_output(inputs: Any, outputs: Any, function: str | None) -> InputOutputTests:
    """Read verl's form. Raises ValueError."""
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise ValueError("the ground truth's inputs and outputs must be two lists of the same length.")
    if not inputs:
        raise ValueError("the ground truth has no tests. Give it inputs and outputs, or remove the row.")
    read = _read_call if function else _read_texts
    pairs = []
    for number, pair in enumerate(zip(inputs, outputs, strict=True), 1):
        try:
            pairs.append(read(*pair))
        except (TypeError, ValueError) as error:
            raise ValueError(f"test {number} of the ground truth cannot be read: {error}.") from None
    return InputOutputTests([text for text, _ in pairs], [text for _, text in pairs], function)


def is_same_text(output: str, expected: str) -> bool:
    """Compare line by line and word by word, leaving out blank lines."""
    if output.strip() == expected.strip():
        return True
    lines, expected_lines = (
        [words for line in text.split("\n") if (words := line.split())] for text in (output, expected)
    )
    return list(map(len, lines)) == list(map(len, expected_lines)) and all(
        all(map(_is_same_word, *pair)) for pair in zip(lines, expected_lines, strict=True)
    )


def _is_same_word(word: str, expected: str) -> bool:
    """Only an expected number with a decimal point has a tolerance. A whole one may be followed by ".0"."""
    if word == expected:
        return True
    if not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)):
        return False
    if "." in expected:
        return _is_close(float(word), float(expected))
    return "." in word and word.rstrip("0") == f"{expected}."


def _is_same_value(result: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(result, int | float):
        return _is_close(result, expected)
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_is_same_value, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        return result.keys() == expected.keys() and all(_is_same_value(result[key], expected[key]) for key in expected)
    return result == expected


def _is_close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE)


def _read_texts(stdin: Any, stdout: Any) -> tuple[str, str]:
    return _join_lines(stdin), _join_lines(stdout)


def _join_lines(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise TypeError("without fn_name, an input or an output must be text, or a list of lines")
    return "\n".join(map(str, lines))


def _read_call(arguments: Any, result: Any) -> tuple[str, str]:
    """APPS has a list of arguments and a result. verl has text: a line of JSON for each argument, and one of JSON."""
    if isinstance(arguments, list):
        return json.dumps(arguments), json.dumps(result)
    if not isinstance(arguments, str):
        raise TypeError("with fn_name, an input must be a list of arguments, or text with a line of JSON for each")
    values = [json.loads(line) for line in arguments.split("\n") if line.strip()]
    return json.dumps(values), json.dumps(json.loads(result) if isinstance(result, str) else result)
