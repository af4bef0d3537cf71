"""Finding this process's place among the ranks: alone, started here, or under torchrun or srun."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from treadle.errors import InputError, TreadleError
from treadle.parallel.launch import PARENT, Launcher, leave_note
from treadle.processes import MEETING, die_with, usable_cores
from treadle.world import World


@dataclass
class _Group:
    """The process group outlives a run, since a script's ranks may go on to another."""

    world: World | None = None
    launcher: Launcher | None = None
    broken: bool = False


_group = _Group()


def launcher() -> Launcher | None:
    return _group.launcher


def shares_script() -> bool:
    """Whether other processes are running this same script."""
    return _group.launcher is not None or MEETING in os.environ


def _from_slurm() -> dict[str, str]:
    """Torchrun's variables, for a task of srun. A batch script has a task count too, but no step."""
    env = os.environ
    in_step = {"SLURM_STEP_ID", "SLURM_STEPID", "MASTER_ADDR"} & env.keys()
    size = env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", "1") if in_step else "1")
    if size == "1" or "SLURM_PROCID" not in env:
        return {}
    nodes = env.get("SLURM_STEP_NODELIST", env.get("SLURM_JOB_NODELIST", "localhost"))
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # "gpu[03-07],x" starts with gpu03.
    per_node = re.split(r"\D", env.get("SLURM_STEP_TASKS_PER_NODE", size))[0]
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "LOCAL_WORLD_SIZE": per_node,
        "MASTER_ADDR": env.get("MASTER_ADDR", first),
        "MASTER_PORT": env.get("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", "0")) % 10000)),
    }


def place(wanted: int) -> World:
    """Where this process will stand, without waiting for any other. `wanted` counts only if nothing launched it."""
    if MEETING in os.environ:
        rank = int(os.environ["RANK"]) if wanted > 1 else 0
        return World(rank, wanted, rank, wanted)
    if "RANK" not in os.environ:
        os.environ.update(_from_slurm())
    size = dist.get_world_size() if _is_foreign() else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or not ("RANK" in os.environ or _is_foreign()):
        return World(0, wanted, 0, wanted)
    rank = dist.get_rank() if _is_foreign() else int(os.environ["RANK"])
    return World(rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def _is_foreign() -> bool:
    return dist.is_available() and dist.is_initialized() and not shares_script()


def _connect(world: World, device: torch.device) -> World:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // world.local_size)))
    if MEETING in os.environ:
        die_with(int(os.environ[PARENT]))
    elif not dist.is_initialized() and ("RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1"):
        _group.launcher = Launcher(world.size)
        _group.launcher.begin()
    if shares_script():
        # A file in place of torch's TCP store, which would listen on every interface.
        meeting = _group.launcher.meeting if _group.launcher else Path(os.environ[MEETING])
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store: dist.Store = dist.FileStore(str(meeting / "store"), world.size)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
    elif not dist.is_initialized():
        # After a restart, torchrun's store still has the addresses of the ranks that died.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), next(dist.rendezvous("env://"))[0])
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
    return world.channel()


@contextmanager
def joined(world: World, device: torch.device) -> Iterator[World]:
    """Meet the other ranks, starting them if need be. A failure in the block ends them all, with its cause."""
    if world.size == 1:
        yield world
        return
    if _group.broken or (_group.world is not None and _group.world.size != world.size):
        raise InputError("A script's ranks start once, and these have ended or differ in number. Use a new process.")
    try:
        _group.world = _group.world or _connect(world, device)
        if _group.launcher:
            _group.launcher.begin()
        yield _group.world.channel()
    except BaseException as error:
        if MEETING in os.environ and isinstance(error, Exception):
            leave_note(error)
        if (started := _group.launcher) is None:
            raise
        started.expect_exit()
        if isinstance(error, Exception) and (started.should_restart() or not isinstance(error, TreadleError)):
            failure = started.failure(wait=0.5)
            _group.broken, started.watching = True, False
            started.close()
            if failure is not None and isinstance(error, RuntimeError):  # Ours is only the lost connection.
                raise TreadleError(failure) from None
        raise
    finally:
        if _group.launcher:
            _group.launcher.watching = False
