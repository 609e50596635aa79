"""Stands in for nvidia-smi and its kind below a checked script. What it cannot answer is noted, and becomes a gap."""

import json
import os
import re
import sys


def answer(tool: str, known: dict[str, str], arguments: str) -> str | None:
    if tool != "nvidia-smi":
        agent = f"Name: {known['arch']}\nMarketing Name: {known['name']}\nWavefront Size: {known['wavefront']}"
        return {"rocminfo": agent, "rocm_agent_enumerator": known["arch"]}.get(tool)
    if arguments in ("", "-L", "--list-gpus"):
        versions = f"Driver Version: {known['driver_version']}  CUDA Version: {known['cuda_version']}\n"
        return f"{'' if arguments else versions}GPU 0: {known['name']} (UUID: {known['uuid']})"
    query = re.search(r"--query-gpu[= ](\S+)", arguments)
    fields = [name.removeprefix("gpu_") for name in query[1].split(",")] if query else []
    if not fields or not all(name in known for name in fields):
        return None
    values = [known[name].removesuffix(" MiB") if "nounits" in arguments else known[name] for name in fields]
    return "\n".join(", ".join(row) for row in ([values] if "noheader" in arguments else [fields, values]))


def main() -> None:
    tool, known, *arguments = sys.argv[1:]
    if (text := answer(tool, json.loads(known), " ".join(arguments))) is None:
        with open(os.environ.get("SHMEMDOCTOR_WITNESS") or os.devnull, "a") as record:
            record.write(f"{tool}\n")
        sys.exit(f"{tool}: the virtual GPU cannot answer this")
    print(text)


if __name__ == "__main__":
    main()
