"""Reads other programs' command lines, and writes words for this system's shell."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_WORD = rf"""(?:{_QUOTED}|[^\s;&|()'"\\])+"""
_COMMAND = re.compile(rf"{_WORD}(?:[ \t]+{_WORD})*", re.DOTALL)


class ShellText(str):
    """Marks a word that another shell will split into commands, as the text after `ssh HOST` is."""


def after_options(words: list[str], short: str, long: str = "", start: int = 1) -> int:
    """Returns the index of the first operand. The letters in `short` and the names that match `long` take a value."""
    valued = f"--(?:{long})" + (f"|-[^-{short}]*[{short}]" if short else "")
    while start < len(words) and words[start].startswith("-"):
        if words[start] == "--":
            return start + 1
        start += 2 if re.fullmatch(valued, words[start]) else 1
    return min(start, len(words))


def without_option(words: list[str], name: str) -> tuple[list[str], str | None]:
    """Returns the other words, and the last value that the option is given."""
    others, value, remaining = [], None, iter(words)
    for word in remaining:
        if word == name:
            value = next(remaining, None)
        elif word.startswith(f"{name}="):
            value = word.partition("=")[2]
        else:
            others.append(word)
    return others, value


def with_commands_changed(text: str, change: Callable[[list[str]], list[str]]) -> str | None:
    """Changes each command in a POSIX shell's line. A word that stays keeps its quotes and its `$`.

    Returns None if a word that the shell expands would have to be written anew.
    """
    replaced: list[str] = []

    def rewrite(command: re.Match[str]) -> str:
        tokens = re.findall(_WORD, command[0], re.DOTALL)
        words = ["".join(shlex.split(token)) for token in tokens]
        changed, written = change(words), dict(zip(words, tokens, strict=True))
        replaced.extend(token for word, token in written.items() if word not in changed)
        return command[0] if changed == words else " ".join(written.get(word, shlex.quote(word)) for word in changed)

    result = _COMMAND.sub(rewrite, text.replace("\\\n", ""))
    return None if re.search("[$`]", "".join(replaced)) else result


def line_of(words: Iterable[str]) -> str:
    return " ".join(map(_for_cmd if os.name == "nt" else _for_sh, words))


def _for_sh(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    escaped = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()  # so that it stays on one line
    return "$'" + escaped.replace("'", "\\'") + "'"


def _for_cmd(word: str) -> str:
    """cmd reads its own characters wherever they stand outside quotes, and takes `\\"` for the end of those."""
    if not re.search(r'[&|<>^();,"]', word):
        return subprocess.list2cmdline([word])
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'
