"""The model set, and the signatures that serve it and the public Trace definitions."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.cli import floorline
from support.kernels import DEVICE, as_tuple, generator, kernel

from floorline.definitions.builtin import builtin_set, definition_of, model_set
from floorline.definitions.match import match_kernel
from floorline.errors import InputError
from floorline.hardware.datasheet import require_gpu
from floorline.hardware.device import from_datasheet
from floorline.kernels import planning, registry
from floorline.kernels.attention.spec import CAUSAL, RAGGED
from floorline.kernels.case_types import Prepared, build_inputs, case_of, meta_inputs
from floorline.kernels.gqa_decode import peers as gqa_peers
from floorline.kernels.gqa_decode.spec import BY_LAST_PAGE
from floorline.kernels.lengths import split
from floorline.kernels.runtime.planned_call import record_calls
from floorline.kernels.sparse_mla import peers as mla_peers
from floorline.measure.compare import compare
from floorline.results import shipped, store
from floorline.results.fingerprints import shape_key
from floorline.trace.models import AxisRules

MODELS = {each.name: each for each in registry.models()}
PINNED = Path(__file__).with_name("model_set.txt")
PAGES = MODELS["gqa_decode_bf16_h8_kv1_d128_ps16"]
LAST_PAGE = replace(PAGES, signature=BY_LAST_PAGE)
PACKED = MODELS["packed_causal_attention_h32_kv8_d128"]
FEW_HEADS = {"num_heads": 4, "num_qo_heads": 4, "num_kv_heads": 2}


def small_inputs(builtin, seed=0, **axes):
    return build_inputs(builtin, {**builtin.miniature, **FEW_HEADS, **axes}, generator(seed))


def test_shapes_are_added_and_never_dropped():
    """A line of model_set.txt is never removed or changed, so that results stay comparable. Add the new ones."""
    lines = {
        " ".join([name, *(f"{key}={value:g}" for key, value in each.scalars.items()), shape_key(each.constants | axes)])
        for name, each in MODELS.items()
        for axes in each.workloads
    }
    pinned = set(PINNED.read_text().splitlines())
    assert not pinned - lines, "shapes were dropped"
    assert not lines - pinned, f"add these to {PINNED.name}:\n" + "\n".join(sorted(lines - pinned))


def test_it_is_a_valid_set_that_shares_no_name_with_the_built_in_one():
    found = model_set()
    assert len(found.definitions) == len(registry.models())
    assert not found.definitions.keys() & builtin_set().definitions.keys()
    for name, definition in found.definitions.items():
        assert not list(definition.faults()), name
        for axes in filter(None, [*found.axes(name), MODELS[name].miniature]):
            assert not list(AxisRules(definition).faults(axes)), name


@pytest.mark.slow
def test_every_shape_is_matched_planned_for_an_h100_and_has_a_floor_and_a_peer():
    h100 = from_datasheet(require_gpu("H100"))
    for builtin in registry.models():
        matched, case = match_kernel(definition_of(builtin), {}), case_of(builtin.signature)
        assert matched.signature is builtin.signature, builtin.name
        for axes in builtin.workloads:
            sizes = builtin.constants | axes
            assert matched.our_axes(sizes) == sizes, builtin.name  # or the inputs would ignore a skew
            ours = case.ours(meta_inputs(builtin, axes))
            (call,) = record_calls(ours, dry=True, device=h100, implementation="triton")  # the interpreter has no other
            assert call.plan and planning.choose(call.op.planner, call.problem, h100), (builtin.name, axes)
            work = matched.work(sizes)
            assert min(work.read_bytes, work.write_bytes, work.flops) > 0, (builtin.name, axes)
            assert any(peer.suits(sizes) for peer in case.peers), (builtin.name, axes)


@pytest.mark.parametrize(
    ("builtin", "axes"),
    [
        (MODELS["causal_attention_h32_kv8_d128"], {}),
        (PACKED, {}),
        (PACKED, {"total_kv": 90}),
        (PAGES, {}),
        (LAST_PAGE, {}),
        (MODELS["gqa_decode_int8_h32_kv8_d128_ps64"], {}),
        (MODELS["gqa_decode_fp8_h32_kv8_d128_ps16"], {}),
        (MODELS["gqa_prefill_h32_kv8_d128_ps16"], {}),
    ],
    ids=["causal", "packed", "packed after a prefix", "seq_lens", "last page", "INT8 pages", "FP8 pages", "prefill"],
)
def test_our_kernel_agrees_with_the_reference(builtin, axes):
    case, inputs = case_of(builtin.signature), small_inputs(builtin, **axes)
    with kernel():
        outputs = as_tuple(case.ours(inputs)())
    expected, tolerances = as_tuple(case.reference(**inputs)), builtin.signature.tolerances.values()
    assert not [fault for each in zip(outputs, expected, tolerances, strict=True) if (fault := compare(*each).fault)]


def test_the_packed_reference_gives_a_first_token_its_own_value_and_its_score_in_base_2():
    inputs = small_inputs(PACKED)
    output, lse = case_of(RAGGED).reference(**inputs, sm_scale=0.5)
    first = inputs["qo_indptr"][:-1].long()
    k, v = (inputs[name][first].float().repeat_interleave(2, 1) for name in "kv")
    torch.testing.assert_close(output[first], v)
    torch.testing.assert_close(lse[first], 0.5 * (inputs["q"][first].float() * k).sum(-1) / math.log(2))


def test_both_ways_to_end_a_sequence_mean_the_same_and_a_peer_gathers_just_those_keys():
    reference = case_of(BY_LAST_PAGE).reference
    by_length, inputs = small_inputs(PAGES), small_inputs(LAST_PAGE)
    assert (by_length["seq_lens"] % 16).any()
    torch.testing.assert_close(reference(**inputs), reference(**by_length))

    def peer(given):
        return Prepared(lambda: reference(**{name: given[name] for name in given.keys() - {"kv_last_page_len"}}))

    prepared = gqa_peers.by_token(peer, inputs)
    for seed in (0, 1):
        for name, value in small_inputs(LAST_PAGE, seed).items():
            inputs[name].copy_(value)
        prepared.reset()
        torch.testing.assert_close(prepared.call(), reference(**inputs))


def test_padding_a_peers_heads_changes_no_result():
    builtin = MODELS["sparse_mla_prefill_h16"]
    inputs, reference = small_inputs(builtin), case_of(builtin.signature).reference

    def peer(given):
        assert given["q"].shape[1] == 64
        return Prepared(lambda: reference(**given), finish=tuple)

    prepared = mla_peers.with_64_heads(peer, inputs)
    prepared.reset()
    torch.testing.assert_close(prepared.finish(prepared.call()), reference(**inputs))


def test_the_floor_counts_the_pairs_that_the_mask_leaves():
    inputs, axes = small_inputs(PACKED), PACKED.constants | PACKED.miniature
    pairs = sum(n * (n + 1) // 2 for n in inputs["qo_indptr"].diff().tolist())
    assert RAGGED.flops(axes) == 4 * 32 * 128 * pairs
    assert CAUSAL.flops({"batch_size": 2, "q_len": 3, "num_heads": 5, "head_dim": 7}) == 4 * 2 * 6 * 5 * 7


def test_the_floor_counts_no_key_that_a_partly_filled_page_may_lack():
    keys = int(small_inputs(PAGES)["seq_lens"].sum())
    counted = PAGES.signature.flops(PAGES.constants | PAGES.miniature) // (4 * 8 * 128)
    assert keys - 2 * 16 <= counted < keys


def test_lengths_are_even_lognormal_or_one_long_and_always_add_up():
    assert split(12, 4, {}) == [3, 3, 3, 3]
    assert split(1304, 4, {"outlier": 10}) == [1001, 101, 101, 101]
    assert 0.9 < float(torch.tensor(split(10**8, 1000, {"skew": 1}), device=DEVICE).log().std()) < 1.1
    for total, count, skew in ((0, 3, 1), (2, 5, 1), (5, 5, 2), (999, 7, 10**6)):
        lengths = split(total, count, {"skew": skew})
        assert (len(lengths), sum(lengths)) == (count, total) and min(lengths) >= (total >= count)


def test_without_a_record_the_report_says_so_and_how_to_make_one(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RECORDED", tmp_path / "builtin")
    with pytest.raises(InputError, match=r"no recorded run named 'models'.*bench --out"):
        shipped.load([], (), print, shipped.run_on("H100", models=True))
    with pytest.raises(InputError, match="H100 only"):
        shipped.run_on("H200", models=True)


@pytest.mark.slow
def test_the_commands_take_the_suite(tmp_path):
    listed = json.loads(floorline("shapes", "--suite", "models", "--json").stdout)["definitions"]
    assert {each["name"] for each in listed} == MODELS.keys()
    for command in ("bench", "report", "shapes"):
        done = floorline(command, tmp_path, "--suite", "models")
        assert done.returncode == 2 and "not both" in done.stderr

    done = floorline("bench", "--suite", "models", "-k", "rmsnorm_qwen3_h128", "--check-only", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    records = {each.definition: each for each in store.read([tmp_path], print) if each.floorline.role == "ours"}
    assert records["rmsnorm_qwen3_h128"].evaluation.status == "PASSED"
