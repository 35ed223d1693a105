import dataclasses
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import scanfuse as sf
from scanfuse import backends

X, WEIGHT = torch.ones(1, 2, 3, 3), torch.eye(4)


def test_the_cpu_kernels_are_the_default():
    assert backends.choose("scan_forward", X) == "cpu"
    assert backends.choose("scan_forward", X.double()) == "reference"


@pytest.mark.parametrize(
    ("x", "backend", "reason"),
    [
        (X.double(), "cpu", "float64 runs only on the reference"),
        (X, "triton", "takes cuda tensors|not installed"),
    ],
)
def test_a_named_back_end_runs_or_says_why_not(x, backend, reason):
    with pytest.raises(RuntimeError, match=reason):
        sf.fourier_unit(x, WEIGHT, backend=backend)
    with sf.use_backend(backend), pytest.raises(RuntimeError, match=reason):
        sf.fourier_unit(x, WEIGHT)


def test_use_backend_leaves_ops_without_such_a_kernel_alone():
    with sf.use_backend("cuda"):
        assert backends.choose("channel_norm", X) == "cpu"
    with backends.pretend_gpu("cuda"), pytest.raises(RuntimeError, match="no kernel for"):
        backends.choose("channel_norm", X.to("meta"), "cuda")


def test_use_backend_holds_for_one_thread_and_one_block():
    seen = []
    with sf.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(backends.choose("scan_forward", X)))
        thread.start()
        thread.join()
        seen.append(backends.choose("scan_forward", X))
    assert [*seen, backends.choose("scan_forward", X)] == ["cpu", "reference", "cpu"]


def test_without_kernels_it_warns_once(monkeypatch):
    absent = dataclasses.replace(backends.BACKENDS["cpu"], missing="no compiler")
    monkeypatch.setitem(backends.BACKENDS, "cpu", absent)
    monkeypatch.setattr(backends, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [sf.fourier_unit(X, WEIGHT) for _ in range(2)]
    assert ["no compiler" in str(warning.message) for warning in caught] == [True]
    torch.testing.assert_close(results[0], X)


def _in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("run", [lambda f: f(), _in_a_thread], ids=["later", "in a thread"])
def test_a_checkpoint_is_recomputed_on_its_own_back_end(reentrant, run):
    """On a GPU, autograd always works in a thread of its own."""
    seen = []

    def layer(x):
        seen.append(backends.choose("fourier_forward", x))
        return sf.fourier_unit(x, WEIGHT).square()

    y = checkpoint(layer, X.clone().requires_grad_(), use_reentrant=reentrant)
    with sf.use_backend("reference"):
        y = checkpoint(layer, y, use_reentrant=reentrant)
    run(checkpoint(layer, y, use_reentrant=reentrant).sum().backward)
    assert seen == ["cpu", "reference", "cpu"] * 2
