"""Options that cite other options, by label ("A und B") or by place ("1 and 2", "the first two")."""

import re
import unicodedata

import regex

# A word, number or ideograph. Dots and signs inside one keep "B.C.", "1.5" and "°C" from reading as labels.
_WORD = regex.compile(r"[°$]?[\p{Latin}\p{Cyrillic}\p{Greek}\p{M}\d]+(?:[.'’][\p{Latin}\d]+)*|\p{L}")
_ALPHABETS = ("АБВГДЕЖЗИК", "ΑΒΓΔΕΖΗΘΙΚ", "甲乙丙丁戊己庚辛壬癸")
_OWN_LABEL = re.compile(r"(?s)[(（]?([^\W\d]{1,4})[).:、．）]\s*(.+)")
_NAMES_A_LABEL = re.compile(r"\b(?i:both|neither|either|options?|choices?|answers?|only)\s+\(?([A-J])\b|\(([A-Za-z])\)")
_AFTER_A_LABEL = re.compile(r"(?i)only|alone|is|ist|est|es|è|é|seule?(ment)?|allein|solo|solamente|apenas|[^a-z]")
_BY_PLACE = re.compile(
    r"\b(?:all|none|both|neither|any|either|each|one|two)\s+(?:of\s+)?(?:the\s+)?"
    r"(?:above|below|these|those|them|preceding|previous|foregoing|following|others?|options|choices|answers)\b"
    r"|\babove\W*$|^\W*(?:all|both|neither)(?:\s+(?:are|is)\s+\w+)?\W*$"
    r"|\b(?:first|last|top|previous|next|other)\s+(?:two|three|four|2|3|4|one|options?|choices?|answers?)"
    r"(?:\W*$|\s+(?:options|choices|answers|only|are|is|of them)\b)"
    r"|\b(?:former|latter)\W*$|\bfirst (?:and|or|nor) (?:the )?(?:second|third|last)\W*$"
    r"|\bsecond (?:and|or|nor) (?:the )?(?:third|fourth|last)\W*$|\b(?:options?|choices?|answers?)\s+\(?[1-9]\b"
    r"|\b(?:anteriores|ci-dessus|précédent\w*|oben genannten|obigen?|precedenti|bovenstaande|powyższ\w+|acima)\b"
    r"|\b(?:выше\w*|перечисленн\w+|yukarıdaki\w*|hiçbiri|hepsi)\b|^\W*(?:beides?|les deux|amb[oa]s|entramb[ie]|оба)\W*$"
    r"|\b(?:(?:erst|letzt)en (?:beiden|zwei|drei)|beiden (?:erst|letzt)en|(?:deux|trois) (?:premi|derni)\w+"
    r"|(?:dos|tres|dois|duas) (?:primei?r|últim)[oa]s|prim[ie] (?:due|tre)|первые (?:два|две|три))\W*$"
    r"|以上[都皆均全]|上述|上記|[前后後][两兩二三][个個项項者]|最初の[2二]つ|위의|جميع ما|كل ما سبق|उपरोक्त|उपर्युक्त",
    re.IGNORECASE,
)


def cited_labels(options: list[str], labels: list[str]) -> list[str] | None:
    """The labels that an option cites: the file's, or another alphabet's. It needs to know no language."""
    mentions = [_labels_in(option, labels, options) for option in options]
    # Where the cited options hold as many letters, as vitamins do, the letters are their subject.
    if any(len(mentions[place]) < len(cited) for cited in mentions for place in cited):
        return labels
    for alphabet in _ALPHABETS:
        letters = list(alphabet[: len(options)])
        if len(letters) == len(options) and any(len({*_WORD.findall(one)} & {*letters}) > 1 for one in options):
            return letters
    return None


def cites_own_labels(options: list[str]) -> bool:
    """For labels that are left in the text, such as `II.` and `Б)`."""
    marks = [mark for option in options if (mark := _OWN_LABEL.match(option))]
    labels = [mark[1] for mark in marks]
    return len(set(labels)) == len(options) and bool(cited_labels([mark[2] for mark in marks], labels))


def cites_others(options: list[str]) -> bool:
    numbers = [str(place + 1) for place in range(len(options))]
    by_number = [_labels_in(option, numbers, options) for option in options]
    are_words = [not re.search(r"\d", option) for option in options]
    if any(len(cited) > 1 and all(are_words[place] for place in cited) for cited in by_number):
        return True
    return any(_BY_PLACE.search(unicodedata.normalize("NFC", option)) for option in options)


def _labels_in(option: str, labels: list[str], options: list[str]) -> set[int]:
    text = unicodedata.normalize("NFKC", option)
    words = _WORD.findall(text)
    if len(words) == 1 and 1 < len(text) < 5 and text.isalpha() and list(text) == sorted(set(text) & set(labels)):
        words = [] if set(text) <= set(options) else list(text)  # "ABD", but not the blood group AB
    exact = {labels.index(word) for word in words if word in labels}
    any_case = {labels.index(word.upper()) for word in words if word.upper() in labels}
    if len(exact) > 1 or (len(any_case) > 1 and len(words) <= 2 * len(any_case) + 2):
        return any_case
    named = {label.upper() for found in _NAMES_A_LABEL.findall(text) for label in found} & set(labels)
    if named or not exact or len(words) < 2 or labels[0].isdigit():
        return {labels.index(label) for label in named}
    opens = words[0] in labels and (words[0] not in "AI" or _AFTER_A_LABEL.fullmatch(words[1]))  # not "A cat"
    return exact if opens or (words[-1] in labels and not words[-2][-1].isdigit()) else set()  # not "5 A"
