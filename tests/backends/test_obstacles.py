import sys

import pytest
import torch

from scanfuse import backends
from scanfuse.backends import obstacles
from tests.support import run

T4, A100 = (7, 5), (8, 0)


def test_triton_names_an_old_card():
    assert obstacles.for_triton(A100) is None
    assert "this card has 7.5" in obstacles.for_triton(T4)


def test_triton_names_a_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in obstacles.for_triton(A100)
    monkeypatch.setenv("CC", sys.executable)
    assert obstacles.for_triton(A100) is None


@pytest.mark.skipif(bool(obstacles.cuda_missing()), reason="needs the CUDA module")
def test_cuda_passes_on_what_the_runtime_says():
    no_such_card = torch.cuda.device_count()
    assert "install again with TORCH_CUDA_ARCH_LIST=7.5" in obstacles.for_cuda(no_such_card, T4)


@pytest.mark.skipif(bool(obstacles.cuda_missing()), reason="needs the CUDA module")
@pytest.mark.filterwarnings("ignore:scanfuse has no cuda kernels")
@pytest.mark.parametrize(
    ("blocked", "chosen"),
    [({"triton"}, "cuda"), ({"cuda"}, "triton"), ({"cuda", "triton"}, "reference")],
)
def test_the_next_back_end_is_chosen(monkeypatch, blocked, chosen):
    class OnCard:
        is_cpu, device, dtype = False, torch.device("cuda", 0), torch.float32

    monkeypatch.setattr(obstacles, "on_card", lambda name, _: "too old" * (name in blocked) or None)
    assert backends.choose("scan_forward", OnCard) == chosen
    with pytest.raises(RuntimeError, match="too old"):
        backends.choose("scan_forward", OnCard, min(blocked))


def test_a_torch_without_the_thread_pool_costs_only_the_cpu_kernels():
    script = """
import ctypes, torch
real = ctypes.CDLL
ctypes.CDLL = lambda path: real("libm.so.6" if path == torch._C.__file__ else path)
import scanfuse as sf
print(sf.fourier_unit(torch.ones(1, 1, 1, 1), torch.eye(2)).item())
"""
    result = run("-c", script)
    assert result.stdout == "1.0\n"
    assert "does not lend its thread pool" in result.stderr
