"""The arithmetic of `tools/compare_sglang.py`."""

import runpy

from support.paths import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/compare_sglang.py"))
Kernel = TOOL["Kernel"]


def test_time_in_which_kernels_overlap_counts_once():
    spans = [("first", 0, 10), ("starts early", 4, 20), ("beside it", 12, 15), ("first", 30, 35)]
    found = TOOL["busy"]([Kernel(end, start, name, 0) for name, start, end in spans])
    assert found.us == {"first": 15, "beside it": 3, "starts early": 5} and found.launches["first"] == 2


def test_a_decode_profile_holds_whole_steps_and_no_prefill():
    steps = TOOL["PROFILED_STEPS"]
    launches = [["prefill"] * 9] * 3 + [["layer"] * 6, ["sample"]] * (steps + 2 * TOOL["SPARE_STEPS"] - 1)
    order = [(name, launch) for launch, names in enumerate(launches) for name in names]
    trace = [Kernel(time + 1, time, *each) for time, each in enumerate(order)]
    assert TOOL["busy"](TOOL["decode_steps"](trace), steps).us == {"layer": 6, "sample": 1}


def test_a_part_is_charged_only_with_the_kernels_that_it_changes(capsys):
    def engine(*spans):
        return lambda *request: TOOL["busy"]([Kernel(end, start, name, 0) for name, start, end in spans])

    stock, ours = (engine(("nvjet_prefill", 0, 100), head) for head in [("nvjet_head", 100, 106), ("gemv", 100, 104)])
    TOOL["profile"](stock, ours, "", "prefill")
    assert "linear: 1.500" in capsys.readouterr().out


def test_sequences_are_compared_until_they_part():
    first, second = [(1, [-1.0]), (2, [-1.0]), (3, [-1.0])], [(1, [-1.5]), (9, [-2.0]), (3, [-9.0])]
    said = TOOL["disagreement"]([first, first], [second, first])
    assert said == "log-probabilities differ by 0.3750 +- 0.3750 (0.2500 in first tokens), over 5 of 6 steps"
