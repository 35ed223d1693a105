"""No result takes the place of an input, and no picture is enlarged twice."""

import numpy as np
import pytest

import scanfuse as sf
from tests.pictures import load, save, scene
from tests.support import tiny_mambasr


def _doubled(source, destination):
    return sf.upscale(source, destination, 2, weights=tiny_mambasr(), force=True)


@pytest.mark.parametrize("name", ["a.png", "x.png"])  # before "raw" in order, and after
def test_a_result_does_not_replace_another_input(tmp_path, name):
    outer = save(tmp_path / "raw" / name, scene())
    inner = save(tmp_path / "raw" / "raw" / name, scene(10, 10))
    outcome = _doubled(tmp_path / "raw", tmp_path)
    assert np.array_equal(load(outer), scene()) and load(tmp_path / name).shape == (48, 64, 3)
    assert outcome.failed == {str(inner): f"{outer} is not written, as it is the input {outer}"}


def test_links_to_one_file_are_enlarged_once(tmp_path):
    picture = save(tmp_path / "m" / "m.png", scene())
    for name in ("a.png", "z.png"):
        (tmp_path / name).symlink_to(picture)
    (tmp_path / "zz.png").symlink_to("a.png")
    (tmp_path / "hard.png").hardlink_to(picture)
    (tmp_path / "n").symlink_to("m")
    outcome = _doubled(tmp_path, tmp_path)
    assert not outcome.failed and (tmp_path / "z.png").is_symlink()
    assert [load(path).shape for path in outcome.written] == [(48, 64, 3)] * 6


def test_a_file_outside_is_not_changed_through_its_link(tmp_path):
    outside = save(tmp_path / "original.png", scene())
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.png").symlink_to(outside)
    (tmp_path / "in" / "b.png").symlink_to("a.png")
    outcome = _doubled(tmp_path / "in", tmp_path / "in")
    assert [load(path).shape for path in outcome.written] == [(48, 64, 3)] * 2
    assert np.array_equal(load(outside), scene())


def test_two_results_do_not_share_a_place(tmp_path):
    for seed, name in enumerate("ab"):
        save(tmp_path / "in" / name / "x.png", scene(seed=seed))
    (tmp_path / "out" / "a").mkdir(parents=True)
    (tmp_path / "out" / "b").symlink_to("a")
    outcome = _doubled(tmp_path / "in", tmp_path / "out")
    assert len(outcome.written) == 1 and "is also" in outcome.failed[str(tmp_path / "in/b/x.png")]
