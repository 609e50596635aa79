"""From a config to the table, through the real pipeline. A small driver stands in for the engines that CI lacks."""

import dataclasses
import json
import shutil
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
from support import PRELUDE, ROOT, cli, state_of

import shmemdoctor
from shmemdoctor.engines import catalogue
from shmemdoctor.engines.precision import plain_bits, quantized_bits
from shmemdoctor.engines.transcripts import Transcripts
from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.report import FORMATS, View, render

pytestmark = pytest.mark.xdist_group("answers")
CONFIG = {"model_type": "toy", "num_hidden_layers": 61, "first_k_dense_replace": 9}
DRIVER = f"""{PRELUDE}
import argparse, json
from driving import *
parser = argparse.ArgumentParser(prog="toy")
for flag in ("folder", "--dtype", "-tp", "--api-key"):
    parser.add_argument(flag)
arguments, name = parser.parse_args(), torch.cuda.get_device_name()
layers = json.load(open(arguments.folder + "/config.json"))["num_hidden_layers"]
print("chatter", end="")
if "T4" in name:
    refuse("it has no bfloat16")
if "L4" in name:
    raise KeyError("lost")
if "V100" in name:
    raise SystemExit
if "A100" in name:  # a mixture of experts counts its tokens so
    assert torch.histc(torch.arange(4, device="cuda") // 2, 2, 0, 1).tolist() == [2, 2]
if "4090" in name:
    overflow()
if "H100" in name:
    unknown("a kernel is out of reach")
covered(f"{{layers}} layers in {{arguments.dtype}} on {{torch.cuda.device_count()}} GPUs")
skipped("images, which it cannot make")
"""


class Heard(shmemdoctor.Progress):
    def __init__(self):
        self.output = {}

    def printed(self, run, text):
        self.output[run] = text


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Returns a model's folder, while a toy is the only engine."""
    home = tmp_path_factory.mktemp("toy")
    (home / "with_vllm.py").write_text(DRIVER)
    shutil.copy(catalogue.DRIVERS / "driving.py", home)
    (folder := home / "my model").mkdir()
    (folder / "config.json").write_bytes(json.dumps(CONFIG, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalogue, "DRIVERS", home)
        patch.setattr(catalogue.Engine, "is_installed", property(lambda engine: engine.name == "vllm"))
        yield folder


@pytest.fixture(scope="module")
def checked(model):
    before, heard = state_of(model), Heard()
    flags, devices = ["-tp=2", "--api-key", "opensesame"], "a100,rtx4090,t4,l4,v100,h100"
    report = shmemdoctor.check(model=model, arguments=flags, dtype="fp16", devices=devices, progress=heard)
    assert state_of(model) == before
    return report, heard


def flat(report, format_name="text"):
    return " ".join(render(report, format_name, View()).split())


def test_each_gpu_gets_its_answer(checked):
    runs = checked[0].runs
    assert [run.answer for run in runs] == ["runs", "runs_healed", "does_not_run", *["not_known"] * 3]
    assert [run.verdict for run in runs] == ["fits", "fails", "fails", *["incomplete"] * 3]
    assert [run.has_failure for run in runs] == [False, True, True, False, False, False]
    assert [gap.code for run in runs for gap in run.gaps] == ["script-died", "not-covered", "not-covered"]
    assert runs[0].coverage.covered == ("10 layers in float16 on 2 GPUs",)


def test_the_table_has_the_reasons_and_the_command_for_the_real_model(checked, model):
    text = flat(checked[0])
    assert "A100 runs RTX 4090 runs with `run` (a) T4 does not run (b) L4 not known (c)" in text
    assert "(a) matmul needs 128 KiB, but RTX 4090 (sm_89) has 99 KiB (b) vLLM refuses it: it has no bfloat16" in text
    assert "checked on 10 of its 61 layers" in text
    assert f"on RTX 4090: shmemdoctor run -- vllm serve '{model}' --dtype float16 -tp=2 --api-key '***'" in text


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_tells_the_coverage_and_the_refusal(checked, format_name):
    text = flat(checked[0], format_name)
    assert all(part in text for part in ("10 layers in float16", "which it cannot make", "it has no bfloat16"))
    assert "opensesame" not in text
    if format_name == "junit":
        assert ElementTree.fromstring(text).get("failures") == "2"


def test_only_an_engine_that_dies_is_heard(checked, model):
    ((name, text),) = checked[1].output.items()
    assert name == f"{model} in vLLM on L4"
    assert "KeyError: 'lost'" in text


def test_a_saved_report_gives_the_same_table(checked, tmp_path):
    saved = render(checked[0], "json", View())
    jsonschema.validate(json.loads(saved), json.loads((ROOT / "docs/report.schema.json").read_text()))
    (tmp_path / "saved.json").write_text(saved)
    assert cli("report", tmp_path / "saved.json").out == render(checked[0], "text", View())


@pytest.mark.parametrize(("gibibytes", "is_told"), [(170, True), (150, False)])
def test_weights_beyond_the_memory_of_the_gpus_are_told(checked, gibibytes, is_told):
    run = checked[0].runs[0]
    run = dataclasses.replace(run, coverage=dataclasses.replace(run.coverage, weights=gibibytes << 30))
    text = flat(shmemdoctor.Report((run,)))
    assert ("A100 runs*" in text) == ("do not fit the memory of 2×A100 (80 GiB)" in text) == is_told


@pytest.mark.parametrize(("code", "answer"), [("tool-fault", "not_known"), ("child-process", "does_not_run")])
def test_a_refusal_that_the_check_may_have_caused_is_no_answer(checked, code, answer):
    run = dataclasses.replace(checked[0].runs[0], gaps=(shmemdoctor.Notice(code, "something"),))
    transcripts = Transcripts(shmemdoctor.Progress(), is_verbose=False)
    transcripts.printed(f"{run.subject} on A100", "refused: no driver\n")
    assert transcripts.concluded(run, run.coverage, None).answer == answer


def test_a_failure_whose_heal_was_cut_off_is_no_answer(checked):
    run = next(run for run in checked[0].runs if run.answer == "runs_healed")
    run = dataclasses.replace(run, launches=tuple(dataclasses.replace(one, heal=None) for one in run.launches))
    stopped = dataclasses.replace(run, gaps=(shmemdoctor.Notice("interrupted", "it was stopped"),))
    assert (run.answer, stopped.answer) == ("does_not_run", "not_known")
    assert "heals that" not in flat(shmemdoctor.Report((stopped,)))


def test_a_flag_that_the_engine_lacks_is_wrong_usage(model):
    with pytest.raises(ShmemdoctorError, match="vLLM does not take these flags: unrecognized arguments: --nope"):
        shmemdoctor.check(model=model / "config.json", arguments=["--nope"], devices="t4")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "has no config.json"),
        ({"config.json": "{"}, "config.json is not valid JSON"),
        ({"config.json": "[1]"}, "is not a model's config"),
        ({"config.json": '{"model_type": ["llama"]}'}, "'model_type' is not a name"),
        ({"q4.gguf": ""}, "has GGUF files"),
        ({"adapter_config.json": '{"base_model_name_or_path": "a/b c"}'}, "its base model: --model 'a/b c'"),
    ],
)
def test_a_folder_without_a_usable_config_is_refused(model, tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ShmemdoctorError, match=words):
        shmemdoctor.check(model=tmp_path, devices="t4")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"model": "./missing"}, "there is no folder or file './missing'"),
        ({"model": "a/b.gguf"}, "is a GGUF file"),
        ({"engines": "vlm"}, "did you mean vllm"),
        ({"engines": "sglang"}, "SGLang is not installed"),
        ({"arguments": ["--tp", "two"]}, "takes a number of GPUs, not 'two'"),
        ({"trust_remote_code": True, "sandbox": False}, "only in the sandbox"),
        ({"arguments": ["--trust-remote-code"], "sandbox": False}, "only in the sandbox"),
        ({"script": "train.py"}, "either a script, or a model"),
    ],
)
def test_wrong_usage_is_refused(model, given, words):
    with pytest.raises(ShmemdoctorError, match=words):
        shmemdoctor.check(**{"model": model, "devices": "t4", **given})


@pytest.mark.quick
@pytest.mark.parametrize(("installed", "words"), [(True, "say which one -tp is for"), (False, "this Python has none")])
def test_the_default_is_each_engine_that_is_installed(monkeypatch, installed, words):
    monkeypatch.setattr(catalogue.Engine, "is_installed", installed)
    with pytest.raises(ShmemdoctorError, match=words):
        catalogue.chosen_engines([], ["-tp", "2"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--model m train.py", "--model takes no script"),
        ("--model m -- python train.py", "--model takes no script"),
        ("--engine vllm train.py", "name one with --model"),
        ("--model m -o m/config.json", "would overwrite m/config.json"),
        ("--model ~/m -o m/config.json", "would overwrite m/config.json"),
        (f"--model /{'m' * 300}", "there is no folder or file"),
        ("--model m --write-patch m/config.json", "would overwrite m/config.json"),
        ("-d t4 google/gemma --dtype half", "shmemdoctor check -d t4 --model google/gemma --dtype half"),
        ("--engine nope google/gemma", "--engine takes"),  # so it was taken for a model
        ("--engine nope m", "--engine takes"),
        ("scripts/train.py", "there is no script scripts/train.py"),
        ("m/train", "there is no script m/train"),
    ],
)
def test_the_command_line_tells_a_model_from_a_script(tmp_path, monkeypatch, capsys, arguments, words):
    from shmemdoctor.cli import main

    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(catalogue.Engine, "is_installed", True)
    monkeypatch.setattr(sys, "argv", ["shmemdoctor", "check", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert words in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "gpus", "sharing"),
    [
        ("", 1, 1),
        ("-tp 2 --pipeline-parallel-size=2", 4, 4),
        ("--tensor_parallel_size 2 -dp 4", 8, 2),
        ("--tp-size 8 --dp-size 8 --enable-dp-attention", 8, 8),
        ("-dp 4 --enable-expert-parallel", 4, 4),
        ("--tp 2 --tp=4", 4, 4),
    ],
)
def test_parallelism_sets_the_number_of_gpus(flags, gpus, sharing):
    assert (catalogue.gpus_for(flags.split()), catalogue.gpus_for_one_copy(flags.split())) == (gpus, sharing)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "description", "bits"),
    [
        ("", None, None),
        ("", {"quant_method": "fp8", "fmt": "e4m3"}, 8),
        ("", {"quant_method": "mxfp4"}, 4),
        ("", {"quant_method": "gptq", "bits": 3}, 3),
        ("", {"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, 8),
        ("", {"groups": {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4}}}, 4),
        ("", {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}, 4),
        ("-q fp8", None, 8),
        ("--quantization=bitsandbytes", None, 4),
    ],
)
def test_the_bits_of_a_quantized_weight(flags, description, bits):
    assert quantized_bits(flags.split(), [description]) == bits


@pytest.mark.quick
def test_only_a_server_narrows_float32():
    assert [plain_bits([], {"dtype": "float32"}, narrows=narrows) for narrows in (True, False)] == [16, 32]
