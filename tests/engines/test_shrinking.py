"""A config keeps every width, and a layer of every kind."""

import copy
import json

import pytest
from support import ROOT

from shmemdoctor.engines.drivers.shrinking import layers_in, shrunk

pytestmark = pytest.mark.quick
N = "num_hidden_layers"
S, F = "sliding_attention", "full_attention"


def unquantized(*names):
    return {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": list(names)}}


# Each has a config, and all that changes in it.
CONFIGS = {
    "alike": ({N: 80, "max_window_layers": 70, "use_sliding_window": False}, {N: 2}),
    "other names": ({"n_layer": 12, "n_head": 12}, {"n_layer": 2}),
    "two stacks": ({"num_layers": 24, "num_decoder_layers": 6}, {"num_layers": 2, "num_decoder_layers": 2}),
    "already small": ({N: 1}, {}),
    "no count": ({"hidden_size": 8}, {}),
    "list": ({N: 12, "layer_types": [S, S, F] * 4}, {N: 3, "layer_types": [S, S, F]}),
    "list alone": ({"layers_block_type": list("aabab")}, {"layers_block_type": list("aab")}),
    "unknown list": ({N: 8, "ratios": [4, 4, 4, 4, 128, 4, 128, 4]}, {N: 5, "ratios": [4, 4, 4, 4, 128]}),
    "two lists": (
        {N: 8, "layer_types": [S, F] * 4, "moe_layer_freq": [0, 0, 0, 1, 1, 1, 1, 1]},
        {N: 5, "layer_types": [S, F, S, F, S], "moe_layer_freq": [0, 0, 0, 1, 1]},
    ),
    "list with next-token layers": (
        {N: 6, "num_nextn_predict_layers": 1, "ratios": [4, 4, 4, 4, 4, 4, 0]},
        {N: 2, "ratios": [4, 4, 0]},
    ),
    "lists of other things": ({N: 3, "eos_token_id": [1, 2, 3], "rope_scaling": {"long_factor": [1, 2, 3]}}, {N: 2}),
    "sizes by layer": ({N: 6, "head_size": [64, 64, 64, 512, 64, 64]}, {N: 4, "head_size": [64, 64, 64, 512]}),
    "sizes of a patch": ({N: 3, "patch_size": [2, 14, 14]}, {N: 2}),
    "a text for a number": ({N: 4, "num_kv_shared_layers": "2", "layer_types": [S, F] * 2}, {}),
    "pattern": ({N: 9, "hybrid_override_pattern": "M-M*-M-M*"}, {N: 4, "hybrid_override_pattern": "M-M*"}),
    "short pattern": ({N: 64, "sliding_window_pattern": "LLLG"}, {N: 5}),
    "period": ({N: 62, "sliding_window_pattern": 6}, {N: 7}),
    "threshold": ({N: 61, "first_k_dense_replace": 3, "moe_layer_freq": 1}, {N: 4}),
    "period past a threshold": ({N: 61, "first_k_dense_replace": 3, "moe_layer_freq": 2}, {N: 5}),
    "late windows": ({N: 32, "max_window_layers": 20, "use_sliding_window": True}, {N: 21}),
    "offsets": ({N: 32, "attn_layer_period": 8, "attn_layer_offset": 4, "expert_layer_period": 2}, {N: 9}),
    "end": ({N: 28, "moe_layer_start_index": 1, "moe_layer_end_index": 27}, {N: 2}),
    "indices": ({N: 32, "attn_layer_indices": [9, 18, 27]}, {N: 10, "attn_layer_indices": [9]}),
    "every index": ({N: 4, "moe_layers": [0, 1, 2, 3]}, {N: 2, "moe_layers": [0, 1]}),
    "indices as text": ({N: 8, "moe_layers_enum": "3,4,5,6"}, {N: 4, "moe_layers_enum": "3"}),
    "indices from one": (
        {N: 7, "linear_attn_config": {"kda_layers": [1, 2, 3, 5, 6], "full_attn_layers": [4, 7], "head_dim": 128}},
        {N: 4, "linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "head_dim": 128}},
    ),
    "overrides": (
        {N: 12, "per_layer_config": {"05": {"head_dim": 512}, "11": {"head_dim": 512}}},
        {N: 6, "per_layer_config": {"5": {"head_dim": 512}}},
    ),
    "shared keys and values": (
        {N: 18, "num_kv_shared_layers": 9, "layer_types": [S, S, F] * 6},
        {N: 5, "num_kv_shared_layers": 2, "layer_types": [S, S, F, S, F]},
    ),
    "shared, of kinds that are not told": ({N: 18, "num_kv_shared_layers": 9}, {}),
    "each layer left out alike": ({N: 9, **unquantized(*(f"model.layers.{n}.mlp.gate" for n in range(9)))}, {N: 2}),
    "one layer left out": ({N: 9, **unquantized("model.layers.5.self_attn", "lm_head")}, {N: 6}),
    "left out by a pattern": ({N: 9, **unquantized(r"re:model\.layers\.[0-3]\..*")}, {N: 5}),
    "a tower left out": ({N: 9, **unquantized("visual.blocks.7.attn")}, {N: 2}),
    "bits by layer": ({N: 9, "quantization_config": {"bits": 4, "dynamic": {r"+:.*\.6\..*": {"bits": 8}}}}, {N: 7}),
    "nested": (
        {"text_config": {N: 34}, "vision_config": {N: 27}, "vision_feature_layer": -3},
        {"text_config": {N: 2}, "vision_config": {N: 4}},
    ),
    "outputs that are joined": (
        {"text_config": {N: 36}, "vision_config": {"depth": 27, "deepstack_visual_indexes": [8, 16, 24]}},
        {"text_config": {N: 4}, "vision_config": {"depth": 25, "deepstack_visual_indexes": [8, 16, 24]}},
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_only_the_depth_changes(name):
    config, changes = CONFIGS[name]
    before = copy.deepcopy(config)
    assert shrunk(config, 2) == {**config, **changes}
    assert config == before


def test_another_file_may_say_which_layers_are_quantized():
    assert shrunk({N: 9}, 2, [{"quantization": {"exclude_modules": ["model.layers.4*"]}}]) == {N: 5}


@pytest.mark.parametrize(("name", "layers"), [("hybrid", 5), ("moe-fp8", 2), ("mla", 4)])
def test_models_of_real_size_become_a_few_layers(name, layers):
    config = json.loads((ROOT / "benchmarks/models" / name / "config.json").read_text())
    assert shrunk(config, 2) == {**config, N: layers}
    assert layers_in(shrunk(config, 8)) == 8
