"""No call within the maxima needs more than the bound."""

import random

import pytest

from floorline.memory import gqa_workspace

ROUTES = ["xqa", "flash", "flash_fast_decode", "mea", "unfused"]


def some(rng, most):
    """Log-uniform, with the ends favoured."""
    return rng.choice([1, most, max(1, most - 1), *(min(most, int((most + 1) ** rng.random())) for _ in range(3))])


def features(rng, route):
    kv_heads = rng.choice([1, 2, 3, 8])
    chosen = {"K": kv_heads, "N": kv_heads * rng.choice([1, 2, 4, 5, 8, 16, 32])}
    chosen |= {name: rng.random() < 0.4 for name in ("rotary", "packed")}
    chosen["W"] = rng.choice([-1, some(rng, 8192)])
    if route != "flash_fast_decode":
        chosen |= {name: rng.random() < 0.4 for name in ("windowed", "qk_norm")}
    if route != "unfused":
        chosen["head_sink"] = rng.choice(["none", "dynamic", "prepacked"])
    if route in ("xqa", "flash") and rng.random() < 0.4:
        kinds = {name: rng.choice(["PER_TENSOR", "PER_CHANNEL"]) for name in ("k_quant", "v_quant")}
        chosen |= {"cache_bytes": 1, "bits": rng.choice([4, 8, 8]), **kinds}
    return chosen


@pytest.mark.parametrize("route", ROUTES)
def test_no_call_within_the_maxima_needs_more_than_the_bound(route):
    rng = random.Random(route)
    compared = 0
    for _ in range(400):
        device = {"sm": (9, 0), "multiprocessors": rng.choice([1, 24, 58, 108, 132, 148])}
        fixed = features(rng, route)
        most = {"B": some(rng, 64), "S": some(rng, 4096), "C": some(rng, 2**17), "H": rng.choice([64, 96, 128, 263])}
        separate = route in ("flash", "mea", "unfused") and not fixed["windowed"] and rng.random() < 0.3
        past = most["C"] * separate
        bound = gqa_workspace("bound", device=device, routes=[route], separate_past_capacity=past, **fixed, **most)
        for _ in range(20 if bound.status == "ok" else 0):
            call = {name: some(rng, most[name]) for name in "BSC"}
            call["H"] = rng.choice([head for head in (8, 32, 64, 72, 128, 136, 256) if head <= most["H"]])
            call["T"] = some(rng, 2**20 if fixed.get("windowed") else call["C"])
            call |= {"first_prompt": rng.random() < 0.3, "separate_past_capacity": call["C"] * separate}
            if route == "xqa":
                call |= {"S": 1, "first_prompt": False}
            exact = gqa_workspace("route", device=device, route=route, **fixed, **call)
            if exact.status == "ok":
                compared += 1
                assert exact.total_bytes <= bound.total_bytes, (device, fixed, most, call)
    assert compared > 1500


@pytest.mark.parametrize(
    ("route", "shape", "axis", "values"),
    [
        ("flash", {"B": 1, "S": 1, "N": 2, "K": 2, "H": 64}, "C", range(1, 13826, 64)),
        ("flash_fast_decode", {"S": 1, "N": 32, "K": 8, "H": 128, "C": 2**15}, "B", range(1, 15)),
        ("flash", {"B": 1, "N": 9, "K": 3, "H": 64, "C": 2**13}, "S", range(1, 800, 7)),
        ("xqa", {"S": 1, "N": 32, "K": 8, "H": 128, "C": 2**15}, "B", range(1, 8)),
    ],
)
def test_the_bound_holds_where_a_smaller_call_needs_more(route, shape, axis, values):
    exact = [gqa_workspace("route", device="A100", route=route, **shape, **{axis: v}).total_bytes for v in values]
    assert max(exact) > exact[-1], "the size at the maximum would be a sound bound here, so this proves nothing"
    for index, value in enumerate(values):
        bound = gqa_workspace("bound", device="A100", routes=[route], **shape, **{axis: value})
        assert bound.total_bytes >= max(exact[: index + 1])


def test_the_bound_is_the_largest_route_and_fails_with_any_one():
    most = {"B": 2, "S": 64, "N": 8, "K": 2, "H": 64, "C": 512, "device": "A100"}
    alone = {route: gqa_workspace("bound", routes=[route], **most).total_bytes for route in ROUTES}
    together = gqa_workspace("bound", routes=ROUTES, **most)
    assert together.total_bytes == max(alone.values()) == alone[together.route]
    for routes in ([*ROUTES, "cudnn"], []):
        assert gqa_workspace("bound", routes=routes, **most).status == "unavailable"


def test_a_total_length_above_the_capacity_raises_the_bound():
    most = {"B": 1, "S": 4, "N": 8, "K": 2, "H": 64, "device": "A100", "routes": ROUTES}
    assert gqa_workspace("bound", C=16, T=4096, **most) == gqa_workspace("bound", C=4096, **most)
