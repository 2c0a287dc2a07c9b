import gc
import os

os.environ.update(
    OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", GLOO_SOCKET_IFNAME="lo"
)

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Collections, here and in forked loader workers, then skip the imported packages."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests run on the CPU, also where there is a GPU, unless they are marked."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def reused_ranks():
    """Processes that a file's tests share, for scenarios that cost less than starting them does."""
    import ranks

    with ranks.Reused() as reused:
        yield reused
