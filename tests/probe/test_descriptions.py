"""The virtual GPU describes itself as the real one does, to whichever library asks."""

import pytest
from support import Batch

pytestmark = pytest.mark.xdist_group("descriptions")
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
assert "gfx942" in subprocess.getoutput("rocminfo")
try: ctypes.CDLL("libnvidia-ml.so.1")
except OSError: pass
else: sys.exit("NVML loads on an AMD machine")
""",
    "7900xtx": 'assert (properties.gcnArchName, properties.multi_processor_count) == ("gfx1100", 48)',
    "7800xt": 'assert properties.gcnArchName == "gfx1101"',
    "h100-pcie": """\
assert (properties.name, properties.multi_processor_count) == ("NVIDIA H100 PCIe", 114)
assert subprocess.getoutput("nvidia-smi --query-gpu=count,name --format=csv,noheader") == "1, NVIDIA H100 PCIe"
triton.runtime.driver.active.utils.fill_2d_tma_descriptor(0, 64, 64, 16, 16, 2, 0)
""",
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies, devices = {name: ASKED + body for name, body in SCRIPTS.items()}, {name: name for name in SCRIPTS}
    return Batch(tmp_path_factory.mktemp("descriptions"), bodies, devices=devices, thoroughness="quick")


@pytest.mark.parametrize("device", SCRIPTS)
def test_the_script_hears_what_it_would_on_the_card(batch, device):
    assert batch[device].verdict == "fits", (batch[device].gaps, batch.output[device])
