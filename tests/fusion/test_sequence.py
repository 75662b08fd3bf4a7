"""Declared stages. Every tensor is fp32, so a row of 8 has 32 bytes."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from floorline import ops
from floorline.fusion import Sequence, StageTrace, eliminable_bytes, predict, total_bytes


def chain_of(*functions, **named):
    chain = Sequence("chain")
    for function in functions:
        assert chain.stage(function) is function
    for name, function in named.items():
        chain.stage(function, name=name)
    return chain


def moved(traces):
    return [(stage.reads, stage.write) for stage in traces]


@pytest.fixture(params=["cpu", "meta"])
def ones(request):
    return functools.partial(torch.ones, device=request.param)


def test_names_bind_to_stages_then_inputs_then_the_previous_result(ones):
    chain = chain_of(
        gate=lambda x, W: x @ W.t(),
        up=lambda x, U: x @ U.t(),
        act=lambda anything, gate, scale=2: anything * gate * scale,
    )
    traces = chain.trace({"x": ones(1, 8), "W": ones(4, 8), "U": ones(4, 8), "gate": ones(99)})
    stages = [StageTrace(name, [32, 128], 16) for name in ("gate", "up")]
    assert traces == [*stages, StageTrace("act", [16, 16], 16, True, 0)]
    assert predict(traces).stages[2].bindings == {"anything": "previous stage up", "gate": "stage gate"}


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 99)), min_size=1, max_size=6))
def test_plain_stages_follow_the_formula_for_consumers(steps):
    """Each stage reads the one before it, and maybe an earlier one."""
    chain, wanted = chain_of(s0=lambda x: x + 1), [["s0", [12], 12, False, 0]]
    for i, (size, pick) in enumerate(steps, 1):
        sources = [*dict.fromkeys([i - 1, pick % i])]
        names = [f"s{j}" for j in sources]
        body = f"lambda {', '.join(names)}: ({' + '.join(f'{name}.sum()' for name in names)}).repeat({size})"
        chain.stage(eval(body), name=f"s{i}")
        wanted.append([f"s{i}", [wanted[j][2] for j in sources], 4 * size, i == len(steps), 0])
        for j in sources:
            wanted[j][4] += 1
    traces, written = chain.trace({"x": torch.ones(3)}), [StageTrace(*each) for each in wanted]
    assert traces == written and eliminable_bytes(traces) == eliminable_bytes(written)


def test_several_outputs_bind_by_name_or_together(ones):
    chain = Sequence("chain")

    @chain.stage(outputs=("low", "high"))
    def both(x):
        return x - 1, x[:2] + 1

    chain.stage(lambda high: high * 2, name="twice")
    chain.stage(lambda twice, both: (twice + 1, both[0]))
    traces = chain.trace({"x": ones(8)})
    assert moved(traces) == [([32], 40), ([8], 8), ([8], 8)]
    assert eliminable_bytes(traces) == 32  # `low` is a result


def test_views_move_nothing_and_their_readers_pay_for_what_they_read(ones):
    chain = chain_of(lambda x: x * 2, lambda y: y.t().chunk(4), lambda parts: parts[0] + parts[1])
    traces = chain.trace({"x": ones(1, 8).expand(4, 8)})
    assert moved(traces) == [([32], 128), ([], 0), ([64], 32)]
    assert [stage.name for stage in traces] == ["lambda", "lambda_2", "lambda_3"]
    assert eliminable_bytes(traces) == 128 + 64


def test_in_place_stages_keep_only_their_last_write(ones):
    traces = chain_of(add=lambda x: x.add_(1), mul=lambda x: x.mul_(2)).trace({"x": ones(8)})
    assert (total_bytes(traces), eliminable_bytes(traces)) == (128, 64)


def test_a_write_to_a_cache_stays_and_reading_it_back_can_go(ones):
    def store(k, cache):
        cache[3] = k

    chain = chain_of(lambda x: x * 2, store, read=lambda cache: cache[:4].sum(0))
    traces = chain.trace({"x": ones(8), "cache": ones(100, 8)})
    assert moved(traces) == [([32], 32), ([32], 32), ([128], 32)]
    assert eliminable_bytes(traces) == 64 + 32


def test_captured_weights_are_counted(ones):
    bias = ones(4)
    chain = chain_of(torch.nn.Linear(8, 4, bias=False, device=bias.device), lambda y: y + bias)
    traces = chain.trace({"input": ones(1, 8)})
    assert moved(traces) == [([32, 128], 16), ([16, 16], 16)] and traces[0].name == "Linear"


def test_an_op_with_keywords_is_a_stage():
    x = torch.ones(2, 8, device="meta")
    traces = chain_of(functools.partial(ops.rmsnorm, eps=1e-6)).trace({"x": x, "weight": x[0] + 1, "residual": x + 1})
    assert traces == [StageTrace("rmsnorm", [64, 32, 64], 64, True, 0)]


def test_a_tensor_handed_on_in_secret_is_still_counted():
    box = []
    chain = chain_of(lambda x: box.append(x[:2] + 1) or x + 1, lambda y: y[:2] + box.pop())
    assert moved(chain.trace({"x": torch.ones(8)})) == [([32], 40), ([8, 8], 8)]


def test_a_kernel_outside_the_dispatcher_is_charged_its_arguments_and_result():
    traces = chain_of(raw=lambda x, W: x.new_empty(4), last=lambda y: y + 1).trace(
        {"x": torch.ones(8), "W": torch.ones(4, 8)}
    )
    assert moved(traces) == [([32, 128], 16), ([16], 16)] and eliminable_bytes(traces) == 32


def test_large_temporaries_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="'wide' allocated 8.0 MiB internally"):
        traces = chain_of(wide=lambda x: x.double().sum()).trace({"x": torch.ones(2**20, device="meta")})
    assert moved(traces) == [([2**22], 8)]


def test_a_misspelt_first_parameter_is_pointed_out():
    with pytest.warns(UserWarning, match="'residul' gets the previous .* 'residual' is never used"):
        chain_of(lambda x: x + 1, lambda residul: residul * 2).trace({"x": torch.ones(2), "residual": torch.ones(2)})


def test_an_unbound_name_is_found_before_anything_runs():
    chain = chain_of(first=lambda x: 1 / 0, second=lambda y, wieght: y)
    with pytest.raises(KeyError) as caught:
        chain.trace({"x": 1, "weight": 2})
    assert str(caught.value).startswith("stage 'second': parameter 'wieght' is unbound (did you mean 'weight'?)")


def fills(x):
    x.zero_()


@pytest.mark.parametrize(
    ("stages", "error", "cause"),
    [
        ([], ValueError, "no stages"),
        ([fills, fills], ValueError, "duplicate"),
        ([lambda *x: x], TypeError, "variadic"),
        ([lambda x, *, y: x], TypeError, "keyword-only"),
        (["norm"], TypeError, "must be callable"),
        ([torch.relu], TypeError, "no signature"),
        ([lambda x: x.sum().item()], TypeError, "returned float"),
        ([lambda x: x + 1, lambda x: x + 2], ValueError, "'lambda': its output is never consumed"),
        ([fills, lambda y: y], KeyError, "'fills' returned nothing"),
        ([lambda x: x.to_sparse()], TypeError, "dense"),
        ([lambda x: x @ x[:1]], RuntimeError, "in stage 'lambda'"),
    ],
)
def test_a_bad_chain_names_the_cause(stages, error, cause):
    with pytest.raises(error, match=cause):
        chain_of(*stages).trace({"x": torch.ones(2)})


def test_declared_outputs_must_be_returned():
    chain = Sequence("chain")
    chain.stage(lambda x: x + 1, outputs=("a", "b"))
    with pytest.raises(TypeError, match="outputs a, b, but returned one Tensor"):
        chain.trace({"x": torch.ones(2)})
