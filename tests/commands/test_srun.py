"""Under ``srun batchfit run``, one task searches for all. The tasks are started here, with srun's variables."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TASK = """
rank = int(os.environ["SLURM_PROCID"])
torch.distributed.init_process_group("gloo", rank=rank, world_size=int(os.environ["SLURM_NTASKS"]))
model = nn.parallel.DistributedDataParallel(model)
note(rank, "BATCHFIT_START" in os.environ, int(sys.argv[2]))
for (x,) in DataLoader(TensorDataset(torch.ones(64, 4)), size):
    train(x)
del model  # gloo's threads can abort an interpreter that shuts down around them
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def srun(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.makedirs("shared", exist_ok=True)
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "XDG_CACHE_HOME": os.path.abspath("cache")}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, "-m", "batchfit", "run", "--shared-folder", "shared", "--allow-writes", "notes", *words]
    tasks = [
        subprocess.Popen(command, env=os.environ | job | {"SLURM_PROCID": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    return [(task.communicate(timeout=200)[1], task.returncode) for task in tasks]


def test_the_first_task_searches_for_the_jobs_ranks_and_all_run_at_its_size(script):
    program = script(TASK)
    ends = srun("--max-size", "8", "--target-batch-size", "32", "--", *program.command, "{accumulation_steps}")
    assert [status for _, status in ends] == [0, 0], ends
    assert {rank for _, rank, is_trial, _ in program.notes() if is_trial} == {0}
    assert sorted(row for row in program.notes() if not row[2]) == [[8, 0, False, 2], [8, 1, False, 2]]


def test_a_failed_search_ends_every_task(script):
    program = script("")
    Path("train.py").write_text("raise SystemExit('no data')")
    (_, first), (message, second) = srun("--", *program.command)
    assert first
    assert second
    assert "The first task's search failed" in message
