"""Real processes, over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sampling import in_turn, sample

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(HERE.parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
TIME_LIMIT = 240


def run_ranks(suite, world, folder):
    logs = [folder / f"rank{rank}.log" for rank in range(world)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                HERE / "ranks.py",
                suite,
                str(rank),
                str(world),
                folder / "store",
            ]
            with log.open("w") as file:
                processes.append(subprocess.Popen(command, env=ENVIRONMENT, stderr=file))
        return [process.wait(TIME_LIMIT) for process in processes], [
            log.read_text() for log in logs
        ]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    ("suite", "world"),
    [
        ("uneven_memory", 3),
        pytest.param("one_rank_fails", 2, marks=in_turn),
        ("collectives_in_forward", 2),
        ("accumulating", 2),
        ("sharded", 2),
    ],
)
def test_every_rank_ends_on_the_uncapped_result_after_as_many_collectives(suite, world, tmp_path):
    if suite == "sharded" and not hasattr(
        pytest.importorskip("torch.distributed.fsdp"), "fully_shard"
    ):
        pytest.skip("this PyTorch has no FSDP2")
    codes, logs = run_ranks(suite, world, tmp_path)
    assert codes == [0] * world, "\n".join(log[-1500:] for log in logs)
    assert "oomguard: rank 1, step " in logs[1]


def test_a_rank_that_cannot_recover_names_itself_and_the_others_do_not_hang(tmp_path):
    codes, logs = run_ranks("hopeless", 2, tmp_path)
    assert all(codes) and "Memory ran out on rank 1 in forward" in logs[1]
    assert "Timed out" not in logs[0]


@pytest.mark.parametrize(
    "way", sample(["torchrun", "accelerate", "fabric", "ddp", "ddp_spawn"], 1, seed=2)
)
def test_launchers_and_wrappers(way, tmp_path):
    if way != "torchrun":
        pytest.importorskip("accelerate" if way == "accelerate" else "lightning")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [HERE / "two_ranks.py", way]
    if way in ("torchrun", "accelerate"):
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
        launcher += ["--master-addr", "127.0.0.1", "--master-port", port]
        command = [*launcher, "-m", "oomguard", "run", *command]
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert all(report["error"] < 1e-12 and report["steps"] == 3 for report in reports)
    assert [report["plans"][:1] for report in reports] == [[], ["split"]]
