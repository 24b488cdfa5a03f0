"""Keep secrets out of what is stored, where an error has quoted them."""

import os
import re
from collections.abc import Iterator, Sequence

_MASK = "***"
_SECRET_WORDS = {"token", "key", "apikey", "secret", "password", "passwd", "pass", "pwd", "pw", "auth", "credentials"}
_LEAST_LENGTH = 4  # masking anything shorter would only garble the text
# Long, with letters and digits mixed in one run of them. Names of models and runs are made of short parts.
_LIKE_A_TOKEN = re.compile(
    r"[\w.+/=-]*(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}[\w.+/=-]*|(hf|ghp|sk)[_-][\w-]{16,}"
)
_NAMES_A_FIELD = re.compile(r"(?!.*(api|secret|access|private).?key=).*key=[a-z_./]+")  # as in --sort-key val/loss
_PASSWORD_IN_ADDRESS = re.compile(r"(?<=://)[^\s/@'\"]+(?=@)")


def is_secret_name(name: str) -> bool:
    return name != "PWD" and bool(
        _SECRET_WORDS.intersection(re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    )


def redacted(text: str, words: Sequence[str]) -> str:
    """Without the secrets among a command's words, or in the environment."""
    for secret in sorted(set(_secrets(words)), key=len, reverse=True) if text else ():
        text = text.replace(secret, _MASK).replace(repr(secret)[1:-1], _MASK)
    return _PASSWORD_IN_ADDRESS.sub(_MASK, text)


def _secrets(words: Sequence[str]) -> Iterator[str]:
    words = [part for word in words for part in ([word, *word.split()] if " " in word else [word])]
    named = [(name, value) for name, value in os.environ.items() if is_secret_name(name)]
    for previous, word in zip(["", *words], words, strict=False):
        if not word.startswith("-"):
            named.append((previous if previous.startswith("-") and "=" not in previous else "", word))
        named += re.findall(r"([\w.-]+)=([^&]+)", word)
    for name, value in named:
        is_plain = len(value) < _LEAST_LENGTH or value.lower() in ("true", "false") or os.path.exists(value)
        is_plain |= bool(_NAMES_A_FIELD.fullmatch(f"{name}={value}"))
        if not is_plain and (is_secret_name(name) or _LIKE_A_TOKEN.fullmatch(value)):
            yield value
