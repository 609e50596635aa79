"""The requests that a serving engine is sent, and which of its errors are refusals."""

import importlib

import pytest

from shmemdoctor.engines.catalogue import DRIVERS


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.syspath_prepend(DRIVERS)
    return importlib.import_module("traffic")


@pytest.mark.parametrize(("context", "step"), [(512, 2048), (1024, 8192), (262144, 2048)])
def test_every_prompt_fits_the_model_and_the_steps_reach_the_engines_limit(traffic, context, step):
    short, prefills, long, batches = (wave.batches for wave in traffic.waves(1024, context, step))
    prompts = [prompt for wave in (short, prefills, long, batches) for batch in wave for prompt in batch]
    assert all(0 < len(prompt) + traffic.NEW_TOKENS < context and max(prompt) < 1024 for prompt in prompts)
    assert max(sum(map(len, batch)) for batch in prefills) == step
    assert (len(long[0][0]) > step) == (context > step)
    assert len({tuple(prompt[:2]) for prompt in prompts}) == len(prompts) - 1  # one shares its start


@pytest.mark.parametrize(
    ("line", "is_refusal"),
    [
        ("raise ValueError('Bfloat16 is only supported on GPUs with compute capability of at least 8.0')", True),
        ("assert False, 'Total number of attention heads must be divisible by 3'", True),
        ("raise RuntimeError('Unable to allocate a distinct stream')", False),
        ("raise RuntimeError('nvcc is required')", False),
        ("int('an unsupported text')", False),
    ],
)
def test_only_an_error_that_the_engine_raises_over_a_limit_is_a_refusal(traffic, tmp_path, capsys, line, is_refusal):
    (engine := tmp_path / "engine.py").write_text(line)
    with pytest.raises(SystemExit if is_refusal else Exception), traffic.telling_of_refusal("triton"):
        exec(compile(line, engine, "exec"))
    assert ("refused: " in capsys.readouterr().out) == is_refusal
