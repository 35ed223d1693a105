import importlib
import importlib.util

import pytest
import torch
import torch.nn.functional as F

import scanfuse as sf
from scanfuse.measure import samples
from tests.support import assert_close


def _tensors():
    return samples.selective_scan(
        (2, 6, 1, 9), groups=(2, 2), extras=("D", "z", "delta_bias")
    ).tensors


def _exact(tensors, dout):
    leaves = {name: t.double().requires_grad_() for name, t in tensors.items()}
    y, last = sf.selective_scan(**leaves, delta_softplus=True, return_last_state=True)
    return (
        y,
        last,
        dict(
            zip(leaves, torch.autograd.grad(y, list(leaves.values()), dout.double()), strict=True)
        ),
    )


def test_find_spec_and_a_second_install(installed):
    assert all(importlib.util.find_spec(name).origin == "scanfuse" for name in sf.compat.install())


def test_it_says_when_it_hides_the_real_package(uninstalled, tmp_path, monkeypatch):
    (tmp_path / "mamba_ssm.py").write_text("Mamba = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("mamba_ssm").Mamba == "real"
    with pytest.warns(
        UserWarning, match="stands in for the installed mamba_ssm. Code that has already"
    ):
        sf.compat.install()
    assert importlib.import_module("mamba_ssm").Mamba is sf.compat.mamba.Mamba


def test_what_is_not_supplied_is_missing_in_the_usual_way(installed):
    assert importlib.util.find_spec("mamba_ssm.modules.mamba2") is None
    with pytest.raises(ModuleNotFoundError, match=r"mamba_ssm\.modules\.mamba2"):
        importlib.import_module("mamba_ssm.modules.mamba2")
    with pytest.raises(ImportError, match="Mamba2"):
        exec("from mamba_ssm import Mamba2")


@pytest.mark.parametrize(
    "delta", [torch.rand(2, 8, 10), torch.rand(2, 10, 8).mT, torch.rand(8, 2, 10).transpose(0, 1)]
)
def test_the_result_is_laid_out_like_delta_with_contiguous_rows(installed, delta):
    from mamba_ssm import selective_scan_fn

    u, (B, C) = torch.randn(2, 10, 8).mT, torch.randn(2, 2, 3, 10)
    y = selective_scan_fn(u, delta, -torch.ones(8, 3), B, C)
    assert y.stride() == (delta.stride() if delta.stride(2) == 1 else (80, 10, 1))
    assert_close(y, sf.selective_scan(u, delta, -torch.ones(8, 3), B, C))


def test_selective_scan_fn_keeps_its_inputs_dtype(installed):
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn, selective_scan_ref

    tensors = _tensors()
    assert_close(selective_scan_ref(*tensors.values(), True), _exact(tensors, tensors["u"])[0])
    with torch.autocast("cpu"):
        assert selective_scan_fn(**tensors | {"u": tensors["u"].bfloat16()}).dtype == torch.bfloat16


def test_the_extension(installed):
    import selective_scan_cuda

    tensors, dout, room = _tensors(), torch.randn(2, 6, 9), torch.zeros(2, 12, 9)
    y, last, grads = _exact(tensors, dout)
    out, states, gated = selective_scan_cuda.fwd(*tensors.values(), True)
    assert_close(gated, y)
    assert_close(out * F.silu(tensors["z"]), y)
    assert_close(states[:, :, -1, 1::2], last)
    *found, dz, again = selective_scan_cuda.bwd(
        *tensors.values(), dout, states, out, room[:, 6:], True, True
    )
    assert dz.data_ptr() == room[:, 6:].data_ptr()
    for value, expected in zip(
        [room[:, 6:], again, *found], [grads.pop("z"), y, *grads.values()], strict=True
    ):
        assert_close(value, expected)
    bare = [*tensors.values()][:5] + [None] * 3
    assert len(selective_scan_cuda.fwd(*bare, False)) == 2
    assert selective_scan_cuda.bwd(*bare, dout, states, None, None, False, False)[5:] == [
        None,
        None,
    ]


@pytest.mark.parametrize("name", ["core", "oflex"])
def test_vmambas_extensions(installed, name):
    module, tensors = importlib.import_module(f"selective_scan_cuda_{name}"), _tensors()
    del tensors["z"]
    tensors |= {key: tensors[key].half() for key in ("u", "delta", "B", "C")}
    out, states = module.fwd(*tensors.values(), True, 1, *[True] * (name == "oflex"))
    dout = torch.randn_like(out)
    y, _, grads = _exact(tensors, dout)
    assert out.dtype == (torch.float32 if name == "oflex" else torch.float16)
    assert_close(out, y, 2e-5 if name == "oflex" else 1e-3)
    for value, key in zip(
        module.bwd(*tensors.values(), dout, states, True, 1), tensors, strict=True
    ):
        assert value.dtype == tensors[key].dtype
        assert_close(value, grads[key], 1e-3)


def test_channels_that_share_a_step(installed):
    import selective_scan_cuda_oflex as module

    u, delta, A, B, C, D, _, bias = _tensors().values()
    shared = (delta[:, :2], bias[:2])
    each = (delta[:, [0, 0, 0, 1, 1, 1]], bias[[0, 0, 0, 1, 1, 1]])
    found, expected = (module.bwd(u, d, A, B, C, D, b, u, None, True, 1) for d, b in (shared, each))
    assert_close(found[1], expected[1].unflatten(1, (2, 3)).sum(2))


def test_mambas_parameters(installed):
    from mamba_ssm.modules.mamba_simple import Mamba

    names = "A_log D in_proj.weight conv1d.weight conv1d.bias x_proj.weight"
    names += " dt_proj.weight dt_proj.bias out_proj.weight"
    assert list(Mamba(10).state_dict()) == names.split()


def test_a_flat_rowscale_and_the_norms_dropout(installed):
    from mamba_ssm.ops.triton.layer_norm import RMSNorm, rms_norm_fn

    x, scale, norm = torch.randn(2, 3, 8), torch.rand(6), RMSNorm(8, dropout_p=0.5)
    total = rms_norm_fn(x, norm.weight, None, rowscale=scale, prenorm=True)[1]
    assert_close(total, x * scale.view(2, 3, 1))
    assert RMSNorm(8).drop is None and not norm(x).all()
    norm.drop.p = 0
    assert norm(x).all()


@pytest.mark.parametrize("spelling", ["layernorm", "layer_norm"])
def test_norms(installed, spelling):
    module = importlib.import_module(f"mamba_ssm.ops.triton.{spelling}")
    x, residual, weight, bias = torch.randn(3, 8), torch.randn(3, 8), torch.rand(8), torch.rand(8)
    total = x + residual
    y, kept = module.layer_norm_fn(x, weight, bias, residual, eps=0.1, prenorm=True)
    assert_close(y, F.layer_norm(total, [8], weight, bias, 0.1))
    assert kept.equal(total)
    unit = total / (total.square().mean(1, keepdim=True) + 1e-5).sqrt()
    assert_close(module.rms_norm_fn(x, weight, None, residual=residual, eps=1e-5), unit * weight)
    assert_close(module.RMSNorm(8)(x, residual), unit)
    results = module.RMSNorm(8)(x.half(), prenorm=True, residual_in_fp32=True)
    assert [t.dtype for t in results] == [torch.float16, torch.float32]
