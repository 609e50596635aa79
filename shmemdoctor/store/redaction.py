"""Keeps the secrets on a command line out of reports and baselines, which people share and commit.

    env WANDB_API_KEY=abc DATA=/mnt/x RANK=0 python train.py --hub-token hf_abc --max-tokens 64
    env WANDB_API_KEY=*** DATA=***c108 RANK=0 python train.py --hub-token *** --max-tokens 64

Any variable may hold a secret. Unless its name says so, four digits of a digest still tell two commands apart.
"""

import re
from collections.abc import Iterable, Sequence

from shmemdoctor.store.paths import without_checkout
from shmemdoctor.system.command_lines import ShellText
from shmemdoctor.system.digests import digest

MASK = "***"
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|bearer|webhook|cookie|token(?!s|i[sz])"
    r"|(?<!mon)key(?:.?id)?$|api.?keys|(?:^|[-_.])(?:auth|creds|jwt|pass|pwd|pat|pin|dsn)$",
    re.IGNORECASE,
)
_NAMED = re.compile(r"([-+]{0,2}[A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_LISTED_VARIABLE = re.compile(r",(?=[A-Z_][A-Z\d_]*=)")  # as in Slurm's --export=A=1,B=2
_PLAIN = re.compile(r"\d{1,5}(?:[.,]\d{1,5})*|true|false|", re.IGNORECASE)
_SEPARATORS = frozenset(";&|()\n")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|(?!\\\n)[^\s;&|()])+|(?<!\\)[;&|()\n]""")
_TAKES_SHELL_TEXT = re.compile(r"-[a-z]*c")
# These are secrets wherever they stand. The last group of each is the secret.
_SHAPES = tuple(
    re.compile(shape, re.IGNORECASE)
    for shape in (
        r"(://[^\s/:@]*:)([^\s/]+)(?=@)",
        r"(://)([\w-]{20,})(?=@)",
        r"([?&,;][\w-]*(?:token|key|secret|password|sig|signature)=)([^\s&,'\"]+)",
        r"(\blogin )([\w-]{20,})",
        r"(\b(?:bearer|authorization: (?:basic|token)) )([^\s'\"]+)",
        r"""((?:token|api.?key|[_-]key|secret|password)['"]?: *['"]?)([^\s'",}]+)""",
        r"(\b)((?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[bp]-)(?=[a-z_-]*(?-i:[A-Z0-9]))[\w-]{20,})",
    )
)
_SHORTEST_IN_TEXT = 6  # a shorter value could be any word of a message


class Redaction:
    """Hides the secrets in commands, and remembers them, since a message may quote one."""

    def __init__(self, *, hides_variables: bool = True) -> None:
        """Without `hides_variables`, a variable is shown unless its name or its value looks like a secret."""
        self._hides_variables = hides_variables
        self._found: set[str] = set()

    def words(self, words: Iterable[str], *, is_variable: bool = False) -> tuple[str, ...]:
        """With `is_variable`, a first word with `=` sets a variable, as it does in a shell."""
        shown: list[str] = []
        before = ""
        for word in words:
            if word in _SEPARATORS:
                shown.append(word)
            elif before.startswith("-") and "=" not in before and _SECRET_NAME.search(before) and word[:2] != "--":
                shown.append(self._value(before, word))
            elif isinstance(word, ShellText) or _TAKES_SHELL_TEXT.fullmatch(before):
                shown.append(self.line(word, is_variable=True))
            else:
                shown.append(self._word(word, is_variable=is_variable))
            belongs_to_env = "=" in word or word.startswith("-") or before in ("-u", "-C")
            opens_variables = word in _SEPARATORS or word.rpartition("/")[2] in ("env", "export")
            before, is_variable = word, opens_variables or (is_variable and belongs_to_env)
        return tuple(shown)

    def line(self, text: str, *, is_variable: bool = False) -> str:
        """Does the same for words that are joined, as in a shell's command."""
        quotes, words = [], []
        for word in _SHELL_WORD.findall(text):
            quote = word[0] if word[0] in "'\"" and word[1:].endswith(word[0]) else ""
            quotes.append(quote)
            words.append(word.removeprefix(quote).removesuffix(quote))
        hidden_words = self.words(words, is_variable=is_variable)
        shown = (quote + word + quote for quote, word in zip(quotes, hidden_words, strict=True))
        return self._without_shapes(_SHELL_WORD.sub(lambda _: next(shown), text))

    def message(self, text: str) -> str:
        for secret in sorted(self._found, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def _word(self, word: str, *, is_variable: bool) -> str:
        if not self._hides_variables and len(listed := _LISTED_VARIABLE.split(word)) > 1 and " " not in word:
            return ",".join(self._word(one, is_variable=False) for one in listed)
        named = _NAMED.fullmatch(word)
        if named is None:
            return self.line(word) if _SHELL_WORD.findall(word)[1:] else self._without_shapes(word)
        name, value = named.groups()
        may_be_secret = self._hides_variables and not name.startswith("-") and (is_variable or name.isupper())
        if _SECRET_NAME.search(name) or may_be_secret:
            return f"{name}={self._value(name, value)}"
        return f"{name}={self._word(value, is_variable=False)}"

    def _value(self, name: str, value: str) -> str:
        is_secret = _SECRET_NAME.search(name)
        may_be_a_count = not is_secret or "token" in name
        if value.startswith(MASK) or not value or (may_be_a_count and _PLAIN.fullmatch(value)):
            return value
        self._without_shapes(value)
        if is_secret or not value.startswith(("/", ".", "~")):  # a path is of more use in a message than hidden
            self._remember(value.strip("'\""))
        if is_secret:
            return MASK
        return MASK + digest(without_checkout(value).encode(errors="backslashreplace"))[:4]

    def _without_shapes(self, text: str) -> str:
        for shape in _SHAPES:
            for _, secret in shape.findall(text):
                self._remember(secret)
            text = shape.sub(rf"\1{MASK}", text)
        return text

    def _remember(self, secret: str) -> None:
        if len(secret) >= _SHORTEST_IN_TEXT:
            self._found.add(secret)


def hidden(words: Sequence[str]) -> tuple[str, ...]:
    return Redaction().words(words)
