"""Every example in the README, in docs/ and in examples/ runs."""

import re
import shlex

import pytest

from scanfuse import cli
from tests.pictures import pairs, save, scene
from tests.support import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Appended to the manual's commands, to make the same work small.
SHRUNK = {
    "bench": "--small --no-compile --match=forward --max-seconds=0",
    "profile": "--size=32x24",
    "train": "--steps=1 --batch=1 --crop=8 --accumulate=1",
}


def _shrunk(words):
    if "--shape" in words:
        return [*(re.sub(r"x\d+x\d+$", "x4x5", word) for word in words), "--no-compile"]
    if words[0] == "profile" and "--size" in words:
        return [re.sub(r"^\d+x\d+$", "32x24", word) for word in words]
    return [*words, *SHRUNK.get(words[0], "").split()]


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    for name in ("photo.jpg", "photos/a.png", "dark/a.png", "T91/a.png", "Set5/a.png"):
        save(tmp_path / name, scene(40, 48))
    pairs(tmp_path / "pairs")
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if _blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks(page, desk):
    (desk / "page.py").write_text("\n".join([*_blocks(page, "python"), "print('the end')"]))
    assert run("page.py", cwd=desk).stdout.endswith("the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands(page, desk, monkeypatch):
    if page.name == "export.md":
        pytest.importorskip("onnxruntime")
    monkeypatch.setattr("scanfuse.measure.bench.sweep.ROUNDS", 1)
    for line in "".join(_blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "scanfuse" in words[:-1] and words[0] in ("scanfuse", "torchrun"):
            arguments = _shrunk(words[words.index("scanfuse") + 1 :])
            with pytest.raises(SystemExit) as ended:
                cli.main(arguments)
            assert ended.value.code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_files(script, tmp_path):
    assert run(script, cwd=tmp_path).stdout
