import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shmemdoctor.devices import architectures, catalogue, common_devices, find_device, products
from shmemdoctor.program.gpu_tools import attributes_of

pytestmark = pytest.mark.quick
ROOT = Path(__file__).parents[2]
DATA = json.loads(catalogue.PATH.read_text(encoding="utf-8"))


def test_common_devices_have_the_limits_that_error_messages_print():
    assert [(device.name, device.arch, device.shared_memory) for device in common_devices()] == [
        ("T4", "sm_75", 65536),
        ("A100", "sm_80", 166912),
        ("RTX 3090", "sm_86", 101376),
        ("RTX 4090", "sm_89", 101376),
        ("H100", "sm_90", 232448),
        ("B200", "sm_100", 232448),
        ("RTX 5090", "sm_120", 101376),
        ("MI300X", "gfx942", 65536),
    ]


def test_only_data_centre_gpus_from_blackwell_on_and_thor_have_tensor_memory():
    columns = {device.arch: device.tensor_memory_columns for device in architectures() if device.tensor_memory_columns}
    assert columns == {"sm_100": 512, "sm_103": 512, "sm_107": 576, "sm_110": 512}


def test_only_instinct_cards_have_wavefronts_of_64():
    assert {d.arch for d in architectures() if d.warp_size == 64} == {"gfx906", "gfx908", "gfx90a", "gfx942", "gfx950"}


def test_the_largest_block_fits_a_multiprocessor():
    for device in architectures():
        if not device.is_amd:
            assert device.shared_memory + device.reserved_per_block <= device.shared_per_multiprocessor


def test_an_architecture_presents_its_representative():
    assert [device.name for device in architectures()] == list(DATA["architectures"])
    ada = find_device("sm_89")
    assert (ada.label, ada.driver_name, ada.multiprocessors) == ("sm_89", "NVIDIA GeForce RTX 4090", 128)


def test_missing_nominal_values_come_from_the_representative():
    gb300, b300 = find_device("GB300"), find_device("B300")
    assert (gb300.driver_name, gb300.multiprocessors, gb300.memory) == (
        "NVIDIA GB300",
        b300.multiprocessors,
        b300.memory,
    )


def test_no_product_is_listed_twice():
    assert len(products()) == len(DATA["products"])


def test_every_fact_names_a_listed_source():
    cited = [[product["source"]] for product in DATA["products"]]
    cited += [limit["sources"] for arch in DATA["architectures"].values() for limit in arch["limits"].values()]
    assert all(cited)
    cited += [rate["sources"] for arch in DATA["architectures"].values() for rate in arch.get("rates", {}).values()]
    assert set().union(*cited) == set(DATA["sources"])


def test_the_manual_gives_the_catalogues_limits():
    page = (ROOT / "docs" / "devices.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `((?:sm_|gfx)\w+)` \| (.+?) \| ([\d,]+)", page, re.MULTILINE)
    assert rows == [(d.arch, d.name, f"{d.shared_memory:,}") for d in catalogue.representatives()]


def test_a_lookup_imports_nothing_heavy():
    code = "import sys; from shmemdoctor.devices import find_device; find_device('T4'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "triton", "rich", "typer"} & set(modules)


def test_an_architecture_with_no_listed_product_has_its_own_name_and_a_relatives_limits():
    found = [find_device(arch) for arch in ("gfx1032", "gfx1152", "gfx1153", "gfx1170")]
    assert [(one.arch, one.shared_memory, one.warp_size) for one in found] == [(one.name, 65536, 32) for one in found]
    assert {arch for archs in DATA["generations"].values() for arch in archs if arch.startswith("gfx")} <= {
        device.arch for device in (*architectures(), *catalogue.relatives())
    }


def test_a_gb200_has_more_multiprocessors_than_a_b200():
    assert [find_device(name).multiprocessors for name in ("B200", "GB200")] == [148, 152]


def test_a_script_is_told_the_opt_in_limit_apart_from_the_oversized_one():
    told = [attributes_of(find_device(name)) for name in ("VR200", "B200")]
    assert [(answers[97], answers[150]) for answers in told] == [(232448, 334848), (232448, None)]
