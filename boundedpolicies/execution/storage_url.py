"""Keeps the password in a storage URL out of error messages."""

import re
import urllib.parse

from sqlalchemy import make_url

from ..errors import InputError

_MASK = "***"
# Each pattern takes the longest span that may be secret, because a password that was typed without
# percent-encoding can contain any delimiter.
_USER_PASSWORD = re.compile(r"://[^:]*:(.*)@", re.DOTALL)
_QUERY_SECRET = re.compile(
    r"[?&;][^?&;=]*(?:pass|pwd|secret|token|key|credential|connect|conninfo|dsn)[^?&;=]*=(.*)",
    re.IGNORECASE | re.DOTALL,
)


def check_storage_url(url: str) -> None:
    """Raise an `InputError` if `url` does not parse, or parses with a password as its host.

    The message does not quote `url`, since no part of a malformed URL is known to be public.
    """
    try:
        host = make_url(url).host or ""
    except Exception:
        host = None
    if host is None or "@" in host:
        raise InputError(
            "Cannot open the storage: its URL must have the form "
            "dialect+driver://user:password@host:port/database, or sqlite:///path. "
            'Percent-encode special characters in the password, such as "@" as "%40".'
        ) from None


def mask_secrets(text: str, url: str) -> str:
    """Return `text` with each secret in `url` masked, also where a driver quotes part of one."""
    secrets = {*_QUERY_SECRET.findall(url)}
    if not url.startswith("sqlite:///"):  # A path may contain ":" and "@".
        secrets.update(_USER_PASSWORD.findall(url))
    secrets |= {urllib.parse.unquote(secret) for secret in secrets}
    fragments = {fragment for secret in secrets for fragment in re.findall(r"\w+", secret)}
    for secret in sorted(filter(None, secrets | fragments), key=len, reverse=True):
        pattern = re.escape(secret)
        if len(secret) < 4:  # Masking it inside other words would reveal its letters.
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, _MASK, text, flags=re.IGNORECASE)
    return text
