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
    calls = re.findall(r"st\.param\.\w+\s+\[\w+(?:\+0)?\],\s*([^;]+);[^;]*;\s*call[\w.]*\s+\(\w+\),\s*malloc\b", ptx)
    sizes = [
        call if call.isdigit() else "".join(re.findall(rf"mov\.\w+\s+{re.escape(call)},\s*(\d+);", ptx)[:1])
        for call in calls
    ]
    missed = len(re.findall(r"\),\s*malloc\b", ptx)) - len(sizes)
    return [*(int(size) if size else None for size in sizes), *[None] * missed]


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
