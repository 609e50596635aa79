"""Finds the kernel that an error names, and gives a C++ symbol the name that its author wrote."""

import re
from collections.abc import Callable

from shmemdoctor.logs.scenes import Scene

Demangler = Callable[[str], str]
"""It returns a symbol that it cannot read unchanged."""

# A bare word counts only if it looks like an identifier, so that "kernel launch" names no kernel.
_IDENTIFIER = r"(?=[\w:]*(?:_|[a-z][A-Z]|::))[A-Za-z_]\w{0,200}(?:::\w{1,200}){0,9}"
_NAMINGS = (
    r"\b(_Z\w{3,4000})",
    r"\b(?:[Kk]ernel|(?<!rror in )[Ff]unction):? ['\"`]([^'\"`]{1,2000})['\"`]",
    r"\) in ['\"`]([^'\"`]{1,2000})['\"`]",
    rf"\b[Kk]ernel:? ({_IDENTIFIER})(?![\w=.(])",
    rf"(?:\) in|\d in function) ({_IDENTIFIER})(?![\w.])",
    rf"(?<![\w./])({_IDENTIFIER}) kernel\b",
    r"\bshmemdoctor: (\w{1,200}) at ",
)
_NAME_ENDS_TRIED, _MOST_REFERENCES = 16, 16


def kernel_named(scene: Scene) -> str | None:
    if scene.statement.kind not in ("shared_memory", "registers") or scene.statement.topic == "triton":
        return None
    return next((found[1] for naming in _NAMINGS if (found := re.search(naming, scene.message))), None)


def signature_of(symbol: str, demangle: Demangler) -> str:
    if not symbol.startswith("_Z") or not symbol.isascii():
        return symbol
    # A symbol that was cut short, or is too long for the library, still has its name before its template arguments.
    heads = [symbol[: found.start()] for found in re.finditer("[IEP]", symbol)][:_NAME_ENDS_TRIED]
    attempts = [head + "E" * head.startswith("_ZN") for head in heads]
    # Each reference to an earlier type can double the text, and the library sets no bound.
    if len(re.findall(r"[ST][\dA-Z]{0,2}_", symbol)) <= _MOST_REFERENCES:
        attempts.insert(0, symbol)
    return next((plain for attempt in attempts if (plain := demangle(attempt)) != attempt), symbol)


def name_in(signature: str) -> str:
    """Leaves out the return type, the template arguments and the parameters."""
    text, count = re.sub(r"\(anonymous namespace\)::|\[abi:[^\]]*\]", "", signature), 1
    while count:
        text, count = re.subn(r"<[^<>]*>|\([^()]*\)(?: const)?", "", text)
    return text.split()[-1] if text.strip() else signature


def template_numbers(signature: str) -> list[int]:
    return [int(number) for number in re.findall(r"[<,] ?(?:\([\w ]+\))?(\d{1,9})[ul]{0,3}(?=[,>])", signature)]
