"""The text of an answer: one spelling for what LaTeX, Markdown and Unicode spell in many ways, and its nesting."""

import re

_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013", "-"),
        **dict.fromkeys("€£¥₹`", ""),
        **dict(zip("\uff0c\uff08\uff09\uff1a\uff05\u3002", ",():%.", strict=True)),
        **dict.fromkeys("\u00d7·⋅", r"\times "),
        **dict.fromkeys("…⋯", r"\dots "),
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "±": r"\pm ",
        "∈": r"\in ",
        "\u222a": r"\cup ",
        "∅": r"\emptyset ",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
    }
)
_DECORATION = (
    r"[\u2705\u2713\u2714\u2728\ufe0f\U0001f389\U0001f3af\U0001f449\U0001f44d\U0001f60a]"  # Ticks and the like.
)
_END = "(?![a-zA-Z])"  # Of a command's name.
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"  # Braces, with up to two levels inside.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"\\?\$|(?<!\\)\\[][()]|\\(?:left|right|[bB]igg?[lr]?|displaystyle){_END}", ""),
        (rf"^{_DECORATION}+(?=[ *]*\w)|(?<=[\w*.}}]) ?{_DECORATION}+$", ""),
        (r"\\(?:text)?color ?\{\w+\}", ""),
        (rf"\\(?:boldsymbol|bm|underline) ?{_GROUP}", r"\1"),
        (
            rf"\\(?:math|text)bf ?(?=\{{[^{{}}]*[{{^]|\{{[-\d]*\\(?:pi|sqrt)){_GROUP}",
            r"\1",
        ),  # A bold formula is no text.
        (r"\\\\\[[\d.]+(?:pt|e[mx]|[cm]m)\]", r"\\\\"),  # The space under a matrix's row.
        (r"(?<=[\w)])\*\*(?=[\d(-])", "^"),
        (r"\*\*", ""),
        (r"(?<!\d)0\{,\}(?=\d)", "0."),
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\[, ]|[ \u00a0\u2009\u202f])(?=\d{3}(?![\d/]))", ""),  # Thousands.
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (rf"(?<!\\)\\[,;:! ]|\\q?quad{_END}|~", " "),
        (r"\\%", "%"),
        (r"(?i)(?<![a-z])([ap])\.m\b\.?", r"\1m"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d|\{\d+\}) ?(\d|\{\d+\})", lambda m: rf"\frac{{{m[1].strip('{}')}}}{{{m[2].strip('{}')}}}"),
        (r"√(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}"),
        (r"\\(?:mathrm|text)\{([ei])\}", r" \1"),
        (r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox) ?\{", r"\\text{"),
        (r"\\text\{\s*(,?)\s*(or|and|)\s*\}", r"\1 \2 "),
        (rf"\\[lc]?dots[bc]?{_END}|\.\.\.", r"\\dots "),
        (rf"\\([lgn]e)q(?:slant)?{_END}", r"\\\1"),
        (rf"\\lt{_END}", "<"),
        (rf"\\gt{_END}", ">"),
        (" != ", r"\\ne "),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        (r"\^\{\\circ\}|\\degree|(?<=\d)\^(?:o(?![a-z])|\{o\})", r"^\\circ"),
        (rf"\+ ?\\infty|(?<![a-zA-Z\\])[iI]nf(?:inity)?{_END}", r"\\infty"),
        (r"\\mathbb\{R\}", r"(-\\infty,\\infty)"),
        (r"\\emptyset|\\varnothing", r"\\{\\}"),
        (r"\\sqrt\[([3579])\]\{-([\d.]+)\}", r"(-\\sqrt[\1]{\2})"),  # To SymPy, that root is not real.
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\s+", " "),
    )
]
_NESTING = r"(?P<open>\\begin|\\\{|[({\[])|(?P<close>\\end|\\\}|[)}\]])|\\[a-zA-Z]+|\\."
_FUNCTION = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|exp"
_WORD = re.compile(
    rf"(?<![a-zA-Z\\])(?!(?:{_FUNCTION}){_END})(?<!begin\{{)(?<!end\{{)[a-zA-Z]{{4}}|[\u0400-\u1fff\u3040-\ud7ff]"
)


def normalize(text: str) -> str:
    """Drop an answer's delimiters, emphasis, spacing and currency signs, and give each symbol one spelling."""
    if text.isdecimal():
        return text
    if "\\begin" not in text:  # Data that was escaped twice has \\frac. In a matrix, two backslashes end a row.
        text = re.sub(r"\\\\(?=[a-zA-Z]{2}|[{}%$])", r"\\", text)
    text = text.translate(_CHARACTERS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(' "“”').removeprefix("*").rstrip(' ."*')


def unwrap_text(text: str) -> str:
    """Replace each \\text{} by what it holds."""
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", text).strip()


def has_words(text: str) -> bool:
    """Tell whether text holds a word of a natural language, and so is no formula."""
    return bool(_WORD.search(text))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at a pattern, wherever no bracket is open. The separators are kept, as every second item."""
    parts, depth, position = [], 0, 0
    for token in re.finditer(f"(?P<separator>{separator})|{_NESTING}", text):
        depth += bool(token["open"]) - bool(token["close"])
        if token["separator"] and depth == 0:
            parts += [text[position : token.start()].strip(), token[0]]
            position = token.end()
    return [*parts, text[position:].strip()]


def split_brackets(text: str) -> tuple[str, str] | None:
    """If one pair of brackets holds the whole text, return the pair, such as "[)" or "{}", and what it holds."""
    if not (match := re.fullmatch(r"(\\?\{|[(\[])(.*?)(\\?\}|[)\]])", text)):
        return None
    depth = 0
    for token in re.finditer(_NESTING, match[2]):
        depth += bool(token["open"]) - bool(token["close"])
        if depth < 0:
            return None
    return match[1][-1] + match[3][-1], match[2].strip()
