"""Take secrets out of text before it is stored, because reports are made to be shared."""

import itertools
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator, Sequence

HIDDEN = "[redacted]"

_NAME = (
    r"secret|passw|passphrase|credential|signature|cookie|apikey"
    r"|(?<![a-z])(?:token|key|pass|pwd|pat|auth|authorization|dsn|sig)(?![a-z])|[a-z]token(?![a-z])"
)
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
# A password may hold any character, so this takes everything up to the address's last @.
_USER = re.compile(r"(?<=://)\S{1,2000}@")
# This also matches a query in a URL with no scheme, because requests prints those:
# "Max retries exceeded with url: /bucket/file?signature=...".
_QUERY = re.compile(r"(?<=\S)[?#](?=[\w.%-]{1,100}=)\S+|(://[^\s?]{1,2000})\?\S+")
_ASSIGNED = re.compile(
    r"((?:password|passwd|secret|secret_key|access_key|api[_-]?key|[_-]token|authorization)"
    r"""["']?(?:=|["']: ?|: (?=bearer|basic))["']?(?:bearer |basic )?|\bbearer )[^\s"',&]+""",
    re.IGNORECASE,
)
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s;&|()])+""")
_SHORT = 8  # characters. A shorter secret is hidden only as a whole word: it may occur in others
_ON_OFF_VALUE = re.compile(r"\d?|true|false|yes|no|on|off|none", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """Hide the user, password and query of each URL, and values such as `password=...`."""
    text = _QUERY.sub(rf"\1?{HIDDEN}", _USER.sub(f"{HIDDEN}@", text))
    return _ASSIGNED.sub(rf"\1{HIDDEN}", text)


def _own_secrets(command: Sequence[str]) -> Iterator[str]:
    """Yield the values of this process's secret-looking variables and flags, and URL passwords."""
    words: list[str] = []
    # A word of `command` may be a whole line for a shell, as after `bash -c`.
    parts = [part for word in command for part in _SHELL_WORD.findall(word)]
    parts = [re.sub("['\"]", "", part) for part in parts]
    assigned = [tuple(word.split("=", 1)) for word in (*command, *parts) if re.match(r"\w+=", word)]
    for word in (*sys.argv, *command, *parts):
        words += word.split("=", 1) if word.startswith("--") else [word]
    # Only the last word of a flag's name counts, because --moe-token-dispatcher-type is no secret.
    pairs = ((flag, value) for flag, value in itertools.pairwise(words) if flag.startswith("--"))
    flags = [(flag.rpartition("-")[2], value) for flag, value in pairs]
    for name, value in (*os.environ.items(), *flags, *assigned):
        if _SECRET_NAME.search(name) and name != "PWD" and not value.startswith("--"):
            yield value.strip()
        yield from re.findall(r"://[^\s:/]*:(\S+)@", value)


def without_own_secrets(text: str, command: Sequence[str] = ()) -> str:
    """Hide the values of this process's secret-looking variables and flags, and credentials.

    `command` is one that this process has started, whose flags and `NAME=value` words count too.
    """
    values = {value for value in _own_secrets(command) if not _ON_OFF_VALUE.fullmatch(value)}
    forms = {
        form
        for v in values
        for form in (v, repr(v)[1:-1], urllib.parse.quote(os.fsencode(v), safe=""))
    }
    patterns = [
        re.escape(form) if len(form) >= _SHORT else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return without_credentials(re.sub("|".join(patterns), HIDDEN, text) if patterns else text)
