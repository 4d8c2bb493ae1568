"""Recognises credentials: by a setting's name, by their form, or by their place in a URL.

A setting that is taken for one leaves the stage's key, so an ambiguous name counts only with a value to match.
"""

import re
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

_CERTAIN = re.compile(
    r"(^|_)(api_?keys?|(access|secret|private|subscription|account)_?key(_id)?|(client|api|app)_?secret"
    r"|(access|auth|api|bearer|refresh|session|hf|hub)_?token"
    r"|pass(word|wd|phrase)|authori[sz]ation|cookie|webhook(_url)?)$"
)
_LIKELY = re.compile(r"(^|_)(token|secrets?|credentials?|auth|bearer|jwt|pwd|pw|pass|sig|signature)$")
_HARMLESS = re.compile(
    r"(^|_)(bos|eos|eot|eod|pad|unk|sep|cls|mask|stop|start|end|special|image|think|thinking|answer|label"
    r"|yes|no|true|false|good|bad|positive|negative|step|first|last|next|per"
    r"|column|field|sort|cache|score|reward|state|observation)_(token|key)$"
)
_GROUP = re.compile(r"(^|_)(secrets|credentials?|api_?keys|cookies)$")
_KNOWN_FORM = re.compile(r"(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza|AKIA)[\w-]{16,}|Bearer [!-~]{8,}")
_COLUMN = re.compile(r"[a-z]+\d{0,3}[a-z]?([_.][a-z]+)*_?\d{0,2}")
_FILE = re.compile(r".*\.(json|pem|key|txt|ya?ml)")
_LOGIN = re.compile(r"(?<=://)[^/?\s]*:[^/?\s]*(?=@)|(?:(?<=http://)|(?<=https://))[^/?\s]+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]{1,64})=([^&;#\s'\"]+)")

Swap = Callable[[str], str]


def is_credential(name: str, value: Any) -> bool:
    words = _words(name)
    if type(value) is int:
        return bool(_CERTAIN.search(words))
    if not isinstance(value, str) or not value or _FILE.fullmatch(value):
        return False
    if _CERTAIN.search(words) or _KNOWN_FORM.fullmatch(value):
        return True
    if not value.isascii() or not re.fullmatch(r"[^\s<>\[\]]{6,}", value) or _HARMLESS.search(words):
        return False
    if words.rpartition("_")[2] == "key":  # as often a column's name
        return len(value) >= 10 and bool(re.search(r"^sk-|\d", value)) and not _COLUMN.fullmatch(value)
    is_a_word = value.isalpha() and len(value) < 9  # such as a guessing game's `secret`
    return bool(_LIKELY.search(words)) and not is_a_word


def holds_credentials(name: str) -> bool:
    """Whether the values in a mapping of this name are credentials, whatever they are called."""
    return bool(_GROUP.search(_words(name)))


def is_secret_variable(name: str) -> bool:
    return bool(re.search(r"(^|_)(token|secret|password|passwd|key|apikey)$|^aws_access_key_id$", name.lower()))


def swap_in_urls(text: str, swap: Swap) -> str:
    """Replaces logins, and parameters such as `?api_key=…`."""

    def parameter(found: re.Match[str]) -> str:
        return f"{found[1]}={swap(found[2])}" if is_credential(found[1], found[2]) else found[0]

    return _PARAMETER.sub(parameter, _LOGIN.sub(lambda found: swap(found[0]), text))


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_encrypted_or_local(url: str) -> bool:
    """Whether a secret can be sent there without the network seeing it."""
    return urlsplit(url).scheme == "https" or is_loopback(url)


def _words(name: str) -> str:
    """`X-Api-Key` and `apiKey` as `x_api_key` and `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
