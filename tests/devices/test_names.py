from dataclasses import replace

import pytest

from shmemdoctor.devices import COMMON, architectures, catalogue, find_device, products, resolve_devices
from shmemdoctor.errors import UnknownDeviceError

pytestmark = pytest.mark.quick
SPELLINGS = {
    "RTX 4090": "4090|rtx4090|RTX 4090 D|4090D|NVIDIA GeForce RTX 4090|4090 Laptop GPU|geforcertx4090|RTX™ 4090 24 GB",
    "RTX 5090": "NVIDIA GeForce RTX 5090 D v2|RTX 5090 Blackwell",
    "RTX 3090 Ti": "3090ti|rtx_3090_ti",
    "RTX 4060 Ti": "rtx4060ti16gb",
    "RTX 4070 Ti SUPER": "RTX 4070 Ti SUPER|4070tisuper",
    "RTX 2070": "GeForce RTX 2070 with Max-Q Design",
    "A100": "NVIDIA A100-SXM4-80GB|A100 80GB PCIe|a100-40gb|a100_80g|a100-80|8xA100|GRID A100D-40C"
    "|NVIDIA A100-SXM4-40GB MIG 1g.5gb|A100 MIG 1c.3g.20gb|a100_1g.10gb|GPU 0: NVIDIA A100 (UUID: GPU-5ada-1)",
    "A10": "a10|NVIDIA A10-24Q|A10 24G",
    "A10G": "NVIDIA A10G|a10g 24gb",
    "T4": "Tesla T4|nvidia-tesla-t4|T4 x2|T4 (sm_75)",
    "V100": "Tesla V100-SXM2-16GB|Tesla V100S-PCIE-32GB|Tesla V100-SXM2-32GB-LS",
    "H100": "NVIDIA H100 80GB HBM3|H100 NVL|h100pcie|NVIDIA_H100_80GB_HBM3|H100 80GB HBM3 MIG 1g.10gb+me",
    "H20": "NVIDIA H20-3e|h20",
    "H200": "NVIDIA H200 NVL|H200-141GB",
    "GH200": "NVIDIA GH200 480GB|NVIDIA GH200 144G HBM3e",
    "GB200": "GB200 NVL72",
    "L4": "NVIDIA L4",
    "L40S": "l40s|NVIDIA L40S-48Q",
    "RTX A6000": "A6000|Quadro RTX A6000",
    "RTX A4000": "RTX A4000",
    "RTX 4000 Ada": "RTX 4000 Ada|NVIDIA RTX 4000 SFF Ada Generation",
    "RTX PRO 4000 Blackwell": "RTX PRO 4000",
    "RTX 6000 Ada": "NVIDIA RTX 6000 Ada Generation|6000ada|RTX 6000 Ada Lovelace",
    "RTX PRO 6000 Blackwell": "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition|rtx 6000 pro|RTX 6000 Blackwell",
    "Quadro RTX 8000": "RTX 8000",
    "Jetson Orin": "Orin (nvgpu)|NVIDIA Jetson AGX Orin Developer Kit",
    "MI300X": "AMD Instinct MI300X OAM|AMD Instinct MI300X VF|mi-300x|MI300X (gfx942)",
    "MI250": "AMD Instinct MI250",
    "MI250X": "AMD Instinct MI250X / MI250|MI250X 128GB",
    "RX 7900 XTX": "AMD Radeon RX 7900 XTX|7900xtx|AMD Radeon(TM) RX 7900 XTX",
    "RX 7900 XT": "7900 xt",
    "sm_89": "sm_89|sm89|8.9|compute_89|8.9+PTX|Ada Lovelace",
    "sm_90": "SM_90a|9.0a|Hopper",
    "sm_100": "sm_100f|10.0",
    "sm_110": "sm_101",
    "gfx90a": "gfx90a:sramecc+:xnack-|CDNA 2",
    "gfx942": "GFX942|AMD Instinct MI300",
}


def refusal(name):
    with pytest.raises(UnknownDeviceError) as caught:
        find_device(name)
    return str(caught.value)


def no_gpu():
    return []


@pytest.mark.parametrize(
    ("name", "expected"), [(name, expected) for expected, names in SPELLINGS.items() for name in names.split("|")]
)
def test_spellings(name, expected):
    assert find_device(name).name == expected


def test_every_device_is_found_by_each_of_its_names():
    for device in (*products(), *architectures()):
        for name in (device.name, device.label, device.name.replace(" ", "").lower(), *catalogue.aliases(device)):
            assert replace(find_device(name), driver_name=device.driver_name) == device
        # Some products share a driver name, so that only has to give the right limits.
        assert find_device(device.driver_name).arch == device.arch


@pytest.mark.parametrize(
    "name",
    [
        *("T400", "T4000", "T40", "L400", "H2000", "A10 0", "B20", "RTX 4090 Ti", "RTX 409", "RTX 2050", "RX 7500 XT"),
        *("RTX 5000", "RTX 4000", "RTX 5500", "RTX 50", "RTX 3050 A Laptop GPU", "Jetson Nano", "GTX TITAN X"),
        *("AMD A10", "Apple A16", "Intel Arc A40", "GeForce 6800", "RTX A6000 Ada", "A100 Hopper", "T4 (sm_80)"),
        *("sm_999", "sm_8", "1.20", "89", "gfx9999", "RDNA 3", "CDNA 9", "AMD Hopper", "NVIDIA", "AMD Radeon Graphics"),
        *("A100 H100", "80GB", "", " ", "?", "显卡", "foo\nbar"),
    ],
)
def test_doubtful_names_are_refused_in_one_line(name):
    assert len(refusal(name).splitlines()) == 1


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("RTX 6000", ["Quadro RTX 6000", "RTX A6000", "RTX 6000 Ada", "RTX PRO 6000 Blackwell"]),
        ("Blackwell", ["B200 (sm_100)", "B300", "Jetson Thor", "RTX 5090 (sm_120)", "GB10"]),
        ("NVIDIA Ampere", ["sm_80", "sm_86", "sm_87"]),
        ("Jetson", ["Xavier", "Orin", "Thor"]),
        ("rtx4091", ["RTX 4090"]),
        ("sm_999", ["sm_90"]),
        ("comon", ["common"]),
    ],
)
def test_a_refusal_offers_candidates(name, offered):
    message = refusal(name)
    assert [candidate for candidate in offered if candidate not in message] == []


def test_values_are_split_and_deduplicated_in_order():
    devices = resolve_devices(["h100, 4090", "NVIDIA GeForce RTX 4090", "sm_89,Common"], no_gpu)
    rest = [name for name in COMMON if name not in ("H100", "RTX 4090")]
    assert [device.name for device in devices] == ["H100", "RTX 4090", "sm_89", *rest]


def test_all_is_one_product_for_each_architecture():
    devices = resolve_devices(["all"], no_gpu)
    assert [device.arch for device in devices] == [device.arch for device in architectures()]
    assert set(devices) <= set(products())


@pytest.mark.parametrize("spec", ["local,h100", "h100,local"])
def test_a_local_gpu_replaces_its_catalogue_record(spec):
    real = replace(find_device("H100"), multiprocessors=114)
    assert resolve_devices([spec], lambda: [real, real]) == (real,)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("h100", "NVIDIA H100 80GB HBM3"),
        ("H100_PCIe", "NVIDIA H100 PCIe"),
        ("H20-3e", "NVIDIA H20-3e"),
        ("A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB"),
        ("NVIDIA RTX 4090", "NVIDIA GeForce RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA GeForce RTX 4090 Laptop GPU"),
        ("AMD Instinct MI325 OAM", "AMD Instinct MI325 OAM"),
        ("NVIDIA TITAN X (Pascal)", "NVIDIA TITAN X (Pascal)"),
    ],
)
def test_a_script_sees_the_name_of_the_variant(name, shown):
    assert find_device(name).driver_name == shown


def test_two_variants_of_a_product_are_both_checked():
    assert [device.name for device in resolve_devices(["h100,h100-pcie,H100"], list)] == ["H100", "NVIDIA H100 PCIe"]


def test_local_is_not_probed_unless_asked_for():
    assert len(resolve_devices(["t4"], lambda: pytest.fail("probed"))) == 1


@pytest.mark.parametrize(("spec", "reason"), [("local", "no GPU was found"), ("t4,", "empty"), ("", "empty")])
def test_values_that_name_nothing_are_errors(spec, reason):
    with pytest.raises(UnknownDeviceError, match=reason):
        resolve_devices([spec], no_gpu)
