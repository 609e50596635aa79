"""Real models through the real transformers, and their configs from a Hub that the tests serve."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from support import ROOT, cli, state_of

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("transformers")]
MODELS = ROOT / "benchmarks/models"
TINY = {"num_hidden_layers": 9, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 256}
OWN_CODE = """
import os, transformers
open(os.environ["WITNESS"], "w").close()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""
OWN = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, **TINY}
REPOSITORIES = {
    # Only its class knows that every sixth layer has full attention.
    "org/gemma": {"config.json": json.dumps({"model_type": "gemma3_text", "num_hidden_layers": 34}), "own.py": ""},
    "org/own": {"config.json": json.dumps(OWN), "own.py": OWN_CODE},
    "org/gated": {"config.json": ""},
    "org/gguf": {"q4.gguf": ""},
    "org/lora": {"adapter_config.json": '{"base_model_name_or_path": "org/gemma"}'},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, (verb, revision, file) = "/".join(parts[:2]), [*parts[2:], "", "", ""][:3]
        files = REPOSITORIES.get(name)
        if files is None:
            self.answer(404, error="RepoNotFound")
        elif revision not in ("main", "v2"):
            self.answer(404, error="RevisionNotFound")
        elif verb == "tree":
            listed = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in (*files, "model.safetensors")]
            self.answer(200, json.dumps(listed))
        elif name == "org/gated":
            self.answer(403, error="GatedRepo")
        else:
            self.server.asked.add((name, revision, file))
            self.answer(200, files[file])

    do_HEAD = do_GET

    def answer(self, status, text="", error=""):
        digest = hashlib.sha1(text.encode()).hexdigest()
        self.send_response(status)
        headers = {"Content-Length": len(text), "ETag": digest, "X-Repo-Commit": "c" * 40, "X-Error-Code": error}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode() if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def installed(folder, *requirements):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *requirements], check=True)
    return folder


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("library"), "--no-compile", "transformers==5.27.1")


@pytest.fixture(scope="module")
def with_kernels(library, tmp_path_factory):
    others = ("--no-deps", "accelerate==1.16.0", "fla-core==0.6.2", "einops", "liger-kernel==0.8.7")
    return f"{library}{os.pathsep}{installed(tmp_path_factory.mktemp('kernels'), *others)}"


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


@pytest.fixture
def check(library, hub, tmp_path):
    def checked(*arguments, **changes):
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path / "hf"}
        variables |= {"PYTHONPATH": library, "USE_HUB_KERNELS": "0", "WITNESS": tmp_path / "witness", **changes}
        return cli("check", "--format", "json", *arguments, cwd=tmp_path, **variables)

    return checked


def test_a_name_gets_its_answer_from_the_config_alone(check, hub):
    result = check("-d", "t4", "org/gemma@v2", "--", "--inference-only")
    (run,) = result.json["runs"]
    assert (result.code, run["answer"], run["gaps"], result.err) == (0, "runs", [], "")
    assert (run["coverage"]["layers"], run["coverage"]["kept_layers"]) == (34, 6)
    assert 12.0e9 < run["coverage"]["weights"] < 13.5e9  # 3.25 billion in float32
    assert len(run["coverage"]["covered"]) == 4
    assert hub.asked == {("org/gemma", "v2", "config.json")}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/unknown", "no such model on the Hub"),
        ("org/gated", "org/gated is gated"),
        ("org/gemma@v9", "has no revision 'v9'"),
        ("org/gguf", "has GGUF files"),
        ("org/lora", "check its base model: --model org/gemma"),
    ],
)
def test_a_name_without_a_config_is_refused(check, name, words):
    result = check("--model", name)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert words in result.err


@pytest.mark.exhaustive
def test_own_code_runs_only_when_asked_to_and_only_in_the_sandbox(check, hub, tmp_path):
    assert "HF_HUB_OFFLINE is set" in check("--model", "org/own", HF_HUB_OFFLINE=1).err
    for is_offline in (0, 1):  # the second finds the cache
        refused = check("-d", "t4", "--model", "org/own", HF_HUB_OFFLINE=is_offline)
        assert refused.code == 2
        assert "no code for the architecture own: add --trust-remote-code" in refused.err
    assert {file for *_, file in hub.asked} == {"config.json"}
    (run,) = check("-d", "t4", "--model", "org/own", "--trust-remote-code").json["runs"]
    assert (run["answer"], run["coverage"]["kept_layers"]) == ("runs", 2)
    assert not (tmp_path / "witness").exists()
    assert not (tmp_path / "hf/modules").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kernel"), [("hybrid", "chunk_bwd_kernel_dqkwg"), ("moe-fp8", "_moe_bwd_dW1_kernel"), ("mla", "_rms_norm")]
)
def test_a_model_of_real_size_gets_a_verdict_in_one_start(check, with_kernels, name, kernel):
    before = state_of(MODELS)
    result = check("-d", "t4", "--quick", "--model", MODELS / name, PYTHONPATH=with_kernels)
    (run,) = result.json["runs"]
    assert (run["gaps"], result.err, state_of(MODELS)) == ([], "", before)
    assert any(launch["kernel"].startswith(kernel) for launch in run["launches"])
    assert run["coverage"]["weights"] > run["coverage"]["gpu_memory"]


@pytest.mark.exhaustive
def test_a_kernel_that_is_out_of_reach_is_no_pass(check, with_kernels):
    result = check("-d", "rtx4090", "--model", MODELS / "moe-fp8", PYTHONPATH=with_kernels)
    assert (result.code, result.json["runs"][0]["answer"]) == (3, "not_known")


EVERY_CLASS = """
import json, pathlib, re, sys, torch, transformers
from shrinking import layers_in, shrunk
from survey import build, least_depth

def layers_of(model):
    lists = (one for one in model.modules() if isinstance(one, torch.nn.ModuleList))
    parts = ([(type(part).__name__, *(tuple(p.shape) for p in part.parameters(False))) for part in layer.modules()] for one in lists for layer in one)
    return set(map(frozenset, parts))

path, results = pathlib.Path("config.json"), {}
for name, config_class in transformers.CONFIG_MAPPING.items():
    try:
        config = json.loads(config_class().to_json_string(use_diff=False))
        path.write_text(json.dumps(config))
        whole = build(".", trusts_code=False)
    except Exception:  # it is a part of a model, has no usable defaults, or needs another package
        continue
    depth = least_depth(".", whole, trusts_code=False)
    config = shrunk(config, depth) if depth else config
    path.write_text(json.dumps(config))
    results[name] = layers_of(build(".", trusts_code=False)) >= layers_of(whole), layers_in(config)
pathlib.Path("results.json").write_text(json.dumps(results))
"""


@pytest.mark.exhaustive
def test_no_class_of_config_loses_a_kind_of_layer(library, tmp_path):
    paths = f"{library}{os.pathsep}{ROOT / 'shmemdoctor/engines/drivers'}"
    variables = {**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", EVERY_CLASS], cwd=tmp_path, env=variables, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) > 500
    assert [name for name, (is_whole, _) in results.items() if not is_whole] == []
    assert sum(layers > 12 for _, layers in results.values()) < len(results) / 20
