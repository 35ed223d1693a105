import json

import numpy as np
import pytest

from scanfuse.runtime import memory
from tests.pictures import save, scene
from tests.support import run

V1 = "memory.limit_in_bytes", "total_cache 500\ntotal_rss 90\ntotal_shmem 10\n"
V2 = "memory.max", "anon 90\nfile 500\nshmem 10\n"


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", V2, {"": 1000}),
        ("0::/job/step", V2, {"job/step": "max", "job": 1000, "": 5000}),
        ("5:cpu:/\n4:memory:/job/step\n0::/", V1, {"memory/job/step": 1000, "memory": 2**63}),
        ("4:memory:/docker/abc", V1, {"memory": 1000}),
    ],
    ids=["v2", "nested", "v1", "v1 in a container"],
)
def test_cgroups(tmp_path, membership, files, limits):
    contents = {"proc/self/cgroup": membership}
    for group, limit in limits.items():
        contents[f"sys/fs/cgroup/{group}/{files[0]}"] = f"{limit}\n"
        contents[f"sys/fs/cgroup/{group}/memory.stat"] = files[1]
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(memory.room_in_cgroups(tmp_path)) == 900


UNDER_A_LIMIT = """
import json, pathlib, resource, scanfuse as sf
from scanfuse.inference import footprint

def failures(output):
    outcome = sf.upscale("in", output, 2, device="cpu")
    print(json.dumps([outcome.written, outcome.failed]))

sf.upscale("in/a.png", "first.png", 2, device="cpu")
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (500 << 20), resource.RLIM_INFINITY))
failures("out")
footprint.estimate = lambda *_: 0  # as if it fell short
failures("again")
"""


def test_one_image_too_large_for_ulimit_does_not_end_the_folder(tmp_path):
    for name, pixels in {"a": scene(), "b": np.zeros((2400, 2400), np.uint8), "c": scene()}.items():
        save(tmp_path / "in" / f"{name}.png", pixels)
    lines = run("-c", UNDER_A_LIMIT, cwd=tmp_path).stdout.splitlines()
    for line, cause in zip(lines, ("needs about", "ran out of memory"), strict=True):
        written, failed = json.loads(line)
        assert len(written) == 2 and cause in failed["in/b.png"]
