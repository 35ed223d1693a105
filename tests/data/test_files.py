"""Every file that is written appears whole, or leaves the earlier one."""

import os
import stat

import pytest

import scanfuse as sf
from scanfuse.data import files
from scanfuse.data.images.formats import FORMATS
from scanfuse.runtime import plots
from tests.pictures import disk_full_at, load, pairs, save, scene
from tests.support import TINY_C2, tiny_c2ssm, tiny_mambasr


def _contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _check_full_disk(write, path, points=(0, 0.5, 1)):
    write()
    last = path.stat().st_size - 1
    path.write_bytes(b"the only copy")
    before = _contents(path.parent)
    for share in points:
        with pytest.raises(OSError) as failure, disk_full_at(int(share * last)):
            write()
        assert str(failure.value) == f"{path} cannot be written: File too large"
        assert _contents(path.parent) == before


@pytest.mark.parametrize("name", FORMATS)
def test_a_full_disk_and_an_image(tmp_path, name):
    source, model = save(tmp_path / "a.png", scene()), tiny_mambasr()
    path = tmp_path / f"b{FORMATS[name].suffixes.split()[0]}"
    _check_full_disk(lambda: sf.upscale(source, path, 2, weights=model, force=True), path)


def test_a_full_disk_and_a_checkpoint(tmp_path):
    model = tiny_c2ssm()
    _check_full_disk(lambda: sf.save(model, tmp_path / "model"), tmp_path / "model")


@pytest.mark.parametrize("suffix", plots.SUFFIXES)
def test_a_full_disk_and_a_plot(tmp_path, suffix):
    path, log = tmp_path / f"a{suffix}", [{"step": 1, "loss": 1}]
    _check_full_disk(lambda: plots.training(log, path), path, points=[0.9])


def test_a_full_disk_and_a_folder_in_place(tmp_path):
    before = _contents(pairs(tmp_path))
    with disk_full_at(200):
        outcome = sf.upscale(tmp_path, tmp_path, 2, weights=tiny_mambasr(), force=True)
    assert set(outcome.failed) == set(map(str, before)) and _contents(tmp_path) == before


def test_a_full_disk_and_a_run(tmp_path):
    data, run, saved = pairs(tmp_path / "data"), tmp_path / "run", {}
    settings = {"config": TINY_C2, "steps": 2, "batch": 1, "crop": 16, "save_every": 1}

    def stop(_):
        saved.update(_contents(run))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sf.train("c2ssm", data, run, **settings, on_checkpoint=stop)
    with (
        pytest.raises(OSError, match=r"resume\.pt cannot be written"),
        disk_full_at(len(saved[run / "resume.pt"]) - 1),
    ):
        sf.train("c2ssm", data, run, **settings)
    assert _contents(run) == saved


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := save(tmp_path / "a.png", scene())).chmod(mode)
    sf.upscale(path, path, 2, weights=tiny_mambasr(), force=True)
    assert load(path).shape == (48, 64, 3) and stat.S_IMODE(path.stat().st_mode) == mode


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    (tmp_path / "a").touch(0o600)
    with files.atomically(tmp_path / "a") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


def test_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "usual").touch()
    files.write(tmp_path / "ours", b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_file_is_synced_before_it_takes_the_place(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_bytes(b"old")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.fstat(file), path.read_bytes())))
    files.write(path, b"newer")
    (file, then), (folder, at_last) = seen
    assert (file.st_size, then, at_last) == (5, b"old", b"newer") and stat.S_ISDIR(folder.st_mode)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(OSError, match="a device or a pipe"):
        files.write(tmp_path / "a", b"")
    assert (tmp_path / "a").is_fifo()
