"""Finds heap requests and atomics on local memory, which only a kernel's PTX shows."""

import re

_GENERIC_ATOMIC = re.compile(r"\b(?:atom|red)\.(?![\w.:]*(?:global|shared))[^;\[]*\[\s*(%\w+)")
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)[^;{]*\{(.*?)^\}\s*$(?!\s*\n[\t ])",
    re.DOTALL | re.MULTILINE,
)
_CALL = re.compile(r"\bcall[\w.]*\s+(?:\([^)]*\),\s*)?([\w$]+),\s*\(([^)]*)\)")
_PLACE = re.compile(r"%\w+|(?<=\[)[A-Za-z_$][\w$]*")


def heap_requests(ptx: str) -> list[int | None]:
    """Returns the bytes of each call of malloc in the code, or None where they are computed at run time."""
    bodies = (body for *_, body in _FUNCTION.findall(re.sub(r"//.*", "", ptx)))
    sizes = [
        _constant(call[2].strip(), body, call.start())
        for body in bodies
        for call in _CALL.finditer(body)
        if call[1] == "malloc"
    ]
    missed = len(re.findall(r"\),\s*malloc\b", ptx)) - len(sizes)
    return [*sizes, *[None] * missed]


def _constant(parameter: str, body: str, call: int) -> int | None:
    """Compilers differ in what they put between the store of an argument and its call."""
    stores = re.findall(rf"st\.param\.\w+\s+\[{re.escape(parameter)}(?:\+0)?\],\s*([^;]+);", body[:call])
    value = stores[-1] if stores else ""
    writes = re.findall(rf"([\w.]+)\s+{re.escape(value)},\s*([^;]+);", body) if value.startswith("%") else []
    if len(writes) == 1 and writes[0][0].startswith("mov."):
        value = writes[0][1]
    return int(value) if value.isdigit() else None


def has_atomic_on_local(ptx: str) -> bool:
    """Tells whether the address of a thread's own variable can reach an atomic.

    It follows registers and direct calls, and not an address that is stored, returned or passed indirectly.
    """
    functions = {
        name: (re.findall(r"([\w$]+)\s*(?:,|$)", parameters.strip()), body)
        for name, parameters, body in _FUNCTION.findall(re.sub(r"//.*", "", ptx))
    }
    pending: list[tuple[str, frozenset[str]]] = [(name, frozenset()) for name in functions]
    seen = set(pending)
    while pending:
        name, given = pending.pop()
        local = set(given)
        # Twice, so that what a loop carries round is seen too.
        for statement in functions[name][1].split(";") * 2:
            if (atomic := _GENERIC_ATOMIC.search(statement)) and atomic[1] in local:
                return True
            if (call := _CALL.search(statement)) and call[1] in functions:
                pairs = zip(functions[call[1]][0], re.findall(r"\w+", call[2]), strict=False)
                visit = call[1], frozenset(parameter for parameter, argument in pairs if argument in local)
                pending += [] if visit in seen else [visit]
                seen.add(visit)
            elif not re.search(r"\b(ld|st)\.(?!param)|\b(atom|red)\.", statement):
                target, *sources = _PLACE.findall(statement) or [""]
                if "cvta.local" in statement or local.intersection(sources):
                    local.add(target)
                elif "st.param" in statement:
                    local.discard(target)
    return False
