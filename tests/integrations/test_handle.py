import pytest
import torch
from torch._dynamo.testing import CompileCounter

from floorline.integrations.handle import Handle


def test_it_prints_its_counts_largest_first():
    handle = Handle()
    assert str(handle) == "floorline: enabled, no calls yet"
    for op in ["rmsnorm", *["attention"] * 1200]:
        handle.serve(op)
    handle.decline("float32")
    handle.disable()
    assert str(handle).splitlines() == [
        "floorline: disabled",
        "  served    1,200  attention",
        "  served        1  rmsnorm",
        "  declined      1  float32",
    ]


def test_a_block_that_raises_undoes_each_change_once_and_the_last_first():
    undone = []
    with pytest.raises(ZeroDivisionError), Handle() as handle:
        handle.on_disable(undone.append, "first")
        handle.on_disable(undone.append, "second")
        raise ZeroDivisionError
    handle.disable()
    assert undone == ["second", "first"]


def test_patched_attributes_go_back_to_where_they_were():
    model = torch.nn.Linear(2, 2)
    model.own = 1
    before = dict(vars(model))
    with Handle() as handle:
        handle.patch(model, "own", 2)
        handle.patch(model, "new", 3)
        handle.patch(model, "forward", lambda x: x)
        handle.patch(model, "changed", 5)
        model.changed = 6
        assert (model.own, model.new, model(4)) == (2, 3, 4)
    assert vars(model) == before | {"changed": 6}


@pytest.mark.slow
def test_compiled_code_counts_when_traced_and_is_not_compiled_again():
    handle, backend = Handle(), CompileCounter()

    def step(x):
        handle.serve("attention")
        handle.decline("dropout")
        return x + 1

    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for _ in range(3):
        compiled(torch.ones(2))
    assert (handle.served, handle.declined, backend.frame_count) == ({"attention": 1}, {"dropout": 1}, 1)
    step(torch.ones(2))
    compiled(torch.ones(2))
    assert (handle.served, backend.frame_count) == ({"attention": 2}, 1)
