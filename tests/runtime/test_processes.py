"""The library's calls in a script that torchrun starts."""

from tests.pictures import pairs
from tests.support import TORCHRUN, run

SCRIPT = """
import os, time
import torch.distributed as dist
import scanfuse as sf

rank, options = int(os.environ["RANK"]), {"scale": 2, "device": "cpu"}
alone = sf.evaluate("gt", **options, distributed=False).mean.model["psnr"]
for turn in range(4):
    time.sleep(0.2 * (turn % 2 == rank))  # each in turn comes late
    assert abs(sf.evaluate("gt", **options).mean.model["psnr"] - alone) < 1e-3

dist.init_process_group("gloo")
if rank == 0:
    assert len(sf.upscale("gt", "by one", **options).written) == 3
    assert len(sf.evaluate("gt", **options).images) == 3
assert len(sf.upscale("gt", "by both", **options, distributed=True).written) == 3
dist.barrier()
dist.destroy_process_group()
"""


def test_calls_together_and_alone(tmp_path):
    (pairs(tmp_path) / "script.py").write_text(SCRIPT)
    run(*TORCHRUN, "script.py", cwd=tmp_path, timeout=600)
    for folder in ("by one", "by both"):
        assert sorted(p.name for p in (tmp_path / folder).iterdir()) == ["0.png", "1.png", "2.png"]
