"""A test that takes `variant` runs on each back end that can run here.

`--only` picks some of them. With TRITON_INTERPRET=1, or `--emulated-cuda MODULE`, those two back
ends run on the CPU; tests/emulation starts such runs.
"""

import pytest
import torch

from scanfuse import backends
from scanfuse.dispatch.registry import OPS
from scanfuse.measure.check import available_variants

pytest.register_assert_rewrite("tests.support")

from tests.support import is_emulated  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--only", help="back ends, by commas; tests that take none are then left out")
    parser.addoption("--part", default="0/1", help="I/N runs the I-th of N shares of the tests")
    parser.addoption("--emulated-cuda", help="the CUDA module, built for the CPU")


def pytest_configure(config):
    if module := config.getoption("--emulated-cuda"):
        from tests.emulation import cuda

        cuda.install(module)
    if backends.TRITON_INTERPRETED:
        from tests.emulation import interpreter

        interpreter.install()


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        only, variants = metafunc.config.getoption("--only"), available_variants()
        variants = [v for v in variants if not only or v.backend in only.split(",")]
        if metafunc.definition.get_closest_marker("large"):
            variants = [v for v in variants if not is_emulated(v)]
        if metafunc.definition.get_closest_marker("kernels_only"):
            variants = [v for v in variants if v.backend != "reference"]
        if metafunc.definition.get_closest_marker("one_per_backend"):
            variants = list({v.backend: v for v in reversed(variants)}.values())
        metafunc.parametrize("variant", variants, ids=str, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--only"):
        items[:] = [item for item in items if "variant" in item.fixturenames]
    part, parts = map(int, config.getoption("--part").split("/"))
    items[:] = items[part::parts]


@pytest.fixture
def variant(request):
    with request.param.active():
        yield request.param


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    for op in OPS.values():  # as a test may change how the work is divided
        op.replays.known.clear()
