"""Work that several compiles share is done once, and every figure stays that of a compile of its own."""

import json

import pytest
from support import Batch

pytestmark = pytest.mark.each_triton
DEVICES = ("h100", "t4", "mi300x")
# Forks take part, so what happens is noted in a file.
STAGES = """
    import json, tempfile
    from shmemdoctor.languages.triton import capture, compilation

    def config(stages, warps=4):
        with capture.muted():
            options = dict(BM=64, BN=64, BK=32, num_stages=stages, num_warps=warps)
            return matmul.run(*operands(), grid=(1,), warmup=True, **options).compilation

    def note(value):
        with open(log, "a") as file:
            print(json.dumps(value), file=file)

    def noted():
        with open(log) as file:
            values = list(map(json.loads, file))
        os.remove(log)
        return values

    def measure(one, goal, folder):
        return repr(one.measure(goal, folder))

    def front_end(*arguments, **options):
        note("front end")
        return make_ir(*arguments, **options)

    together, alone, empty = (tempfile.mkdtemp() for _ in range(3))
    log = os.path.join(together, "log")
    family = [config(stages) for stages in (3, 1, 2)]
    source = type(family[0].request.source)
    make_ir, source.make_ir = source.make_ir, front_end
    found = {"families": [one.family for one in (*family, config(3, warps=8))]}
    family[0].allocate_family(family, together, lambda one, footprint: note([family.index(one), repr(footprint)]))
    found["together"] = noted()
    found["alone"] = [measure(one, "allocation", alone) for one in family]
    noted()
    found["resumed"] = [measure(family[2], "binary", folder) for folder in (together, alone)]
    found["whole"] = measure(family[2], "binary", empty)
    found["binaries"] = noted()
    for name in os.listdir(alone):
        os.truncate(os.path.join(alone, name), 100)
    found["damaged"] = measure(family[2], "binary", alone)
    print("FOUND", json.dumps(found))
"""
TUNED = """
    configs = [tile(64, 64, k, stages) for k in (32, 64) for stages in (1, 2, 3)]
    configs += [tile(64, 64, 24, stages) for stages in {broken}]
    triton.autotune(configs, key=[])(matmul)[tiles](*operands())
"""


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    devices = {name: name for name in DEVICES}
    batch = Batch(
        tmp_path_factory.mktemp("reuse"), dict.fromkeys(DEVICES, STAGES), devices=devices, thoroughness="capture"
    )
    return {name: json.loads(output.partition("FOUND ")[2] or repr(output)) for name, output in batch.output.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_a_family_has_one_front_end_and_each_its_own_figures(stages, device):
    found = stages[device]
    *family, other_warps = found["families"]
    assert len(set(family)) == 1
    assert other_warps not in family
    first, *told = found["together"]
    assert first == "front end"
    assert [footprint for _, footprint in sorted(told)] == found["alone"]
    assert device != "h100" or len(set(found["alone"])) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_binary_goes_on_from_its_allocation(stages, device):
    found = stages[device]
    assert "measured='binary'" in found["whole"]
    assert found["resumed"] == [found["whole"]] * 2
    assert found["binaries"] == ["front end"]
    assert found["damaged"] == found["whole"]


def test_families_change_no_config_of_a_report(tmp_path, monkeypatch):
    scripts = {"sound": TUNED.format(broken=()), "broken": TUNED.format(broken=(2, 3))}

    def configs(jobs):
        monkeypatch.setenv("SHMEMDOCTOR_CACHE_DIR", str(tmp_path / f"cache-{jobs}"))
        monkeypatch.setattr("shmemdoctor.checking.machine.usable_jobs", lambda _: jobs)
        batch = Batch(tmp_path, scripts)
        return {name: (batch[name].verdict, batch[name].launches[0].configs) for name in scripts}

    together, alone = configs(1), configs(4)  # with more cores than families, each config is compiled alone
    assert together == alone
    assert [verdict for verdict, _ in together.values()] == ["fits", "broken"]
