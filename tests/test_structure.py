import ast
import re
import subprocess
import sys

from tests.support import ROOT, run

# Each may import its own level and those below.
LEVELS = [
    {"version", "torch_private", "_triton"},
    {"backends", "reference", "data"},
    {"dispatch", "runtime"},
    {"ops"},
    {"nn", "orders"},
    {"models", "compat"},
    {"checkpoints"},
    {"inference"},
    {"training", "measure"},
    {"cli", "__init__"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def _imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def _level_name(parts):
    return "torch_private" if "torch_private" in parts else parts[0]


def _edges():
    package = ROOT / "pysrc" / "scanfuse"
    for path in package.rglob("*.py"):
        owner = _level_name(path.relative_to(package).with_suffix("").parts)
        yield from ((owner, _level_name(n[1:])) for n in _imports(path) if n[0] == "scanfuse")


def test_imports_point_one_way():
    assert {(a, b) for a, b in _edges() if a != b and LEVEL[b] >= LEVEL[a]} == set()


def test_layers_and_models_know_no_back_end():
    assert not {a for a, b in _edges() if b == "backends"} & {"nn", "models", "compat"}


def test_triton_kernels_import_nothing_of_the_package():
    names = {name[0] for path in (ROOT / "triton_kernels").rglob("*.py") for name in _imports(path)}
    assert names <= {"torch", "triton", *sys.stdlib_module_names}


def test_importing_is_silent_and_light():
    script = "import sys, torch; before = set(sys.modules); import scanfuse;"
    script += "sys.exit(' '.join(set(sys.modules) - before))"
    result = run("-W", "error", "-c", script, check=False)
    loaded = result.stderr.split()
    assert result.stdout == "" and len(result.stderr.splitlines()) == 1 and "scanfuse" in loaded
    heavy = (
        "matplotlib",
        "OpenImageIO",
        "PIL",
        "imagecodecs",
        "tifffile",
        "rich",
        "typer",
        "safetensors",
        "torch._dynamo",
        "sympy",
        "mamba_ssm",
    )
    assert [name for name in loaded if name.startswith(heavy)] == []


def test_native_modules_do_not_link_to_torch():
    import scanfuse._cpu_baseline as module

    for path in type(ROOT)(module.__file__).parent.glob("*.so"):
        linked = subprocess.check_output(["ldd", path], text=True)
        assert "libc.so" in linked and not any(
            name in linked for name in ("torch", "c10", "cudart")
        )


def _constants(folder, pattern):
    """By name, with kNormFloor and NORM_FLOOR spelt alike."""
    sources = (p for p in (ROOT / folder).rglob("*") if p.is_file() and p.suffix != ".pyc")
    found = (pair for path in sources for pair in re.findall(pattern, path.read_text(), re.M))
    return {(name.replace("_", "").lower(), float(value)) for name, value in found}


def test_the_kernels_constants_are_the_references():
    number = r"(\d[\d.e-]*)"
    defined = _constants("pysrc/scanfuse/reference", rf"^([A-Z_]+) = {number}")
    copied = _constants("csrc", rf"constexpr float k(\w+) = {number}f")
    copied |= _constants("triton_kernels", rf"^([A-Z_]+) = tl.constexpr\({number}\)")
    shared = {(name, value) for name, value in copied if name in dict(defined)}
    assert {"normfloor", "stdeps"} <= dict(shared).keys()
    assert shared <= defined
