"""Reading the tensors of other tools' files, mapped where the format allows. Nothing in a file runs."""

import _compat_pickle
import contextlib
import json
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
from safetensors import safe_open
from torch import Tensor, serialization

from treadle.errors import InputError, brief

USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pt",
)
"""What a model's folder or Hub repository calls its weights, best first."""
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")


def read_file(path: Path, section: str = "") -> dict[str, Tensor]:
    """The model's tensors in a safetensors file, an index of shards or anything from `torch.save`.

    A `section` that the model's own names lack is looked for beside them, as `ema` in `{"model", "ema"}`.
    """
    try:
        if path.suffix == ".json":
            return {k: v for shard in _shards(path) for k, v in read_file(path.with_name(shard)).items()}
        with path.open("rb") as file:
            opening = file.read(32)
        if opening[8:9] == b"{" and not opening.startswith(b"PK\3\4"):
            return _read_safetensors(path)
        if opening.startswith(b"version https://git-lfs"):
            raise InputError(f"init_from: {path} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
        return _model_in(_load_inert(path), section)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"init_from: cannot read {path}: {error.strerror or error}. Check it.") from None
    except Exception as error:  # The parsers raise all kinds of errors on damaged input.
        # Torch's own message advises loading without weights_only.
        cause = error.__context__ if "eights_only" in str(error) and error.__context__ else error
        raise InputError(
            f"init_from: {path} is damaged, or is not a weights file that can be read without running code "
            f"({brief(cause).split('. ')[0]}). Download it again, or save its state dict as safetensors."
        ) from None


def download(url: str) -> Path:
    """The cached copy of `hf://owner/repo[@revision][/file]`, with its shards beside it if it is an index."""
    parts = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", url)
    if not parts:
        raise InputError(f"init_from: '{url}' names no repository. Write hf://owner/repo/file.")
    repo, revision, file = parts.groups()
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(f"init_from: {url} needs the Hub's client: pip install 'treadle[hub]'") from None

    names = [file] if file else USUAL_FILES
    try:
        for name in names:
            try:
                path = Path(hf_hub_download(repo, name, revision=revision))
            except errors.EntryNotFoundError:
                if name == names[-1]:
                    raise
                continue
            for shard in _shards(path) if path.suffix == ".json" else ():
                hf_hub_download(repo, str(PurePosixPath(name).with_name(shard)), revision=revision)
            break
    except InputError:
        raise
    except Exception as error:  # Its HTTP library, and so its errors, differ between versions.
        raise InputError(
            f"init_from: cannot fetch {url} ({brief(error)}). Check the repository, the file's name and the "
            "network; a private or gated repository needs `hf auth login`."
        ) from None
    return path


def _shards(index: Path) -> list[str]:
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if all(Path(name).name == name and not name.endswith(".json") for name in shards):
            return shards
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"init_from: {index} has no weight_map of files beside it. Name a weights file instead.")


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        # `save_model` stores a tied tensor once, and notes its other names here.
        tied = {name: tensors[kept] for name, kept in (file.metadata() or {}).items() if kept in tensors}
    return tied | tensors


class _Inert:
    """Stands in for each class and function that a pickle names. It only keeps what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertDict:
    """Torch's unpickler fills only the built-in containers, so their subclasses must become those."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _InertList:
    def __new__(cls, *arguments: Any) -> Any:
        return []


def _stand_ins(pickle: IO[bytes]) -> dict[str, Callable[..., Any]]:
    """A stand-in for each global of one pickle, chosen by following what is done to its instances."""
    found: dict[str, Callable[..., Any]] = {}
    stack: list[Any] = []  # For each object, the global that it came from.
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for op, argument, _ in pickletools.genops(pickle):
        if op.name == "GLOBAL":
            module, _, name = str(argument).partition(" ")
            modern = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            stack.append(".".join(_compat_pickle.NAME_MAPPING.get((module, name), modern)))
            found.setdefault(stack[-1], _Inert)
        elif op.name == "MARK":
            marks.append(len(stack))
        elif op.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo.get(argument))
        else:
            takes = op.stack_before
            marked = pickletools.markobject in takes
            start = marks.pop() - takes.index(pickletools.markobject) if marked else len(stack) - len(takes)
            fills = op.name.startswith(("SETITEM", "APPEND"))
            origin = stack[start] if fills or op.name in ("REDUCE", "NEWOBJ", "BUILD") else None
            if fills and origin:
                found[origin] = _InertDict if op.name.startswith("SETITEM") else _InertList
            stack[start:] = [origin] * len(op.stack_after)
    if nested := found.get("builtins.getattr"):  # How a class inside a class is named.
        found["builtins.getattr"] = lambda *arguments: nested
    return found


@contextlib.contextmanager
def _allowing_only(stand_ins: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Other libraries put real classes on torch's allowlist, and those would run."""
    before = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        serialization.add_safe_globals([_Inert, _InertDict, _InertList])
        serialization.add_safe_globals([(stand_in, name) for name, stand_in in stand_ins.items()])
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _load_inert(path: Path) -> Any:
    """Torch's own tensor builders come before the stand-ins, so only the tensors are real."""
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\3\4"
        file.seek(0)
        if zipped:
            with zipfile.ZipFile(file) as archive:
                folder = archive.namelist()[0].split("/")[0]
                stand_ins = _stand_ins(archive.open(f"{folder}/data.pkl"))
        else:  # Before torch 1.6: three pickles of preamble, then the content.
            stand_ins = [_stand_ins(file) for _ in range(4)][-1]
    with _allowing_only(stand_ins), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _named_tensors(tree: Any, name: str = "", above: tuple[int, ...] = ()) -> dict[str, Tensor]:
    if isinstance(tree, Tensor):
        return {name: tree.detach()} if name else {}
    above = (*above, id(tree))
    if isinstance(tree, _Inert) and isinstance(tree.state, dict) and "_modules" in tree.state:
        parts = (tree.state.get(part, {}) for part in ("_parameters", "_buffers", "_modules"))
        tree = {key: value for part in parts for key, value in part.items()}  # A whole pickled module.
    found: dict[str, Tensor] = {}
    for key, value in tree.items() if isinstance(tree, dict) else ():
        if isinstance(key, str) and id(value) not in above:
            found |= _named_tensors(value, f"{name}.{key}" if name else key, above)
    return found


def _model_in(content: Any, section: str) -> dict[str, Tensor]:
    everything = model = _named_tensors(content)
    for key in _WRAPPER_KEYS:
        if isinstance(content, dict) and (inner := _named_tensors(content.get(key))):
            content, model = content[key], inner
    inside, beside = (any(name.startswith(section) for name in names) for names in (model, everything))
    return everything if beside and not inside else model
