"""SGLang's GDN back end and its pools, driven by SGLang's own test kit and judged by its reference."""

import contextlib
import dataclasses
import unittest

import pytest
import torch

ON_A_CPU = {"dtype": torch.float16, "device": "cpu"}
SPARE = 2


@pytest.fixture
def kit(monkeypatch):
    from sglang.test.kits.attention_unittest.attention_methods import gdn_attention

    monkeypatch.setattr(torch.cpu, "device", lambda device: contextlib.nullcontext(), raising=False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device=None: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device=None: None)
    return gdn_attention


def test_the_kits_prefills_and_decodes(calls, kit):
    cases = kit.make_gdn_cases("torch_native")
    for case in cases:
        kit.run_gdn_attention_case(unittest.TestCase(), case, **ON_A_CPU)
    decodes = sum(case.forward_mode.is_decode() for case in cases)
    assert decodes and (calls.served, calls.declined) == (
        {"gdn_decode": decodes, "gdn_prefill": len(cases) - decodes},
        {},
    )


@pytest.mark.parametrize("packed", [True, False])
def test_decode_with_fewer_key_heads(calls, kit, packed, monkeypatch):
    monkeypatch.setattr("sglang.srt.layers.attention.linear.gdn_backend.TritonGDNKernel.supports_packed_decode", packed)
    case = next(case for case in kit.make_gdn_cases("torch_native") if case.forward_mode.is_decode())
    kit.run_gdn_attention_case(unittest.TestCase(), dataclasses.replace(case, num_v_heads=4), **ON_A_CPU)
    assert (calls.served, calls.declined) == ({"gdn_decode": 1}, {})


def prefill(kit, tokens):
    """Make a prefill whose last whole chunk is to be kept in the slot SPARE."""
    case = dataclasses.replace(kit.make_gdn_cases("torch_native")[1], extend_lens=(tokens,))
    made = kit.build_gdn_attention_fixture(
        unittest.TestCase(), case, max_context_len=128, runner_batch_size=2, **ON_A_CPU
    )
    batch = made.forward_batch
    batch.mamba_track_mask, batch.mamba_track_indices = torch.tensor([True]), torch.tensor([SPARE])
    batch.mamba_track_seqlens = torch.tensor([tokens])
    return made


def test_the_prefix_cache_gets_the_state_at_the_last_whole_chunk(calls, kit):
    whole, start = prefill(kit, 100), prefill(kit, 64)
    start.mixed_qkv, start.a, start.b = whole.mixed_qkv[:64], whole.a[:64], whole.b[:64]
    wanted = kit._pure_torch_gdn_reference(start, kit._ssm_states(start).clone()).final_states[1]
    kit.run_gdn_fixture_eager(whole)
    assert (kit._ssm_states(whole)[SPARE] - wanted).norm() < 0.01 * wanted.norm()
    assert (calls.served, calls.declined) == ({"gdn_prefill": 1}, {})


def test_a_declined_prefill_reaches_sglangs_kernel_with_gates_and_the_buffer(calls, kit, monkeypatch):
    """That kernel cannot run in Triton's interpreter, so its arguments are looked at."""
    made, seen = prefill(kit, 100), {}

    def kernel(**arguments):
        seen.update(arguments)
        arguments["track_state"].fill_(7)
        return arguments["v"], None, None

    monkeypatch.setattr("sglang.srt.layers.attention.linear.kernels.gdn_triton.chunk_gated_delta_rule", kernel)
    monkeypatch.setattr("floorline.integrations.sglang.hooks.is_batch_invariant_mode_enabled", lambda: True)
    kit.run_gdn_fixture_eager(made)
    gates = kit._pure_torch_gdn_gating(made.reference_module, made.a, made.b)
    torch.testing.assert_close((seen["g"][0], seen["beta"][0]), gates, atol=1e-3, rtol=1e-3)
    assert seen["track_chunk_idx"].tolist() == [1] and (kit._ssm_states(made)[SPARE] == 7).all()
    assert (calls.served, calls.declined) == ({}, {"gdn_prefill: batch-invariant mode": 1})
