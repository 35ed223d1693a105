"""Makes `import mamba_ssm`, and the imports of its and VMamba's extensions, find our stand-ins."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import warnings
from types import ModuleType
from typing import Any

from scanfuse.compat import mamba, norms, scans

_SCANS = dict.fromkeys(("selective_scan_fn", "selective_scan_ref"), scans.selective_scan_fn)
_NORMS = {name: getattr(norms, name) for name in ("RMSNorm", "layer_norm_fn", "rms_norm_fn")}
_FIRST_NORMS = {"layer_norm_fn": norms.first_layer_norm_fn, "rms_norm_fn": norms.first_rms_norm_fn}

MODULES: dict[str, dict[str, Any]] = {
    "mamba_ssm": {"Mamba": mamba.Mamba, "selective_scan_fn": scans.selective_scan_fn},
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.mamba_simple": {"Mamba": mamba.Mamba},
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": _SCANS,
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
    "mamba_ssm.ops.triton.layernorm": _NORMS | _FIRST_NORMS,
    "selective_scan_cuda": {"fwd": scans.forward, "bwd": scans.backward},
    "selective_scan_cuda_core": {"fwd": scans.core_forward, "bwd": scans.core_backward},
    "selective_scan_cuda_oflex": {"fwd": scans.oflex_forward, "bwd": scans.core_backward},
}


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in MODULES


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Every module is a package, so that Python asks here for any name that one of them lacks."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name in MODULES:
            return importlib.machinery.ModuleSpec(name, self, origin="scanfuse", is_package=True)
        if _is_ours(name):
            supplied = "".join(
                f"\n  {m}: {', '.join(names)}" for m, names in MODULES.items() if names
            )
            raise ImportError(f"scanfuse does not supply {name}. It supplies:{supplied}")
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES[module.__name__])


_importer = _Importer()


def install() -> list[str]:
    """Supplies the modules that it returns the names of. Call it before importing the model.

    Where a real one is installed, ours takes its place in this process, with a warning.
    """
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
    return list(MODULES)
