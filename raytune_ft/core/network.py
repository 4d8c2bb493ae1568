"""Which addresses a secret can be sent to without the network seeing it."""

from ipaddress import ip_address
from urllib.parse import urlsplit


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_encrypted_or_local(url: str) -> bool:
    return urlsplit(url).scheme == "https" or is_loopback(url)
