"""A stream's URL, split into an address to open and a name that contains no credential."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

SCHEME_PATTERN = re.compile(r"([a-z][a-z\d+.-]+)://", re.IGNORECASE)
HOST_AND_PORT_PATTERN = re.compile(r"(\[[^\]]*\]|[\w.-]*)(:\d{0,5})?")
IP_AND_PORT_PATTERN = re.compile(r"(\[[\da-fA-F:.]+\]|\d{1,3}(\.\d{1,3}){3})(:\d{0,5})?")
REDACTED_HOST = "redacted"


@dataclass(frozen=True, repr=False)
class StreamUrl:
    scheme: str
    name: str  # scheme, host and port: cameras also take passwords in the path and the query
    address: str

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """Return None if `source` does not start with a scheme."""
        if not (scheme := SCHEME_PATTERN.match(source)):
            return None
        remainder = _escape_password(source[scheme.end() :])
        protocol = scheme[1].lower()  # FFmpeg knows no `RTSP://`
        return cls(protocol, scheme[0] + _get_safe_host(remainder), f"{protocol}://{remainder}")


def _split_host(remainder: str) -> tuple[str, str]:
    """Return `host:port` as RFC 3986 reads it, and the text after it."""
    authority = re.split("[/?#]", remainder, maxsplit=1)[0]
    return authority.rpartition("@")[2], remainder[len(authority) :]


def _escape_password(remainder: str) -> str:
    """Percent-encode `/`, `?` and `#` before the last `@` if they can only be part of the credentials."""
    host, path = _split_host(remainder)
    is_valid_url = HOST_AND_PORT_PATTERN.fullmatch(host) and not path.startswith("#")
    if is_valid_url or path.count("@") != 1:
        return remainder
    credentials, _, location = remainder.rpartition("@")
    return re.sub("[/?#]", lambda match: quote(match[0], safe=""), credentials) + "@" + location


def _get_safe_host(remainder: str) -> str:
    """`a:1/b@c` may be host `a` with an `@` in its path, or host `c` with password `1/b`: name neither."""
    host, path = _split_host(remainder)
    is_ambiguous = "@" in path and not IP_AND_PORT_PATTERN.fullmatch(host)
    return REDACTED_HOST if is_ambiguous or not HOST_AND_PORT_PATTERN.fullmatch(host) else host
