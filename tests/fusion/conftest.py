import sys
from types import SimpleNamespace

import pytest

from floorline.cli.main import main
from floorline.results import store


@pytest.fixture(autouse=True)
def _datasheet_ceilings(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RECORDED", tmp_path / "no recorded run")


@pytest.fixture
def fusion_command(monkeypatch, capsys):
    """`floorline fusion ...` in this process, which has paid for torch already."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["floorline", "fusion", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return run
