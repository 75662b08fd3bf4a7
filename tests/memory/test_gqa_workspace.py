"""Exact sizes, validation and budgets."""

import json

import pytest
from support.paths import shared

from floorline.errors import InputError
from floorline.memory import gqa_workspace

A100 = {"sm": (8, 0), "multiprocessors": 108}
SMALL = {"B": 2, "S": 3, "N": 4, "K": 2, "H": 64, "C": 5}
INT8 = {"cache_bytes": 1, "bits": 8, "k_quant": "PER_TENSOR", "v_quant": "per_tensor"}


@pytest.mark.parametrize("with_defaults", [False, True])
def test_every_golden_case_matches_to_the_byte(with_defaults):
    golden = json.loads(shared("golden/gqa-workspace.json").read_text())
    assert golden["cases"]
    for case in golden["cases"]:
        config = (golden["defaults"] if with_defaults else {}) | case["config"]
        result = gqa_workspace(device=case["device"], **config)
        expected = dict(case["expected"])
        if expected["status"] != "ok":
            assert result.total_bytes is None and result.reason, case["name"]
        if expected["status"] == "error":
            assert result.status != "ok", case["name"]
            del expected["status"]
        assert {key: getattr(result, key) for key in expected} == expected, case["name"]


# Q is 2*2*3*4*64 = 3,072 bytes and K half that. The 24 bytes of lengths are padded to 256 when something follows.
@pytest.mark.parametrize(
    ("route", "options", "preparation", "backend"),
    [
        ("unfused", {}, 24, 2 * 3072 + 2 * 512),
        ("unfused", {"qk_norm": True}, 256 + 3072, 2 * 3072 + 2 * 512),
        ("mea", {"packed": True}, 256 + 3072 + 2 * 1536, 2 * 5120),
        ("mea", {"rotary": True}, 256 + 3072 + 1536, 2 * 5120),
        ("mea", {"windowed": True}, 2 * 4096 + 48, 2 * 8192),
        ("flash", {"separate_past_capacity": 5}, 2560 + 24, 96),
        ("flash", {**INT8, "first_prompt": True}, 256 + 3072 + 2 * 1536, 96),
        ("flash", INT8, 256 + 3072 + 2 * 2560 + 256, 96),
        ("flash_fast_decode", {"S": 1, "rotary": True}, 0, 32),
        ("xqa", {"S": 1}, 24, 128 + 1024 + 4 * 1024),
        ("xqa", {"S": 1, "head_sink": "dynamic", "windowed": True}, 5120 + 48, 128 + 1024 + 4 * 1024 + 256),
    ],
)
def test_sizes_worked_out_region_by_region(route, options, preparation, backend):
    result = gqa_workspace("route", device="A100", route=route, **SMALL | options)
    assert (result.preparation_bytes, result.backend_bytes) == (preparation, backend)
    assert result.total_bytes == -(-preparation // 256) * 256 + backend


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"B": 0}, "invalid", "B must"),
        ({"T": 2**31}, "invalid", "T must"),
        ({"S": "many"}, "invalid", "S: "),
        ({"K": 3}, "invalid", "not a multiple of 3"),
        ({"H": 60}, "invalid", "multiple of 8"),
        ({"W": 0}, "invalid", "W must"),
        ({"bits": 8}, "invalid", "1-byte"),
        ({"C": 2**31 - 2, "windowed": True}, "invalid", "C + S"),
        ({"windowed": True, "separate_past_capacity": 4}, "invalid", "separate past"),
        ({"route": "flash2"}, "invalid", "route: "),
        ({"route": "xqa"}, "invalid", "one token"),
        ({"route": "flash_fast_decode", "qk_norm": True}, "invalid", "QK-norm"),
        ({"route": "flash", "device": None}, "invalid", "device"),
        ({"device": {"sm": (8, 0), "multiprocessors": 0}}, "invalid", "device.multiprocessors"),
        ({"B": 2**20, "S": 2**20, "T": 2**20}, "overflow", "64 bits"),
        ({"route": "cudnn"}, "unavailable", "cuDNN"),
        ({"route": "flash", "device": "T4"}, "unavailable", "SM 8.0"),
        ({"route": "flash", "H": 264}, "unavailable", "at most 256"),
        ({"route": "xqa", "S": 1, "N": 6}, "unavailable", "group of 3"),
        ({"route": "xqa", "S": 1, "B": 65536}, "unavailable", "65535"),
        ({"route": "mea", **INT8}, "unavailable", "quantised"),
        ({"head_sink": "dynamic"}, "unavailable", "sink"),
    ],
)
def test_a_failure_is_returned_with_its_cause_and_no_size(options, status, cause):
    result = gqa_workspace("route", **{"route": "unfused", "device": A100} | SMALL | options)
    assert (result.status, result.total_bytes, result.preparation_bytes) == (status, None, None)
    assert cause in result.reason


def test_a_misspelt_call_raises():
    with pytest.raises(InputError, match="choose one of route"):
        gqa_workspace("routes")
    with pytest.raises(InputError, match="did you mean 'rotary'"):
        gqa_workspace("route", route="mea", rotory=True, **SMALL)
    with pytest.raises(InputError, match="no keyword 'rotary'"):
        windowed_node(rotary=True)
    with pytest.raises(InputError, match="unknown GPU"):
        gqa_workspace("route", route="mea", device="H1000", **SMALL)


def windowed_node(kind="node", attributes=None, shapes=None, without=(), **options):
    past = [3, 2, 128, 64]
    inputs = {"query": [3, 5, 512], "key": [3, 5, 128], "value": [3, 5, 128], "past_key": past, "past_value": past}
    inputs |= {"seqlens_k": [3], "total_sequence_length": []} | (shapes or {})
    base = {"num_heads": 8, "kv_num_heads": 2, "local_window_size": 128, "sliding_window_cache": 1}
    return gqa_workspace(
        kind,
        attributes=base | (attributes or {}),
        shapes={name: shape for name, shape in inputs.items() if name not in without},
        **{"device": A100} | options,
    )


def quantised(scale, bits=8, kind="PER_CHANNEL", **shapes):
    return {
        "attributes": {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind.lower()},
        "cache_dtype": "int8",
        "shapes": {"k_scale": scale, "v_scale": scale, **shapes},
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "float32"}, "float16 or bfloat16"),
        ({"cache_dtype": "int8"}, "2-byte"),
        ({"attributes": {"num_heads": None}}, "num_heads"),
        ({"attributes": {"kv_num_heads": 0}}, "positive"),
        ({"attributes": {"kv_num_heads": 3}}, "multiple"),
        ({"attributes": {"causal": 0}}, "causal"),
        ({"attributes": {"local_window_size": -1}}, "local_window_size"),
        ({"attributes": {"sliding_window_cache": 2}}, "not windowed"),
        ({"attributes": {"softcap": float("nan")}}, "finite"),
        ({"attributes": {"k_quant_type": "per_row"}}, "PER_ROW"),
        ({"attributes": {"k_quant_type": "PER_TENSOR"}}, "only one"),
        ({"attributes": {"kv_cache_bit_width": 8}}, "width of 0"),
        ({"attributes": {"do_rotary": 1}}, "needs cos_cache"),
        ({"attributes": {"smooth_softmax": 1}, "enabled": ["xqa"]}, "no route"),
        ({"without": ["seqlens_k"]}, "absent"),
        ({"without": ["value"]}, "together"),
        ({"without": ["past_key", "past_value"]}, "needs past_key"),
        ({"shapes": {"query": None}}, "unknown"),
        ({"shapes": {"key": [3, 128]}}, "3 dimensions"),
        ({"shapes": {"key": [3, 0, 128]}}, "not positive"),
        ({"shapes": {"key": [3, 5, 14]}}, "below 8"),
        ({"shapes": {"query": [3, 2**31, 512], "key": [3, 2**31, 128], "value": [3, 2**31, 128]}}, "S must"),
        ({"shapes": {"past_key": [3, 1, 128, 64]}}, "fewer than 2"),
        ({"shapes": {"past_key": [3, 2, 64, 64]}}, "differ in capacity"),
        ({"attributes": {"local_window_size": 64}}, "must equal"),
        ({"shapes": {"seqlens_k": []}}, "seqlens_k"),
        ({"shapes": {"seqlens_k": [3, 3]}}, "seqlens_k"),
        ({"shapes": {"total_sequence_length": [1, 1]}}, "[] or [1]"),
        ({"shapes": {"attention_bias": [3, 8, 5, 128]}}, "attention_bias"),
        ({"shapes": {"cos_cache": [9, 40], "sin_cache": [9, 40]}}, "half a head"),
        ({"shapes": {"cos_cache": [9, 12], "sin_cache": [9, 12]}}, "multiple of 8"),
        ({"shapes": {"cos_cache": [9, 8], "sin_cache": [9, 16]}}, "differ in width"),
        ({"shapes": {"head_sink": [2]}}, "[8]"),
        ({"shapes": {"position_ids": [3, 4]}}, "position_ids"),
        ({"shapes": {"q_norm_weight": [64], "k_norm_weight": [63]}}, "k_norm_weight"),
        (quantised([1]) | {"without": ["k_scale", "v_scale"]}, "needs k_scale"),
        (quantised([1]) | {"cache_dtype": "float16"}, "1-byte"),
        (quantised([1], bits=0), "4 or 8"),
        (quantised([2], kind="PER_TENSOR"), "one element"),
        (quantised([3, 64]), "does not fit"),
        (quantised([65]), "does not fit"),
        (quantised([1, 1, 1, 1, 1]), "does not fit"),
    ],
)
def test_a_node_that_breaks_a_rule_is_unavailable_and_declares_nothing(change, cause):
    result = windowed_node(level=2, **change)
    assert (result.status, result.total_bytes, result.requirements) == ("unavailable", None, [])
    assert cause in result.reason


@pytest.mark.parametrize(
    ("change", "routes"),
    [
        ({}, ["xqa", "flash", "mea", "unfused"]),
        ({"enabled": []}, ["unfused"]),
        ({"device": "H100"}, ["xqa", "flash", "mea", "unfused"]),  # a window rules cuDNN out
        ({"device": "T4"}, ["mea", "unfused"]),
        ({"device": "T4", "dtype": "bfloat16"}, ["unfused"]),
        ({"attributes": {"softcap": 30.0}}, ["flash", "mea", "unfused"]),
        ({"shapes": {"seqlens_k": [1, 3, 1], "cos_cache": [1, 8], "sin_cache": [7, 8]}, "enabled": []}, ["unfused"]),
        ({"shapes": {"key": [3, 5, 64]}}, ["flash", "mea", "unfused"]),  # heads of 32 are too small for XQA
        (quantised([1, 2, 1, 64]), ["xqa", "flash"]),
        (quantised([], bits=4, past_key=[3, 2, 128, 32], past_value=[3, 2, 128, 32]), ["flash"]),
    ],
)
def test_reachable_routes(change, routes):
    assert windowed_node(**change).routes == routes


def test_level_2_knows_that_a_constant_sink_is_prepacked():
    options = {"shapes": {"head_sink": [8]}, "enabled": ["xqa"], "constant_head_sink": True}
    first, second = windowed_node(**options), windowed_node(level=2, **options)
    assert first.total_bytes - second.total_bytes == 256
    assert first.persistent_prepack_bytes == 32
    assert second.requirements == [{"bytes": second.total_bytes, "slot": 0, "alignment": 256}]


def test_a_budget_rejects_equality():
    base = 2**20 - windowed_node().total_bytes
    assert not windowed_node("budget", base_bytes=base, limit_kib=1024).accepted
    assert windowed_node("budget", base_bytes=base - 1, limit_kib=1024).accepted
    assert not windowed_node("budget", base_bytes=base - 1, limit_kib=1024, consumed_bytes=1).accepted


def test_a_node_without_an_estimate_is_charged_half_its_base_again():
    result = windowed_node("budget", attributes={"sliding_window_cache": 0}, base_bytes=1001, limit_kib=2)
    assert (result.status, result.total_bytes, result.cost_bytes, result.accepted) == ("unavailable", None, 1501, True)
