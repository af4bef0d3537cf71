"""`init_from`: a run's first weights, from another run or another tool's file."""

import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint import foreign
from treadle.checkpoint.manifest import MANIFEST
from treadle.checkpoint.reading import locate
from treadle.checkpoint.tensors import Lazy, whole
from treadle.checkpoint.weights import assign
from treadle.errors import InputError, listed, suggest
from treadle.names import joined, matches, plain, select
from treadle.redaction import without_credentials
from treadle.supervised import Supervised

log = logging.getLogger(__name__)

_DDP = r"(?:module\.)*"


def load_initial(
    module: nn.Module,
    path: str,
    into: str = "",
    prefix: str = "",
    rename: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    allow_mismatch: bool = False,
) -> None:
    """Copy one source's weights into `module`, and log what was loaded, skipped and left fresh.

    The file's names lose `prefix`, go through `rename`, and are looked for under `into`. `exclude` takes
    the module's names or the file's. An `InputError` leaves the module unchanged. If the module is
    sharded, every rank makes the call.
    """
    path = str(path)
    state = _state_of(module)
    saved = {plain(name): value for name, value in _read(path, prefix).items()}
    if not saved:
        raise InputError(f"init_from: {path} holds no named tensors. Give a file with a state dict.")
    homes = ["", "model."] if isinstance(module, Supervised) else [""]
    taken = _under(saved, prefix)
    offered = _renamed(taken, rename or {}, path)
    root = max(_roots(state, into, homes), key=lambda root: len(_paired(offered, state, root)))
    sources = _paired(offered, state, root)
    if not sources:
        raise InputError(_nothing_loads(path, saved, state, homes[-1]))

    inside = [name for name in state if name.startswith(root)]
    spellings = {name: {name, name[len(root) :], sources.get(name, name)} for name in inside}
    excluded = select(set(taken).union(saved, offered, *spellings.values()), exclude, "init_from.exclude")
    excluded |= {name for name, rest in taken.items() if rest in excluded}
    excluded |= {name for new, name in offered.items() if new in excluded}
    # Tied weights are one tensor, so they are excluded, loaded and reported together.
    tied: dict[Any, list[str]] = defaultdict(list)
    for name in inside:
        tied[id(state[name]) if isinstance(state[name], Tensor) else name].append(name)
    loaded: dict[str, Any] = {}
    left: list[str] = []
    fresh: list[str] = []
    misfits: list[str] = []
    for names in tied.values():
        found = [name for name in names if name in sources]
        if any(spellings[name] & excluded for name in names):
            left += names
        elif not found:
            fresh += names
        elif misfit := _misfit(found[0], saved[sources[found[0]]], state[found[0]]):
            misfits.append(misfit)
        else:
            value, *others = (saved[sources[name]] for name in found)
            if not all(_same(value, other) for other in others):
                log.warning("%s are tied, but differ in %s. Using the first.", " and ".join(found), path)
            loaded |= dict.fromkeys(names, value)

    used = set(sources.values())
    unused = [name for name in taken if name not in used and name not in excluded]
    old, new, count = _alignment({taken[n]: saved[n] for n in unused}, {n[len(root) :]: state[n] for n in fresh})
    hint = f"{count} more would load with rename: {json.dumps({old: new})}."
    if count > len(sources):  # The few that match do so by chance, such as a loss's class weights.
        raise InputError(
            f"init_from: only {_listing(sources)} would load from {path}; {hint} "
            "Set that or, if they should stay fresh, exclude them."
        )
    if misfits and not allow_mismatch:
        raise InputError(
            f"init_from: some weights in {path} do not fit:\n  " + "\n  ".join(misfits) + "\n"
            "Name them in exclude, or set allow_mismatch: true, to leave them fresh."
        )
    if not loaded:
        raise InputError(f"init_from: every weight in {path} is excluded or does not fit. Check the model.")
    assign(module, loaded)

    target = f"'{root[:-1]}'" if root else "the task"
    log.info("Loaded %d of the %d weights of %s from %s.", len(loaded), len(inside), target, path)
    if left:
        log.info("Excluded: %s.", _listing(left))
    if misfits:
        log.warning("Skipped, since they do not fit: %s.", "; ".join(misfits))
    if fresh:
        log.warning("Left as they were, since the file lacks them: %s.", _listing(fresh))
    if unused:
        log.warning("In the file, but not used: %s.%s", _listing(unused), f" {hint}" if count else "")


def read_weights(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dict in any file, folder or `hf://` address that `init_from` takes, read as safely."""
    return dict(whole(_read(os.fspath(source), "")))


def _read(source: str, prefix: str) -> Mapping[str, Any]:
    if source.startswith("hf://"):
        return foreign.read_file(foreign.download(source), prefix)
    if "://" in source:
        raise InputError(f"init_from: {without_credentials(source)} is not a path or hf:// URL. Download it.")
    path = Path(source).expanduser()
    if not path.exists():
        nearest = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise InputError(f"init_from: {path} does not exist.{nearest or ' Check the path.'}")
    if not path.is_dir():
        return foreign.read_file(path, prefix)
    if (path / MANIFEST).is_file() and (path / "model.safetensors").is_file():
        return locate(path, parts=["model"]).part("model")
    for name in foreign.USUAL_FILES:
        if (path / name).is_file():
            return foreign.read_file(path / name, prefix)
    if (path / MANIFEST).is_file() or any(path.glob("checkpoints/step-*/")):
        return locate(path, parts=["model"]).part("model")
    kinds = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
    files = sorted(path.glob("*.index.json")) or sorted(f for f in path.iterdir() if f.suffix in kinds)
    if len(files) != 1:
        found = ", ".join(file.name for file in files[:8]) or "no weights"
        raise InputError(f"init_from: {path} holds {found}. Name one weights file, a run or a checkpoint.")
    return foreign.read_file(files[0], prefix)


def _state_of(module: nn.Module) -> dict[str, Any]:
    """The state under plain names, with None for each buffer that a forward pass has yet to make."""
    state = module.state_dict(keep_vars=True)
    for path, owner in module.named_modules():
        for name in owner._buffers:
            if name not in owner._non_persistent_buffers_set:
                state.setdefault(joined(path, name), None)
    return {plain(name): value for name, value in state.items()}


def _roots(state: Collection[str], into: str, homes: list[str]) -> list[str]:
    """The prefixes of the module's names that `into` may mean."""
    into = plain(into).strip(".")
    roots = [f"{home}{into}." if into else home for home in homes]
    roots = [root for root in roots if any(name.startswith(root) for name in state)]
    if not roots:
        modules = {name[:cut] for name in state for cut, letter in enumerate(name) if letter == "."}
        nearest = suggest(into, modules, cutoff=0)
        raise InputError(f"init_from.into: the task has no submodule '{into}' with weights.{nearest}")
    return roots


def _bare(name: str) -> str:
    """Without DDP's level. Since a real submodule may be called `module`, exact names are tried first."""
    return re.sub(r"(?<![^.])module\.", "", name)


def _under(names: Collection[str], prefix: str) -> dict[str, str]:
    """The rest of each name that starts with `prefix`. `layer1` does not take `layer10` if it can help it."""
    if not prefix:
        return {name: name for name in names}
    for spelling in (plain(prefix), _bare(plain(prefix).rstrip(".") + ".")):
        start = _DDP + rf"\.{_DDP}".join(map(re.escape, spelling.rstrip(".").split(".")))
        for pattern in (rf"{start}(?:\.|$)", start)[: 1 if spelling.endswith(".") else 2]:
            if found := {name: name[m.end() :] for name in names if (m := re.match(pattern, name))}:
                return found
    return {}


def _renamed(taken: Mapping[str, str], rename: Mapping[str, str], path: str) -> dict[str, str]:
    """The file's name for each new name. The longest prefix wins, and a name is renamed only once."""
    changes: dict[str, str] = {}
    for old in sorted(rename, key=len):
        found = _under(taken.values(), old)
        if taken and not found:
            raise InputError(
                f"init_from.rename: no name in {path} starts with '{old}'. It has {_listing(taken.values())}."
            )
        for name, rest in found.items():
            in_word = old and not name.removesuffix(rest).endswith(".")
            changes[name] = (rename[old].rstrip(".") + ("" if in_word else ".") + rest).strip(".")
    offered = {rest: name for name, rest in taken.items() if rest not in changes}
    moved: dict[str, str] = {}
    for name, rest in taken.items():
        if rest in changes and moved.setdefault(changes[rest], name) != name:
            raise InputError(
                f"init_from.rename: both '{moved[changes[rest]]}' and '{name}' become '{changes[rest]}'. "
                "Rename only one of them."
            )
    return offered | moved


def _paired(offered: Mapping[str, str], state: Collection[str], root: str) -> dict[str, str]:
    """The file's name for each of the module's names that has one."""
    pairs: dict[str, str] = {}
    rest = {name[len(root) :]: name for name in state if name.startswith(root)}
    for spell in (str, lambda name: name.removeprefix("module."), _bare):
        wanted = {_bare(k): v for k, v in rest.items()} if spell is _bare else rest
        used = set(pairs.values())
        for new, name in offered.items():
            if name not in used and spell(new) in wanted:
                pairs.setdefault(wanted[spell(new)], name)
    return pairs


def _shape(value: Any) -> tuple[int, ...] | None:
    known = isinstance(value, Lazy) or (isinstance(value, Tensor) and not nn.parameter.is_lazy(value))
    return tuple(value.shape) if known else None


def _misfit(name: str, saved: Any, current: Any) -> str:
    """Why `saved` cannot take the place of `current`; empty if it can."""
    if _shape(current) in (None, (0,)) or matches(name, "*_extra_state"):
        return ""
    if _shape(saved) != _shape(current):
        return f"{name} is {_shape(saved)} in the file and {_shape(current)} in the task"
    if isinstance(current, nn.Parameter) and current.is_floating_point() != saved.dtype.is_floating_point:
        return f"{name} is {saved.dtype} in the file and {current.dtype} in the task"
    return ""


def _same(one: Any, other: Any) -> bool:
    return one is other or torch.equal(whole(one), whole(other))


def _alignment(saved: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[str, str, int]:
    """The prefix of the file's names and that of the module's whose exchange fits most weights; how many."""

    def cuts(name: str) -> list[tuple[str, str]]:
        return [(name[:cut], name[cut:]) for cut in range(len(name)) if not cut or name[cut - 1] == "."]

    heads = defaultdict(list)
    for name, value in state.items():
        for head, tail in cuts(name):
            heads[tail, _shape(value)].append(head)
    sample = list(saved)[:: 1 + len(saved) // 200]  # Each name may pair with every layer of the module.
    votes = Counter(
        (old, new)
        for name in sample
        for old, tail in cuts(_bare(name))
        for new in heads.get((tail, _shape(saved[name])), ())
    )
    if not votes:
        return "", "", 0
    old, new = max(votes, key=lambda pair: (votes[pair], -len(pair[0] + pair[1])))
    return old, new, sum(new + _bare(rest) in state for rest in _under(saved, old).values())


def _nothing_loads(path: str, saved: Mapping[str, Any], state: Mapping[str, Any], home: str) -> str:
    prefix, into, count = _alignment(saved, state)
    setting = {"path": path, "prefix": prefix, "into": "" if into == home else into.rstrip(".")}
    remedy = f"{count} would with init_from: {json.dumps({k: v for k, v in setting.items() if v})}"
    return (
        f"init_from: nothing in {path} would load. Its names are like '{next(iter(saved))}', and the task's "
        f"like '{next(iter(state))}'. {remedy if count else 'Check the file, or set prefix, rename or into.'}"
    )


def _listing(names: Collection[str], most: int = 12) -> str:
    """Each name or, if they are many, their modules with counts."""
    groups = Counter(names)
    for depth in range(max(name.count(".") for name in names), 0, -1):
        if len(groups) > most:
            groups = Counter(re.sub(rf"^((?:[^.]+\.){{{depth}}}).+", r"\1*", name) for name in names)
    shown = [f"{name} ({count})" if name.endswith("*") else name for name, count in groups.items()]
    return listed(shown, most)
