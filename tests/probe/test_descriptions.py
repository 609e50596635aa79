"""The virtual GPU describes itself as the real one does, to whichever library asks."""

import pytest
from support import Batch

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("descriptions")]
ASKED = """\
import ctypes, subprocess
properties = torch.cuda.get_device_properties(0)
copied(torch.ones(4, device="cuda"))
"""
SCRIPTS = {
    "mi300x": """\
import amdsmi
amdsmi.amdsmi_init()
assert len(amdsmi.amdsmi_get_processor_handles()) == 1
assert (properties.gcnArchName, hasattr(properties, "shared_memory_per_block_optin")) == ("gfx942:sramecc+:xnack-", False)
assert subprocess.getoutput("/usr/bin/rocminfo | awk '/Compute Unit/ {print $3}'") == "304"
pool = subprocess.getoutput("rocminfo | grep 'gfx' -A 100 | grep 'Pool 1' -A 5 | grep 'Size:' | awk '{print $2}'")
assert int(pool.partition("(")[0]) << 10 == properties.total_memory  # as SGLang asks
assert not os.system("[ -c /dev/kfd ] && ! [ -e /dev/nvidia0 ] && ! command -v nvidia-smi")
try: ctypes.CDLL("libnvidia-ml.so.1")
except OSError: pass
else: sys.exit("NVML loads on an AMD machine")
""",
    "mi355x": "assert torch.cuda.is_tf32_supported() and not torch.cuda.can_device_access_peer(0, 0)",
    "gb10": "assert properties.is_integrated",
    "7900xtx": 'assert (properties.gcnArchName, properties.multi_processor_count) == ("gfx1100", 48)',
    "7800xt": 'assert properties.gcnArchName == "gfx1101"',
    "h100-pcie": """\
assert (properties.name, properties.multi_processor_count) == ("NVIDIA H100 PCIe", 114)
assert subprocess.getoutput("nvidia-smi --query-gpu=count,name --format=csv,noheader") == "1, NVIDIA H100 PCIe"
triton.runtime.driver.active.utils.fill_2d_tma_descriptor(0, 64, 64, 16, 16, 2, 0)
assert "NVIDIA" in subprocess.getoutput("lspci") and len(os.listdir("/proc/driver/nvidia/gpus")) == 1
assert subprocess.getoutput("echo /dev/nvidia[0-9]*") == "/dev/nvidia0"
assert "H100" in subprocess.getoutput("env -i nvidia-smi -L") and "NVRM" in subprocess.getoutput("cat /proc/driver/nvidia/version")
assert os.system("command -v rocminfo") and os.system("rocminfo")
""",
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies, devices = {name: ASKED + body for name, body in SCRIPTS.items()}, {name: name for name in SCRIPTS}
    folder = tmp_path_factory.mktemp("descriptions")
    for name in ("nvidia-smi", "rocminfo"):  # this machine has both vendors' cards
        (folder / name).write_text("#!/bin/sh\necho a real card")
        (folder / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=":")
        return Batch(folder, bodies, devices=devices, thoroughness="quick")


@pytest.mark.parametrize("device", SCRIPTS)
def test_the_script_hears_what_it_would_on_the_card(batch, device):
    assert batch[device].verdict == "fits", (batch[device].gaps, batch.output[device])
