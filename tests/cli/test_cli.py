import json

import pytest

from scanfuse import cli
from scanfuse.cli.common import parse_settings
from tests.pictures import load, pairs, save, scene
from tests.support import TORCHRUN, heed_ctrl_c, run


@pytest.fixture
def scanfuse(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return command


def test_info(scanfuse):
    assert "reference  ready" in scanfuse("info")[1]
    assert (
        json.loads(scanfuse("info", "--json")[1])["backends"]["cpu"]["unavailable_because"] is None
    )


def test_check(scanfuse):
    status, out, _ = scanfuse("check")
    assert status == 0 and "passed, 0 failed" in out


def test_bench(scanfuse, tmp_path):
    arguments = "bench", "fourier", "--small", "--match=48x48", "--no-compile"
    assert "channels-last" in scanfuse(*arguments, "--plot", tmp_path / "plot.png")[1]
    assert load(tmp_path / "plot.png").std() > 0
    (result,) = json.loads(scanfuse(*arguments, "--json")[1])["results"]
    assert [timing["name"] for timing in result["timings"]] == [
        "scanfuse",
        "eager",
        "channels-last",
    ]


def test_profile(scanfuse, tmp_path):
    image = save(tmp_path / "a.png", scene())
    out = scanfuse("profile", "c2ssm", image, "--train", "--plot", tmp_path / "plot.png")[1]
    assert "32x24, training, with initial weights" in out and "decoder_level1 backward" in out
    assert load(tmp_path / "plot.png").std() > 0
    arguments = (
        "profile",
        "mambasr",
        "--size=60x30",
        "--scale=3",
        "--weights=mambasr-tiny",
        "--json",
    )
    assert json.loads(scanfuse(*arguments)[1])["case"] == "mambasr, 20x10 to 60x30, forward"


def test_a_dry_run(scanfuse):
    def counts(*options):
        command = "profile", "mambasr", "--weights=mambasr-tiny", "--size=64x48", "--dry-run"
        return json.loads(scanfuse(*command, "--json", *options)[1])

    one, two, mixed = counts(), counts("--batch=2"), counts("--precision=bfloat16")
    assert two["multiply_adds"] == pytest.approx(2 * one["multiply_adds"], rel=0.05)
    assert "bfloat16" in mixed["product_flops"] and "bfloat16" not in one["product_flops"]
    assert mixed["case"] == "mambasr, 16x12 to 64x48, bfloat16 autocast, forward"
    out = scanfuse("profile", "c2ssm", "--size=15360x8640", "--dry-run")[1]
    assert "GB moved" in out and "counted, not run" in out and "GiB" in out


def test_upscale_names_a_broken_file_and_fails(scanfuse, tmp_path):
    save(tmp_path / "in" / "a.png", scene())
    (tmp_path / "in" / "[red]\x1b[2J.png").touch()
    status, out, err = scanfuse(
        "upscale", tmp_path / "in", "-o", tmp_path / "out", "--size", "50X40"
    )
    assert status == 1 and "1 failed" in out and r"[red]\x1b[2J.png" in err and "\x1b" not in err
    assert load(tmp_path / "out" / "a.png").shape == (40, 50, 3)


def test_eval_prints_its_protocol(scanfuse, tmp_path):
    save(tmp_path / "[bold]a.png", scene())
    out = scanfuse("eval", tmp_path, "--scale", 2)[1]
    assert (
        "[bold]a.png" in out and "bicubic PSNR" in out and "BT.601 luma, less a border of 2" in out
    )


def test_eval_and_train_say_what_was_paired(scanfuse, tmp_path):
    target = save(tmp_path / "HR" / "baby.png", scene(48, 48))
    for scale in (2, 4):
        source = tmp_path / "LR_bicubic" / f"X{scale}" / f"babyx{scale}.png"
        save(source, scene(48, 48)[::scale, ::scale])
    told = f"1 pair with targets in {target.parent}, such as {source} to {target}"
    assert f"{told}; degraded by jpeg 40" in scanfuse("eval", tmp_path, "--scale=4", "--jpeg=40")[1]
    small = "--weights=mambasr-tiny", "--steps=1", "--batch=1", "--crop=8", "--scale=4"
    assert told in scanfuse("train", "mambasr", tmp_path, "-o", tmp_path / "run", *small)[2]


@pytest.mark.parametrize("option", ["--local-rank=0", "--local_rank 0", ""])
def test_what_launchers_and_schedulers_leave(scanfuse, tmp_path, monkeypatch, option):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "-a.png", scene())
    arguments = *option.split(), "upscale", "-o", "b.png", "--scale=2", "--", "-a.png"
    assert scanfuse(*arguments)[:2] == (0, "wrote b.png\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile unet", "model must be one of"),
        ("profile c2ssm --size 4k", "a size is WIDTHxHEIGHT"),
        ("profile c2ssm --size 900000x900000", "needs about"),
        ("profile c2ssm --set colour=3", "c2ssm has no setting colour"),
        ("profile c2ssm --dry-run --device cpu", "a dry run takes no device"),
        ("profile c2ssm --dry-run --plot a.png", "no times to plot"),
        ("profile c2ssm --precision bfloat16 --dtype float16", "give either --precision"),
        ("profile c2ssm --device tpu", "the device tpu cannot be used"),
        ("bench scna", "op must be one of scan,"),
        ("bench --plot chart.doc", "a plot's name must end in"),
        ("upscale absent.png -o out.png --scale 2", "No such file"),
        ("upscale absent.png -o out.png", "either scale or size"),
        ("eval absent --jpeg 40%", "jpeg must be a number from 1 to 100"),
        ("restore absent.png -o out.png", "restore needs --weights"),
    ],
)
def test_mistakes_get_one_line(scanfuse, arguments, message):
    status = scanfuse(*arguments.split())[0]
    assert message in status and "\n" not in status


def test_settings():
    parsed = parse_settings(
        ["widths=8,8,16", "mixer=None", "fft-conv=False", "encoder=rdn", "expand=1.5"]
    )
    assert parsed == {
        "widths": [8, 8, 16],
        "mixer": None,
        "fft_conv": False,
        "encoder": "rdn",
        "expand": 1.5,
    }


def test_two_processes_share_a_folder(scanfuse, tmp_path):
    launcher = *TORCHRUN, "-m", "scanfuse"
    source, common = pairs(tmp_path) / "gt", ("--scale=2", "--device=cpu", "--json")
    # A file that both took would be refused the second time.
    outcome = json.loads(run(*launcher, "upscale", source, "-o", tmp_path / "out", *common).stdout)
    assert outcome == {
        "written": [str(tmp_path / "out" / f"{i}.png") for i in range(3)],
        "failed": {},
    }
    two = json.loads(run(*launcher, "eval", source, *common).stdout)
    one = json.loads(scanfuse("eval", source, *common)[1])
    assert [row["name"] for row in two["images"]] == ["0.png", "1.png", "2.png"]
    assert two["mean"]["model"] == pytest.approx(one["mean"]["model"], rel=1e-3)


def test_ctrl_c_does_not_wait_for_a_kernel(tmp_path):
    script = """
import hashlib, os, signal, threading
from scanfuse.data import files
from scanfuse.cli.interrupt import interruptible
with interruptible(), files.atomically("result.txt") as partial:
    partial.write(b"half")
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # native code that runs for minutes
"""
    result = run("-c", script, cwd=tmp_path, check=False, timeout=120, preexec_fn=heed_ctrl_c)
    assert result.returncode == 130
    assert list(tmp_path.iterdir()) == []
