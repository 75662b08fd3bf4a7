"""Loads the plugin as a server does. Four other libraries are stand-ins; all of SGLang's code is its own."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest import mock

import pytest

STOOD_IN = ("datasets", "flash_mla", "sgl_kernel", "torchvision")  # the first is only imported, and the rest need CUDA


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in STOOD_IN:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="session", autouse=True)
def _plugin():
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # the answer is kept, so transformers never uses the stand-in
    sys.meta_path.append(StandIns())
    os.environ["FLOORLINE_SGLANG"] = "linear,gdn,qsa,mla,router,experts"
    from sglang.srt.plugins import load_plugins

    load_plugins()


@pytest.fixture(scope="session")
def one_rank(_plugin, tmp_path_factory):
    from sglang.srt.distributed import parallel_state
    from sglang.test.test_utils import publish_build_topology

    store = f"file://{tmp_path_factory.mktemp('store')}/file"
    parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
    publish_build_topology(tp_size=1, ep_size=1, pp_size=1)
    parallel_state.initialize_model_parallel(backend="gloo")


@pytest.fixture
def calls():
    from floorline.integrations.sglang.hooks import CALLS

    CALLS.served.clear()
    CALLS.declined.clear()
    return CALLS
