import gc
import os

os.environ.update(
    OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", GLOO_SOCKET_IFNAME="lo"
)

# No client of an object store may look for real credentials, or for a metadata service.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_EC2_METADATA_DISABLED="true",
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


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    import object_store

    with object_store.running(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """A place of its own on a real MinIO, with the endpoint in the environment."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    return minio.new_place()
