"""`Accelerator.profile`."""

import json
import os
from pathlib import Path

import pytest
import torch

from paceline import Accelerator, PacelineWarning
from paceline.tracking.profiler import ProfileKwargs


def test_profiler_writes_a_trace_for_each_cycle_of_its_schedule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = []

    def count(profiler):
        counts.extend(it.count for it in profiler.key_averages() if it.key == "aten::mm")

    schedule = {"wait": 1, "warmup": 1, "active": 2}
    options = ProfileKwargs(["cpu"], schedule, count, record_shapes=True, output_trace_dir="traces")
    accelerator = Accelerator(kwargs_handlers=[options])
    with accelerator.profile() as profiler:
        for size in range(1, 9):
            torch.ones(size, size) @ torch.ones(size, size)
            profiler.step()
    traces = [json.loads(Path("traces", name).read_text()) for name in sorted(os.listdir("traces"))]
    sizes = [[it["args"]["Input Dims"][0][0] for it in t["traceEvents"] if it["name"] == "aten::mm"] for t in traces]
    assert (sizes, counts) == ([[3, 4], [7, 8]], [2, 2])
    with pytest.warns(PacelineWarning, match="no active step"), accelerator.profile():
        pass
    with accelerator.profile(ProfileKwargs(with_flops=True)) as profiler:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert sum(it.flops for it in profiler.key_averages()) == 2 * 4**3
