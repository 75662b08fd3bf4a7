"""Wrong outputs that looser comparisons pass, and right ones that stricter ones fail."""

import math

import pytest
import torch

from floorline.measure import compare as module
from floorline.measure.compare import BrokenReference, compare, default_tolerance, passes_a_constant, same_bits

BF16 = default_tolerance("bfloat16", [])


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("scale", [1e-20, 1e-4, 1, 1e20])
def test_the_tolerance_follows_the_references_scale(scale):
    expected = values(16, 64) * scale
    assert compare(expected.bfloat16(), expected, BF16).fault is None
    assert compare(torch.zeros_like(expected), expected, BF16).fault
    assert not passes_a_constant(expected, BF16)


def test_a_constant_reference_makes_the_check_vacuous():
    assert passes_a_constant(torch.zeros(8, 8), BF16)
    assert passes_a_constant(1 + 1e-4 * values(8, 8), BF16)
    assert not passes_a_constant(torch.tensor(3.0), BF16)


@pytest.mark.parametrize(
    ("got", "wanted", "passes"),
    [
        (math.nan, 1, False),
        (math.inf, 1, False),
        (-math.inf, -math.inf, True),
        (math.inf, -math.inf, False),
        (-1e30, -math.inf, False),
        (math.nan, -math.inf, False),
    ],
)
def test_nan_never_passes_and_infinities_must_match(got, wanted, passes):
    actual, expected = values(4, 8), values(4, 8)
    actual[2, 3], expected[2, 3] = got, wanted
    assert (compare(actual, expected, BF16).fault is None) == passes


def test_a_reference_with_nan_judges_nothing():
    with pytest.raises(BrokenReference):
        compare(torch.ones(2), torch.tensor([1, math.nan]), BF16)


@pytest.mark.parametrize("seed", range(10))
def test_one_bad_element_is_found_and_named_in_any_chunk(seed, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_ELEMENTS", 1000)
    expected = values(5, 40, 64, seed=seed)
    where = [seed % 5, 7 * seed % 40, 13 * seed % 64]
    actual = expected.clone()
    actual[tuple(where)] += 0.5
    assert compare(actual, expected, BF16).fault.startswith(
        f"1 of 12800 elements are outside the tolerance of 0.02; {where}"
    )


def test_a_zeroed_row_of_small_values_is_found():
    expected = values(4096, 64)
    expected[77] *= 0.003  # each element alone is within the tolerance of zero
    actual = expected.clone()
    actual[77] = 0
    assert compare(actual, expected, BF16).fault.startswith("row [77] has relative error")


def test_integers_are_exact():
    assert compare(torch.tensor([5, 1001]), torch.tensor([5, 1000]), BF16).fault.endswith("[1] is 1001, not 1000")
    assert compare(torch.tensor([2**60 + 1]), torch.tensor([2**60]), BF16).fault


@pytest.mark.parametrize(
    ("dtype", "coarser"),
    [("float32", "float16"), ("float16", "float8_e4m3fn"), ("bfloat16", "float8_e4m3fn"), ("float8_e4m3fn", None)],
)
def test_each_dtype_allows_its_own_rounding_and_not_a_narrower_types(dtype, coarser):
    expected, tolerance = values(64, 256), default_tolerance(dtype, [dtype])
    assert compare(expected.to(getattr(torch, dtype)), expected, tolerance).fault is None
    assert compare(expected.to(getattr(torch, coarser)) if coarser else 1.2 * expected, expected, tolerance).fault


def test_bits_tell_apart_what_equality_does_not():
    assert same_bits(torch.tensor([math.nan]), torch.tensor([math.nan]))
    assert not same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))
