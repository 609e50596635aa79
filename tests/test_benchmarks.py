import importlib
import json
import subprocess
import sys

import pytest
import torch
from support import ROOT, write_script


def test_the_stock_baseline_compiles_each_launch(tmp_path):
    """It is built from the probe's insides, so a change there can break it."""
    script = write_script(tmp_path, "x = torch.ones(8, device='cuda'); copied(x); copied(x, 16)")
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/baselines.py", "stock", script], capture_output=True, text=True
    )
    assert done.stdout.split() == ["2"], done.stderr


@pytest.mark.parametrize(
    ("spoil", "edited_tiles", "outcome"),
    [
        (lambda values: values.bfloat16().float(), [32, 32], "agrees with the healed original"),
        (lambda values: values.put(torch.tensor(-1), torch.tensor(9.0)), [32, 32], "DIFFERS from the healed original"),
        (
            lambda values: values.put(torch.tensor(0), torch.tensor(torch.nan)),
            [32, 32],
            "DIFFERS from the healed original",
        ),
        (lambda values: values * 1.02, [32, 32], "DIFFERS from the healed original"),
        (torch.clone, [32, 64], "NOT APPLIED"),
        (torch.clone, [16, 16], "NOT APPLIED"),
    ],
    ids=["rounded", "one element", "nan", "scaled", "one launch as written", "another tile"],
)
def test_an_edit_agrees_only_if_it_was_launched_and_its_results_are_close(
    tmp_path, monkeypatch, spoil, edited_tiles, outcome
):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    values = torch.randn(1024, 256, generator=torch.Generator().manual_seed(0))
    for side, tensor, tiles in (("original", values, [64, 64]), ("edited", spoil(values), edited_tiles)):
        made = [{"kernel": "k", "setting": {"TILE": n}, "is_edited": n != 64, "is_healed": n == 64} for n in tiles]
        (tmp_path / f"{side}-2.json").write_text(json.dumps({"launches": made}))
        torch.save([tensor], tmp_path / f"{side}-2.pt")
    failing = [{"kernel": "k", "recommended": None, "closest": {"setting": {"TILE": 32}, "changed_from": {"TILE": 64}}}]

    ((found, _),) = importlib.import_module("fix_results").judge(failing, failing, tmp_path, "2", 2**-7)

    assert found == outcome
