"""What is hooked, and what the log says."""

import logging
from unittest import mock

import pytest


@pytest.fixture
def start(monkeypatch, caplog):
    """Start the plugin again, for its one line and the targets that it would hook."""
    from floorline.integrations.sglang import plugin

    monkeypatch.setattr(plugin.log, "propagate", True)
    monkeypatch.setattr(plugin.atexit, "register", lambda function: None)

    def run(setting, hopper=True):
        monkeypatch.setattr(plugin, "_all_gpus_are_hopper", lambda: hopper)
        with mock.patch.object(plugin.HookRegistry, "register") as register, caplog.at_level(logging.INFO):
            plugin.install(setting)
        (line,) = {record.message for record in caplog.records}
        return line, [call.args[0] for call in register.call_args_list]

    return run


def test_every_hook_fits_this_release(start):
    assert start("linear,gdn, qsa,mla,router,experts")[0] == "floorline serves linear, gdn, qsa, mla, router, experts"


def test_a_list_picks_parts_and_a_misspelt_one_is_named(start):
    line, targets = start("qsa,liner")
    assert line.startswith("floorline serves qsa; not 'liner' (no such part); not linear (not in FLOORLINE_SGLANG)")
    assert len(targets) == 2


def test_only_measured_parts_are_on_by_default(start, monkeypatch):
    from floorline.integrations.sglang import plugin

    monkeypatch.setattr(plugin, "PARTS", (plugin.Part("qsa", True), plugin.Part("mla", False)))
    assert start("1")[0] == "floorline serves qsa; not mla (not measured in the engine; name it to try it)"


def test_nothing_is_on_by_default_on_another_gpu(start):
    line, targets = start("1", hopper=False)
    assert line.startswith("floorline serves nothing; not linear (on by default only on Hopper)") and not targets


def test_another_release_is_left_alone(start, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.1.0")
    line, targets = start("gdn")
    assert "not gdn (needs SGLang 1.0.x, not 1.1.0)" in line and not targets


@pytest.mark.parametrize("change", ["a new option", "a move"])
def test_one_changed_target_turns_off_its_whole_part_and_no_other(start, monkeypatch, change):
    target = "sglang.srt.layers.attention.linear.gdn_backend.use_track_state_snapshot"
    if change == "a move":
        monkeypatch.delattr(target)
    else:
        monkeypatch.setattr(target, lambda kernel, option=None: False)
    line, targets = start("gdn,qsa")
    assert line.startswith("floorline serves qsa;") and "use_track_state_snapshot" in line
    assert not [each for each in targets if "gdn" in each]
