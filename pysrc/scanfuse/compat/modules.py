"""Makes `import mamba_ssm`, and the imports of its and VMamba's extensions, find our stand-ins."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import warnings
from types import ModuleType
from typing import Any

from scanfuse.compat import blocks, causal, generation, inner, mamba, norms, scans, spatial
from scanfuse.dispatch.checks import check_choice

# The class that each calls Mamba, and the release of mamba_ssm that it says it is.
FORKS = {
    None: (mamba.Mamba, "2.3.2"),
    "vim": (mamba.Mamba, "1.1.1"),
    "localmamba": (mamba.Mamba, "1.1.1"),
    "videomamba": (mamba.VideoMamba, "1.0.1"),
    "segmamba": (mamba.SegMamba, "1.0.1"),
}


def _named(module: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _text_only(*names: str) -> dict[str, Any]:
    return {name: generation.for_text_only(name) for name in names}


def _with_refs(functions: dict[str, Any]) -> dict[str, Any]:
    return functions | {name.replace("_fn", "_ref"): f for name, f in functions.items()}


_SCANS = _named(scans, "selective_scan_fn") | _named(inner, "mamba_inner_fn", "bimamba_inner_fn")
_NORMS = _named(norms, "RMSNorm", "layer_norm_fn", "rms_norm_fn")
_FIRST_NORMS = {"layer_norm_fn": norms.first_layer_norm_fn, "rms_norm_fn": norms.first_rms_norm_fn}
_CONVOLUTIONS = _named(causal, "causal_conv1d_fn", "causal_conv1d_update")
_LANGUAGE_MODEL = {"MambaLMHeadModel": generation.MambaLMHeadModel}

MODULES: dict[str, dict[str, Any]] = {
    "mamba_ssm": _SCANS | _LANGUAGE_MODEL,
    "mamba_ssm.models": {},
    "mamba_ssm.models.mixer_seq_simple": {"_init_weights": blocks.init_weights} | _LANGUAGE_MODEL,
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.block": {"Block": blocks.Block},
    "mamba_ssm.modules.mamba_simple": {"Block": blocks.FirstBlock},
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": _with_refs(_SCANS)
    | _named(inner, "mamba_inner_fn_no_out_proj"),
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
    "mamba_ssm.ops.triton.layernorm": _NORMS | _FIRST_NORMS,
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": _named(generation, "InferenceParams", "GenerationMixin")
    | _text_only("decode", "sample"),
    "mamba_ssm.utils.hf": _text_only("load_config_hf", "load_state_dict_hf"),
    "causal_conv1d": _CONVOLUTIONS,
    "causal_conv1d.causal_conv1d_interface": _CONVOLUTIONS,
    "causal_conv1d_cuda": {
        "causal_conv1d_fwd": causal.forward,
        "causal_conv1d_bwd": causal.backward,
        "causal_conv1d_update": causal.update,
    },
    "selective_scan_cuda": {"fwd": scans.forward, "bwd": scans.backward},
    "selective_scan_cuda_core": {"fwd": scans.core_forward, "bwd": scans.core_backward},
    "selective_scan_cuda_oflex": {"fwd": scans.oflex_forward, "bwd": scans.core_backward},
    "selective_scan_cuda_oflex_rh": {"fwd": spatial.forward, "bwd": spatial.backward},
    "Dwconv": {},
    "Dwconv.dwconv_layer": _named(spatial, "DepthwiseFunction", "DwConv2d"),
}


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in MODULES


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in MODULES:
            return None
        return importlib.machinery.ModuleSpec(name, self, origin="scanfuse", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES[module.__name__])


_importer = _Importer()


def install(fork: str | None = None) -> list[str]:
    """Supplies the modules that it returns the names of. Call it before importing the model.

    Where a real one is installed, ours takes its place in this process, with a warning.

    Args:
        fork: "vim", "videomamba", "segmamba" or "localmamba", for that project's defaults where
            the arguments of `Mamba` do not settle them. None is mamba_ssm itself.
    """
    check_choice("fork", fork, tuple(FORKS))
    if _importer not in sys.meta_path:
        real = [
            m for m in MODULES if "." not in m and (m in sys.modules or importlib.util.find_spec(m))
        ]
        imported = [name for name in sys.modules if _is_ours(name)]
        for name in imported:
            del sys.modules[name]
        sys.meta_path.insert(0, _importer)
        if real:
            late = (
                " Code that has already imported from there keeps what it got." if imported else ""
            )
            warnings.warn(
                f"scanfuse now stands in for the installed {', '.join(real)}.{late}", stacklevel=2
            )
    for name in MODULES:
        importlib.import_module(name)
    layer, version = FORKS[fork]
    vars(sys.modules["mamba_ssm"]).update(Mamba=layer, __version__=version)
    vars(sys.modules["mamba_ssm.modules.mamba_simple"]).update(Mamba=layer)
    return list(MODULES)
