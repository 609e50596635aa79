"""Stands in for nvidia-smi and its kind below a checked script. What it cannot answer is noted, and becomes a gap."""

import json
import os
import re
import sys

# As rocminfo lays it out. Scripts cut it up by these headings, and by how many lines lie between them.
_AGENT = """\
*******
Agent {agent}
*******
  Name:                    {arch}
  Uuid:                    {uuid}
  Marketing Name:          {name}
  Vendor Name:             AMD
  Feature:                 KERNEL_DISPATCH
  Node:                    {agent}
  Device Type:             GPU
  Compute Unit:            {units}
  Wavefront Size:          {lanes}({lanes:#x})
  Workgroup Max Size:      1024(0x400)
  Pool Info:
    Pool 1
      Segment:                 GLOBAL; FLAGS: COARSE GRAINED
      Size:                    {memory_kib}({memory_kib:#x}) KB
      Allocatable:             TRUE
      Alloc Granule:           4KB
      Alloc Alignment:         4KB
      Accessible by all:       FALSE
    Pool 2
      Segment:                 GROUP
      Size:                    {shared_kib}({shared_kib:#x}) KB
      Allocatable:             FALSE
  ISA Info:
    ISA 1
      Name:                    amdgcn-amd-amdhsa--{arch}"""


def answer(tool: str, known: dict[str, str], arguments: str) -> str | None:
    chosen = re.search(r"(?:-i|--id)[= ](\d+)\b(?!,)", arguments)
    gpus = [{**known, "index": index} for index in ([chosen[1]] if chosen else map(str, range(int(known["count"]))))]
    if tool == "lspci":
        return None if arguments else "\n".join(map(_on_the_bus, gpus))
    if tool == "rocminfo":
        return "\n".join([*map(_agent, gpus), "*** Done ***"])
    if tool in ("rocm_agent_enumerator", "amdgpu-arch"):
        return "\n".join(gpu["arch"] for gpu in gpus)
    if tool != "nvidia-smi":
        return None
    if arguments in ("", "-L", "--list-gpus"):
        versions = f"Driver Version: {known['driver_version']}  CUDA Version: {known['cuda_version']}"
        lines = [f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})" for gpu in gpus]
        return "\n".join(lines if arguments else [versions, *lines])
    query = re.search(r"--query-gpu[= ](\S+)", arguments)
    fields = [name.removeprefix("gpu_") for name in query[1].split(",")] if query else []
    if not fields or not all(name in gpus[0] for name in fields):
        return None
    unit = " MiB" if "nounits" in arguments else ""
    rows = [[gpu[name].removesuffix(unit) for name in fields] for gpu in gpus]
    return "\n".join(", ".join(row) for row in (rows if "noheader" in arguments else [fields, *rows]))


def _agent(gpu: dict[str, str]) -> str:
    lanes = int(gpu["wavefront"])
    # On RDNA, torch counts pairs of compute units.
    units = int(gpu["multiprocessors"]) * (2 if lanes == 32 else 1)
    sizes = {"memory_kib": int(gpu["memory.total"].split()[0]) << 10, "shared_kib": int(gpu["shared"]) >> 10}
    return _AGENT.format(**gpu, **sizes, agent=int(gpu["index"]) + 1, lanes=lanes, units=units)


def _on_the_bus(gpu: dict[str, str]) -> str:
    vendor = "Advanced Micro Devices, Inc. [AMD/ATI]" if gpu["arch"].startswith("gfx") else "NVIDIA Corporation"
    return f"{int(gpu['index']):02x}:00.0 VGA compatible controller: {vendor} [{gpu['name']}]"


def main() -> None:
    folder, tool, known, *arguments = sys.argv[1:]
    text = answer(tool, json.loads(known), " ".join(arguments))
    if text is None:  # this file runs alone, so it writes the journal's line for itself
        with open(os.path.join(folder, "unanswered"), "a") as journal:
            journal.write(json.dumps([tool, os.environ.get("SHMEMDOCTOR_SITE")]) + "\n")
        sys.exit(f"{tool}: the virtual GPU cannot answer this")
    print(text)


if __name__ == "__main__":
    main()
