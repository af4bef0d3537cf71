"""A changed job never gets an old run's weights in silence."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from treadle import names
from treadle.config.schema import Settings
from treadle.config.trajectory import LENGTH, as_json, differences, short_hash, trajectory
from treadle.data import digest
from treadle.data.examples import Examples
from treadle.data.order import Ids
from treadle.errors import ChangedRunError, InputError, listed
from treadle.world import World

log = logging.getLogger(__name__)

Identity = dict[str, Any]


def shapes_of(task: nn.Module) -> dict[str, str]:
    state = task.state_dict(keep_vars=True).items()
    return {
        names.plain(name): f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}"
        + (" frozen" if isinstance(t, nn.Parameter) and not t.requires_grad else "")
        for name, t in state
        if isinstance(t, Tensor)
    }


def _training_options(task: nn.Module) -> dict[str, Any]:
    """Those that the probe cannot see, since it runs with dropout off."""
    return {
        f"{names.plain(name)}.{option}": getattr(module, option)
        for name, module in task.named_modules()
        for option in ("p", "dropout", "momentum")
        if type(module).__module__.startswith(torch.nn.__name__) and isinstance(vars(module).get(option), (int, float))
    }


def identify(settings: Settings, task: nn.Module, examples: Examples, lengths: Ids | None, hardware: str) -> Identity:
    data = digest.describe(examples)
    if data["structure"] is None:
        log.warning(
            "The training set gives other values each time that it is read, so a resume cannot be exact. Draw its "
            "noise from the global generators of torch, NumPy or random, which Treadle seeds."
        )
    return {
        "settings": as_json(settings),
        "weights": shapes_of(task),
        "layers": _training_options(task),
        "data": data,
        "lengths": xxhash.xxh3_64_hexdigest(lengths.tobytes())
        if lengths is not None and settings.batch_length
        else None,
        "hardware": hardware,
    }


def job_hash(identity: Identity) -> str:
    """The same for a run that is extended, or whose data moved."""
    settings = trajectory(identity["settings"])
    decisive = {key: value for key, value in settings.items() if key not in LENGTH and not key.startswith("data.")}
    return short_hash([decisive, identity["weights"], identity["data"]["length"], identity["data"]["fingerprint"]])


def check_ranks_agree(identity: Identity, world: World) -> Identity:
    """Returns rank 0's identity."""
    first = world.first(lambda: identity)

    def compare() -> None:
        if change := digest.changes(first["data"], identity["data"], first["hardware"] == identity["hardware"]):
            raise InputError(
                f"Rank {world.rank} has other training data than rank 0: {change}. Each rank runs the whole script, "
                "so seed whatever generates or splits the data, as with torch.manual_seed(0)."
            )

    if world.size > 1:
        world.each(compare)
    return first


def _first_few(lines: Mapping[str, str]) -> list[str]:
    return [listed(list(lines.values()), 6, "\n  ")] if lines else []


def setting_changes(before: Identity, now: Identity, any_length: bool) -> list[str]:
    old, new = trajectory(before["settings"]), trajectory(now["settings"])
    changed = differences(old, new)
    same_files = now["data"]["fingerprint"] is not None and now["data"]["fingerprint"] == before["data"]["fingerprint"]
    for key in list(changed):
        is_path = isinstance(old.get(key), str) and isinstance(new.get(key), str) and os.path.exists(new[key])  # noqa: PTH110
        moved = same_files and key.startswith("data.") and is_path
        if moved or (any_length and key in LENGTH):
            del changed[key]
    return list(changed.values())


def changes(before: Identity, now: Identity, any_length: bool = False) -> list[str]:
    """A line for each difference that would alter the weights."""
    lines = setting_changes(before, now, any_length)
    lines += _first_few(differences(before["weights"] | before["layers"], now["weights"] | now["layers"]))
    if change := digest.changes(before["data"], now["data"], before["hardware"] == now["hardware"]):
        lines.append(f"the training data: {change}")
    elif before["lengths"] != now["lengths"]:
        lines.append("the training data: its lengths differ")
    return lines


def refusal(folder: Path, checkpoint: Path, lines: list[str]) -> ChangedRunError:
    return ChangedRunError(
        f"{folder} holds a run of a different job, so it cannot be resumed:\n  " + "\n  ".join(lines) + "\n"
        "Undo the change, or choose a new run_dir to start afresh. To branch from the saved state instead, "
        f"choose a new run_dir and add resume_from={checkpoint}"
    )


def check_branch(before: Identity, now: Identity, source: Path) -> None:
    old, new = ({n: s.removesuffix(" frozen") for n, s in each["weights"].items()} for each in (before, now))
    if lines := _first_few(differences(old, new)):
        raise InputError(
            f"resume_from={source} has other weights than this task:\n  " + "\n  ".join(lines) + "\n"
            "To start from the weights that do fit, use init_from."
        )
