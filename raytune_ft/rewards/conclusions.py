"""Finds what an answer concludes, and the mathematics and words in that, in time linear in its length."""

import re
import unicodedata

from raytune_ft.rewards.maths import DECIMAL

_LONGEST = 1000  # characters of one conclusion
_TAGGED = re.compile(rf"<answer>((?:(?!</?answer>).){{1,{_LONGEST}}})</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_IN_PROSE = [
    re.compile(r"(?<!#)####(?!#)(?! Step )((?:(?!##)[^\n]){1,500})"),
    re.compile(
        r"\banswer(?:\*\*)?(?: is\b:?|:)(?:\*\*)?\s{0,4}((?:(?!\.\s|,? (?:since|because)\b)[^\n]){1,500})",
        re.IGNORECASE,
    ),
]
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox) ?\{([^{}]{0,200})\}")
_FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SIGNS = {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
_SIGNS |= {"≤": r"\le ", "≥": r"\ge ", "⁄": "/"}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:left|right)(?![a-z])|\\displaystyle|\\?[$€£¥]|\^ ?\{?\\circ\}?|°|\\!", ""),
        (r"(?<!\\)\\[()\[\]]", " "),
        (r"<<[^<>]{1,100}>>", ""),  # GSM8K's calculator
        (r"(?<=\d)(?:\{,\}|\\,| )(?=\d{3}(?!\d))", ","),
        (r"(?<=\d),? or (?=-?\d)", r" \\lor "),
        (r"(?<!\\)\\[,;: ]|\\q?quad|[^\S\n]+", " "),
        (r"(?:(?<=[\d)])|(?<=(?<![A-Za-z])[a-z]))\*\*(?=[\d(])", "^"),
        (r"^\\(?:text|math)\w{0,2}\{([^{}]*\d[^{}]*)\}$", r"\1"),
        (r"\*\*|`", " "),
        (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt"),
        (rf"(?<![A-Za-z\\])({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
        (r"\\sqrt ?\(([^()]{1,100})\)", r"\\sqrt{\1}"),
        (r"(?<![\d./^-])(\d{1,20}) (\d{1,20})/(\d{1,20})(?!\d)", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) ?(?:per ?cent\b|\\?%)", r"\\%"),
        *((rf"(?<=\d) ?(?:\\text\{{ ?{word}\}}|{word}\b)", rf"\\times 10^{{{n}}}") for word, n in _SCALES.items()),
        (r" {2,}", " "),
    ]
]
_TOKEN = re.compile(
    rf"(?P<words>{_TEXT.pattern}(?:\^\{{?\d\}}?)?|[A-Za-z]{{2,}}(?:\^\{{?\d\}}?|(?:[-/'’][A-Za-z]+)*))"
    r"|(?P<operator>[-+*/^=<>_]|\\(?:times|cdot|div|pm|[lg]eq?|approx|cup)(?![a-z]))"
    rf"|(?P<number>{DECIMAL})|(?P<command>\\[A-Za-z]+|\\[%{{}}\\])|(?P<letter>[A-Za-z])"
    r"|(?P<bracket>[(){}\[\]])|(?P<space> )|(?P<comma>,)|(?P<other>.)",
    re.ASCII | re.DOTALL,
)
_UNIT = re.compile(rf"(?<=[\d}}\w)]) ?{_TEXT.pattern}(?:\^\{{?\d\}}?)?$")


def marked(answer: str) -> list[str]:
    """What stands in answer tags, or else in boxes."""
    tagged = [each for text in _TAGGED.findall(answer) for each in _boxed(text) or [text]]
    return tagged or _boxed(answer)


def announced(answer: str) -> list[list[str]]:
    """What follows `####`, and what follows "answer is". Prose has both of these too."""
    return [marker.findall(answer) for marker in _IN_PROSE]


def _boxed(text: str) -> list[str]:
    found, end = [], 0
    while box := _BOX.search(text, end):
        depth, end = 1, box.end()
        while depth and end < len(text):
            depth += {"{": 1, "}": -1}.get(text[end], 0) if text[end - 1] != "\\" else 0
            end += 1
        if not depth and (content := text[box.end() : end - 1][:_LONGEST]).strip():
            found.append(content)
    return found


def without_markup(text: str) -> str:
    return _TEXT.sub(r"\1", text)


def normal_words(text: str) -> str:
    """Without case, punctuation or a leading article. Signs that tell C from C# and A+ from A- stay."""
    text = unicodedata.normalize("NFKC", without_markup(text)).casefold()
    text = re.sub(r"(?<=\d) ?: ?(?=\d)", ":", text)
    text = re.sub(r"(?<=[^\W\d])[-‐–_](?=[^\W\d])", " ", text)
    text = re.sub(r"(?<!\d)[.,:]|[.,:](?!\d)", lambda sign: "" if sign[0] == "." else " ", text)
    text = re.sub(r"['’]", "", text)
    kept = (" " if each in "$`" or _is_decoration(each) else each for each in text)
    words = "".join(kept).split()
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") and len(words[1]) > 1 else words)


def _is_decoration(character: str) -> bool:
    return unicodedata.category(character).startswith("P") and character not in "#&-/@%.,:"


def as_latex(text: str) -> str:
    """Mathematics as people type it, in one spelling, without delimiters, currencies or degree signs."""
    text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().removesuffix(".").strip()


def split_unit(latex: str) -> tuple[str, str]:
    unit = _UNIT.search(latex)
    if not unit or unit[1].strip() in ("i", "e") or "\\" in unit[1]:
        return latex, ""
    return latex[: unit.start()].strip(), normal_words(unit[1]).removesuffix("s")


def has_prose(latex: str) -> bool:
    """A run of two letters may be a product."""
    outside = re.sub(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+", " ", _TEXT.sub(" ", latex))
    return (
        re.search(r"(?<![\w^+])[^\W\d_]{3,}(?![\w^+])|[^\W\d_]{4,}|(?:^| )(?:is|so|or)\b|[^\0-\x7f]", outside)
        is not None
    )


def expressions(latex: str) -> list[str]:
    """Each whole stretch of mathematics that holds a number or a command, so that 4\\pi never counts as 4."""
    spans: list[list[str]] = [[]]
    tokens = [(token.lastgroup, token[0]) for token in _TOKEN.finditer(latex)]
    depth = 0
    for at, (kind, text) in enumerate(tokens):
        before, after = (tokens[near] if 0 <= near < len(tokens) else ("other", "") for near in (at - 1, at + 1))
        if kind == "space":
            joins = depth > 0 or _joined(before, after)
        elif kind == "words":  # 2xy + 1 has a product, and 72km a unit
            joins = len(text) <= 3 and ("operator" in (before[0], after[0]) or after[1] == "}") and after[1] != "-"
        else:
            joins = kind != "other" and (kind != "comma" or depth > 0 or before[0] == after[0] == "number")
            joins |= text == "!" and after[0] == "operator"
        depth = max(0, depth + (text in ("(", "[", "{", r"\{")) - (text in (")", "]", "}", r"\}"))) if joins else 0
        if joins:
            spans[-1].append(text)
        elif spans[-1]:
            spans.append([])
    trimmed = (_trimmed("".join(span)[:_LONGEST]) for span in spans)
    return [span for span in trimmed if re.search(r"\d|\\[a-z]", span)]


def _joined(before: tuple[str | None, str], after: tuple[str | None, str]) -> bool:
    """Across a space."""
    kinds = before[0], after[0]
    return "operator" in kinds or after[0] == "command" or (before[0] == "command" and before[1] != r"\%")


def _trimmed(span: str) -> str:
    """Without the brackets, bullets and dashes of the sentence around it."""
    span = span.strip(" ,*_=<>").rstrip(" -+/([").removeprefix("- ")
    opened = sum(map(span.count, "([")) - sum(map(span.count, ")]"))
    span = span.lstrip("([") if opened > 0 else span.rstrip(")]") if opened < 0 else span
    return re.sub(r"^\(([^(),]*)\)$", r"\1", span).strip()
