"""macOS and Windows, as far as taking away what they lack can show."""

import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, mmap, os, select, signal, sys
import psutil, torch, torch._dynamo, torch.distributed.elastic.multiprocessing.errors, tqdm.auto

def remove(module, names):
    for name in names.split():
        vars(module).pop(name, None)

remove(os, "memfd_create sched_getaffinity sched_setaffinity posix_fadvise")
remove(mmap, "MADV_HUGEPAGE MADV_REMOVE")
platform = sys.platform
if sys.argv[1] == "win32":
    remove(signal, "SIGUSR1 SIGUSR2 SIGHUP SIGQUIT SIGKILL pthread_sigmask")
    remove(os, "register_at_fork setsid killpg getpgid pread")
    remove(select, "poll PIPE_BUF")
    remove(mmap, "MAP_PRIVATE PROT_READ PROT_WRITE MADV_DONTNEED")
    sys.modules.update(resource=None, fcntl=None, pwd=None)
    ctypes.CDLL = None
sys.platform = sys.argv[1]
from paceline import Accelerator
sys.platform = platform

for start in range(2):
    accelerator = Accelerator(project_dir=sys.argv[2])
    model = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader(torch.ones(6, 1), 2, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    accelerator.resume()
    for batch in loader:
        accelerator.backward(model(batch).sum())
        optimizer.step()
        accelerator.checkpoint()
        if not start:
            break
    accelerator.end_training()
print(accelerator.updates)
"""


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_one_process_trains_and_resumes(tmp_path, platform):
    result = subprocess.run([sys.executable, "-c", SCRIPT, platform, tmp_path], capture_output=True, text=True)
    assert result.stdout == "3\n", result.stderr
