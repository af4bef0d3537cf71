"""Two network namespaces as two nodes: one is killed, and the job finishes on the other.

Run as root on Linux, with iproute2: `python scripts/two_nodes.py`. It passes if every step had the examples of
a one-rank run, and the weights agree with that run's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

import treadle

STEPS = 200
NODES = {"treadle-a": "10.211.0.1", "treadle-b": "10.211.0.2"}


class Noting(treadle.Task):
    def __init__(self, notes: Path) -> None:
        super().__init__()
        self.weight, self.notes = torch.nn.Parameter(torch.ones((), dtype=torch.float64)), notes

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self.training:
            with self.notes.open("a") as file:
                print(json.dumps([self.current_step, int(os.environ.get("WORLD_SIZE", 1)), ids.tolist()]), file=file)
            time.sleep(0.03)
        return (self.weight * ids / 100 - 1).square().mean()


def train(folder: Path) -> None:
    settings = {"batch_size": 13, "steps": STEPS, "save_every": 10, "device": "cpu"}
    treadle.fit(Noting(folder.with_suffix(".jsonl")), range(1000), run_dir=folder, **settings)


def examples(folder: Path) -> dict[tuple[int, int], set[int]]:
    """By step and number of ranks."""
    seen: dict[tuple[int, int], set[int]] = {}
    for step, ranks, ids in map(json.loads, folder.with_suffix(".jsonl").read_text().splitlines()):
        seen.setdefault((step, ranks), set()).update(ids)
    return seen


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def kill(node: subprocess.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(node.pid).children(recursive=True), psutil.Process(node.pid)]:
            process.kill()


def main(home: Path, stack: ExitStack) -> None:
    for node in NODES:
        ip(f"netns add {node}")
        stack.callback(ip, f"netns delete {node}")
    ip("link add wire netns treadle-a type veth peer name wire netns treadle-b")
    nodes = []
    for index, (node, address) in enumerate(NODES.items()):
        for words in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
            ip(f"-n {node} {words}")
        rendezvous = f"is_host={int(index == 0)},last_call_timeout=10,keep_alive_interval=1"
        options = f"--nnodes=1:2 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint={NODES['treadle-a']}:29400"
        launch = f"-m torch.distributed.run {options} --rdzv-conf={rendezvous} --local-addr={address}".split()
        command = ["ip", "netns", "exec", node, sys.executable, *launch, __file__, home / "nodes"]
        nodes.append(subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}))
        stack.callback(kill, nodes[-1])
    deadline = time.monotonic() + 120
    while not (home / "nodes/checkpoints/step-00000050").exists():
        assert time.monotonic() < deadline, "the job did not start"
        time.sleep(0.05)
    kill(nodes[1])
    assert nodes[0].wait(180) == 0

    train(home / "alone")
    seen, expected = examples(home / "nodes"), examples(home / "alone")
    moved_at = min(step for step, ranks in seen if ranks == 1)
    assert moved_at >= 50
    assert all(seen[step, 2 if step < moved_at else 1] == expected[step, 1] for step in range(STEPS))
    torch.testing.assert_close(treadle.load_weights(home / "nodes"), treadle.load_weights(home / "alone"))
    print(f"Steps 1-{moved_at} ran on two nodes and the rest on one, with a one-rank run's examples and weights.")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
            main(Path(scratch), cleanup)
