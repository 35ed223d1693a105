"""Data sets, laid out as they are downloaded."""

import itertools
import re

import pytest

from scanfuse.data.pairs import find_pairs
from tests.pictures import save, scene


def _expand(pattern):
    """As a shell does with braces."""
    parts = re.split(r"\{(.*?)\}", pattern)
    choices = [part.split(",") if i % 2 else [part] for i, part in enumerate(parts)]
    return map("".join, itertools.product(*choices))


def _lay_out(root, patterns):
    """Each file for the pictures 1 and 2, whose number stands in place of #."""
    for number, pattern in itertools.product((1, 2), patterns.split()):
        for name in _expand(pattern.replace("#", str(number))):
            save(root / name, scene(seed=number))


SETS = {
    "DIV2K": "DIV2K_{train,valid}_HR/000#.png DIV2K_{train,valid}_LR_x8/000#x8.png"
    " DIV2K_{train,valid}_LR_{bicubic,unknown}/{X2/000#x2,X3/000#x3,X4/000#x4}.png"
    " DIV2K_{train,valid}_LR_mild/000#x4m.png",
    "DIV2K, targets": "DIV2K_{train,valid}_HR/000#.png",
    "DIV2K, cut": "DIV2K_train_HR/000#.png DIV2K_train_LR_bicubic/X2/000#x2.png"
    " DIV2K_train_{HR_sub,LR_bicubic/X2_sub}/000#_s00{1,2}.png",
    "EDSR": "HR/baby#a.png LR_bicubic/{X2/baby#ax2,X3/baby#ax3,X4/baby#ax4}.png",
    "one folder": "HR/baby#a.png LR/baby#ax{2,4}.png",
    "BasicSR": "{GTmod12,original,LRbicx2,LRbicx3,LRbicx4}/baby#.png",
    "SelfExSR": "image_SRF_2/img_00#_SRF_2_{HR,LR,bicubic,SRCNN}.png"
    " image_SRF_4/img_00#_SRF_4_{HR,LR,bicubic,SRCNN}.png",
    "by scale": "x{2,3}/{HR,LR}/#.png",
    "LOL": "{our485,eval15}/{low,high}/#.png",
    "LOL v2": "{Train,Test}/{Low/low,Normal/normal}0000#.png",
    "GoPro": "{train,test}/GOPR037#_07_00/{blur,blur_gamma,sharp}/000047.png",
    "Rain100": "norain-00#.png rainy/rain-00#.png",
    "RainTrain": "{norain,rain,rainregion,rainstreak}-#.png",
    "Rain200": "rain_data_train_Light/{norain/norain-#,rain/norain-#x2}.png"
    " rain_data_test_Light/{norain/norain-#,rain/X2/norain-#x2}.png",
    "UHD-LL": "{training,testing}_set/{gt,input}/#_UHD_LL.JPG",
    "UHD-Blur": "{train/gt_new,train/input_new,test/gt300,test/input300}/VID_00#.jpg",
    "RealSR": "Canon_00#_{HR,LR4}.png",
    "tiles": "{HR,LR}/tile_0x#.png",
    "marked tiles": "HR/tile_0x#.png LR/tile_0x#x4.png",
    "marks": "gt/a#_GT.png lq/a#_lq.bmp",
}


@pytest.mark.parametrize(
    ("name", "scale", "purpose", "target", "source"),
    [
        ("DIV2K", 3, "train", "DIV2K_train_HR/000#.png", "DIV2K_train_LR_bicubic/X3/000#x3.png"),
        ("DIV2K", 4, "test", "DIV2K_valid_HR/000#.png", "DIV2K_valid_LR_bicubic/X4/000#x4.png"),
        ("DIV2K", 8, "test", "DIV2K_valid_HR/000#.png", "DIV2K_valid_LR_x8/000#x8.png"),
        ("DIV2K", None, "train", "DIV2K_train_HR/000#.png", None),
        ("DIV2K, targets", None, "train", "DIV2K_train_HR/000#.png", None),
        ("DIV2K, targets", 2, "test", "DIV2K_valid_HR/000#.png", None),
        (
            "DIV2K, cut",
            2,
            "train",
            "DIV2K_train_HR/000#.png",
            "DIV2K_train_LR_bicubic/X2/000#x2.png",
        ),
        ("EDSR", 4, "test", "HR/baby#a.png", "LR_bicubic/X4/baby#ax4.png"),
        ("EDSR", 2.5, "test", "HR/baby#a.png", None),
        ("one folder", 4, "test", "HR/baby#a.png", "LR/baby#ax4.png"),
        ("BasicSR", 3, "test", "GTmod12/baby#.png", "LRbicx3/baby#.png"),
        (
            "SelfExSR",
            4,
            "test",
            *(f"image_SRF_4/img_00#_SRF_4_{side}.png" for side in ("HR", "LR")),
        ),
        ("by scale", 3, "test", "x3/HR/#.png", "x3/LR/#.png"),
        ("LOL", None, "train", "our485/high/#.png", "our485/low/#.png"),
        ("LOL", None, "validation", "eval15/high/#.png", "eval15/low/#.png"),
        ("LOL v2", None, "test", "Test/Normal/normal0000#.png", "Test/Low/low0000#.png"),
        (
            "GoPro",
            None,
            "test",
            *(f"test/GOPR037#_07_00/{s}/000047.png" for s in ("sharp", "blur")),
        ),
        ("Rain100", None, "test", "norain-00#.png", "rainy/rain-00#.png"),
        ("RainTrain", None, "train", "norain-#.png", "rain-#.png"),
        (
            "Rain200",
            None,
            "test",
            "rain_data_test_Light/norain/norain-#.png",
            "rain_data_test_Light/rain/X2/norain-#x2.png",
        ),
        ("UHD-LL", None, "test", "testing_set/gt/#_UHD_LL.JPG", "testing_set/input/#_UHD_LL.JPG"),
        ("UHD-Blur", None, "train", "train/gt_new/VID_00#.jpg", "train/input_new/VID_00#.jpg"),
        ("UHD-Blur", None, "test", "test/gt300/VID_00#.jpg", "test/input300/VID_00#.jpg"),
        ("RealSR", None, "test", "Canon_00#_HR.png", "Canon_00#_LR4.png"),
        ("tiles", 2, "test", "HR/tile_0x#.png", "LR/tile_0x#.png"),
        ("marked tiles", None, "test", "HR/tile_0x#.png", "LR/tile_0x#x4.png"),
        ("marks", None, "test", "gt/a#_GT.png", "lq/a#_lq.bmp"),
    ],
)
def test_usual_sets(tmp_path, name, scale, purpose, target, source):
    _lay_out(tmp_path, SETS[name])
    assert find_pairs(tmp_path, scale=scale, purpose=purpose) == [
        tuple(side and tmp_path / side.replace("#", number) for side in (target, source))
        for number in "12"
    ]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (SETS["EDSR"], "×2, ×3, ×4: choose one with --scale"),
        ("{Set5,Set14}/{HR,LR}/#.png", r"several sets; name one of .*Set14, .*Set5"),
        ("{Real_captured,Synthetic}/{Train,Test}/{Low,Normal}/#.png", "several sets"),
        ("{before,after}/#.png", "look like a pair.*--inputs"),
        ("#_{day,night}.png", "look like a pair.*--inputs"),
        ("photos/a#.png LR_bicubic/X2/b#.png", "looks like a folder of inputs.*--inputs"),
        ("{HR,LR_nearest,LR_lanczos}/#.png", "in several ways.*--inputs"),
        ("#.png more/{gt,input}/#.png", "other images, and pairs further down"),
        ("HR/tile_0x#.png LR/tile_0x2.png", r"(?s)--inputs.*tile_0x1\.png has no partner"),
        ("HR/#.png LR/#.{jpg,bmp}", "would have the same partner"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, patterns, message):
    _lay_out(tmp_path, patterns)
    with pytest.raises(ValueError, match=message):
        find_pairs(tmp_path, purpose="test")


@pytest.mark.parametrize(
    ("patterns", "targets", "inputs", "first"),
    [
        ("{before,after}/#.png", "after", "before", ("after/1.png", "before/1.png")),
        ("#.png small/#.png", ".", "small", ("1.png", "small/1.png")),
        (SETS["EDSR"], "HR", "LR_bicubic", ("HR/baby1a.png", "LR_bicubic/X3/baby1ax3.png")),
    ],
)
def test_folders_named_by_hand(tmp_path, patterns, targets, inputs, first):
    _lay_out(tmp_path, patterns)
    found = find_pairs(tmp_path / targets, tmp_path / inputs, scale=3)
    assert len(found) == 2 and found[0] == tuple(tmp_path / name for name in first)


def test_different_pictures_of_one_name_are_no_pair(tmp_path):
    names = list(_expand("{cats,dogs}/{1,2}.png"))
    paths = [save(tmp_path / name, scene(seed=seed)) for seed, name in enumerate(names)]
    assert find_pairs(tmp_path) == [(path, None) for path in paths]
