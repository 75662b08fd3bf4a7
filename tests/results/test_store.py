"""Results on disk survive kills, full disks, other runs and editors."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from bench.sets import made_records

from floorline.errors import InputError
from floorline.results import store


def stored(folder, *uuids):
    for uuid in uuids:
        store.append(folder, made_records(uuid))
    return store.path_of(folder, "gate", "gate")


def uuids(folder, warn=pytest.fail):
    return [record.workload.uuid for record in store.read([folder], warn)]


def test_records_come_back_as_they_were_written(tmp_path):
    store.append(tmp_path, records := made_records("ü\n\u2028"))
    assert store.read([tmp_path], pytest.fail) == records
    assert records[0].floorline.version == 1


def test_a_write_cut_at_any_byte_spoils_no_other_line(tmp_path):
    path = stored(tmp_path, "a", "b ü")
    whole, third = path.read_bytes(), made_records("c")
    for size in range(whole.index(b"\n") + 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert uuids(tmp_path, (warnings := []).append) == ["a"]
        assert len(warnings) == 1 and ":2: the line is cut short" in warnings[0]
        store.append(tmp_path, third)
        assert uuids(tmp_path) == ["a", "c"]


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    before = (path := stored(tmp_path, "a")).read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match=r"gate.jsonl: cannot be written: No space left.*a rerun resumes"):
        stored(tmp_path, "b")
    assert path.read_bytes() == before


def test_writers_take_turns(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: store.append(tmp_path, made_records(str(i)) * 20), range(40)))
    found = uuids(tmp_path)
    assert sorted(map(int, found[::20])) == list(range(40))
    assert found == [uuid for uuid in found[::20] for _ in range(20)]


def test_a_file_that_an_editor_saved_can_be_added_to(tmp_path):
    path = stored(tmp_path, "a", "b")
    path.write_bytes(path.read_text().rstrip().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    stored(tmp_path, "c")
    assert uuids(tmp_path) == ["a", "b", "c"]


def test_utf16_is_read_and_never_added_to(tmp_path):
    path = stored(tmp_path, "a")
    path.write_bytes(path.read_text().encode("utf-16"))
    with pytest.raises(InputError, match=r"UTF-16.*save it as UTF-8"):
        stored(tmp_path, "b")
    assert uuids(tmp_path) == ["a"]


def test_a_damaged_line_stops_a_report_and_not_a_resume(tmp_path):
    path = stored(tmp_path, "a", "b")
    path.write_text(path.read_text().replace('"PASSED"', '"FINE"', 1))
    with pytest.raises(InputError, match=r"gate.jsonl:1: evaluation.status: should be"):
        uuids(tmp_path)
    (record,) = store.read_for_resuming(path, (warnings := []).append)
    assert (record.workload.uuid, len(warnings)) == ("b", 1)


def test_a_newer_version_is_refused_and_a_new_field_is_not(tmp_path):
    line = json.loads((path := stored(tmp_path, "a")).read_text())
    path.write_text(json.dumps(line | {"floorline": line["floorline"] | {"joules": 3}}))
    assert uuids(tmp_path) == ["a"]
    path.write_text(json.dumps(line | {"floorline": {"version": 2}}))
    with pytest.raises(InputError, match=r"floorline.version: is 2.*upgrade"):
        uuids(tmp_path)


def test_another_tools_result_has_no_stated_method(tmp_path):
    line = json.loads((path := stored(tmp_path, "a")).read_text())
    del line["floorline"]
    path.write_text(json.dumps(line))
    (record,) = store.read([path], pytest.fail)
    assert (record.us, record.floorline.timing.method) == (10, "unstated")


@pytest.mark.parametrize("name", ["../../up", "/root", "..", "a\0b", "x" * 500])
def test_a_name_cannot_lead_out_of_the_folder(tmp_path, name):
    path = store.path_of(tmp_path, name, name)
    assert path.resolve().parents[1] == tmp_path / "traces/floorline" and len(path.name) < 200
