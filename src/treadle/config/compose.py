"""From a recipe's name or a YAML file, with overrides, to `Settings`."""

import inspect
import os
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from treadle.config.overrides import Override
from treadle.config.schema import OpenSection, Settings
from treadle.config.validate import assign, merge, stages_of, validate
from treadle.errors import InputError, suggest
from treadle.imports import imported
from treadle.names import flatten

RECIPES = Path(__file__).parent.parent / "recipes"


def locate(name: str | Path) -> Path:
    """The YAML file of `RECIPE`, `RECIPE/PRESET` or a path."""
    presets = {f"{path.parent.name}/{path.stem}".removesuffix("/default"): path for path in RECIPES.glob("*/*.yaml")}
    if str(name) in presets:
        return presets[str(name)]
    path = Path(name).expanduser()
    if not path.is_file():
        nearby = [*presets, *(str(file) for file in path.parent.glob("*.y*ml"))]
        raise InputError(
            f"'{name}' is neither a recipe nor a file.{suggest(str(name), nearby)} "
            f"The recipes: {', '.join(sorted(presets))}."
        )
    return path.absolute()


def _read(path: Path, choices: list[str]) -> dict[str, Any]:
    """The file with its defaults list composed, and its interpolations still open."""
    try:
        config: Any = OmegaConf.load(path)
        if not OmegaConf.is_dict(config):
            raise InputError(f"{path} must hold settings as 'key: value' lines.")
        if "defaults" in config or choices:
            if path.suffix != ".yaml":
                raise InputError(f"Hydra composes only files named .yaml, so rename {path}.")
            outer = GlobalHydra.instance().hydra  # The caller may be a Hydra application itself.
            GlobalHydra.instance().clear()
            try:
                with initialize_config_dir(str(path.parent), version_base="1.3"):
                    config = hydra_compose(path.name, ["hydra.searchpath=[pkg://treadle.recipes]", *choices])
            finally:
                GlobalHydra.instance().hydra = outer
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        raise InputError(f"{path}: {str(error).partition('Config search path')[0].strip()}") from None
    return typing.cast(dict[str, Any], OmegaConf.to_container(config))


def _without(values: Any, key: str) -> Any:
    head, _, rest = key.partition(".")
    if not isinstance(values, Mapping) or head not in values:
        raise InputError(f"~{key}: there is no such setting to delete.")
    return {**values, head: _without(values[head], rest)} if rest else {k: v for k, v in values.items() if k != head}


def _apply(values: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    if {"steps", "epochs"} <= {override.key for override in overrides if override.text not in ("", "null")}:
        raise InputError("Give either steps or epochs, not both.")
    for override in overrides:
        values = (
            _without(values, override.key) if override.sign == "~" else merge(values, {override.key: override.value})
        )
    return values


def _check_overrides(settings: Settings, overrides: Sequence[Override], in_file: Mapping[str, Any]) -> None:
    """Refuse overrides that would do nothing: misspelt where no schema looks, or hidden by every stage."""
    known = flatten(in_file)
    for override in overrides:
        key, section = override.key, override.key.partition(".")[0]
        declared = any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in known)
        if type(getattr(settings, section, None)) is OpenSection and not declared and override.sign != "++":
            siblings = [name for name in known if name.startswith(f"{section}.")]
            hint = suggest(key, siblings, cutoff=0.9 if override.sign else 0.6)
            if hint or not override.sign:
                raise InputError(f"Unknown setting '{key}'.{hint} To add it anyway, write ++{key}={override.text}.")
        same = {"steps", "epochs"} if key in ("steps", "epochs") else {key}
        if settings.stages and all(same & flatten(stage).keys() for stage in settings.stages):
            raise InputError(f"Every stage sets its own {key}. Change one with stages.0.{key}={override.text}.")


def schema_of(build: str | None) -> type[Settings]:
    """The schema that a `build` function asks for, by the annotation of its first parameter."""
    if build is None:
        raise InputError("The settings need 'build: module.function', a function that returns a treadle.Job.")
    function = imported(build, "build")
    if not inspect.isfunction(function) or not (parameters := list(inspect.signature(function).parameters)):
        raise InputError(f"build: '{build}' must be a function that takes the settings and returns a treadle.Job.")
    annotation = function.__annotations__.get(parameters[0])
    if isinstance(annotation, str):
        annotation = function.__globals__.get(annotation)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Settings) else Settings


def add_import_paths(*folders: Path) -> None:
    """Let a user's modules be found beside their YAML file and in the working directory."""
    sys.path[:0] = [str(f) for f in folders if str(f) not in sys.path and RECIPES not in f.parents]


def _settle(values: dict[str, Any], overrides: Sequence[Override], in_file: Mapping[str, Any]) -> Settings:
    typed = {override.key: override.text for override in overrides}
    # The core's keys are checked before the user's module, and so torch, is imported.
    core = validate(Settings, {k: v for k, v in values.items() if k not in ("model", "data")}, typed)
    settings = validate(schema_of(core.build), values, typed)
    _check_overrides(settings, overrides, in_file)
    stages_of(settings)
    return settings


def compose(path: Path, words: Sequence[str] = ()) -> Settings:
    overrides = [Override.parse(word) for word in words]
    choices = [o for o in overrides if any((path.parent / o.key.partition("@")[0]).glob("*.yaml"))]
    overrides = [override for override in overrides if override not in choices]
    in_file = _read(path, [f"{o.sign}{o.key}={o.text}" for o in choices])
    values = _apply(merge({}, in_file), overrides)
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{path}, at '{error.full_key}': {str(error).splitlines()[0]}") from None
    add_import_paths(path.parent, Path.cwd())
    return _settle(typing.cast(dict[str, Any], resolved), overrides, merge({}, in_file))


def _rooted(value: Any, origin: Path) -> Any:
    if isinstance(value, (list, tuple)):
        return [_rooted(item, origin) for item in value]
    # Without a schema to say which values are paths, take those that look like one and exist.
    is_path = isinstance(value, Path) or (isinstance(value, str) and re.search(r"[./]\w", value))
    return str(origin / value) if is_path and os.path.exists(origin / value) else value  # noqa: PTH110 - never raises


def revise(stored: dict[str, Any], words: Sequence[str], origin: Path) -> Settings:
    """A run's stored settings under overrides. Its relative data paths start at `origin`."""
    values: dict[str, Any] = stored | {"stages": []}
    for key, value in flatten({"data": validate(schema_of(stored["build"]), values).model_dump()["data"]}).items():
        if (rooted := _rooted(value, origin)) != value:
            values = assign(values, key, rooted)
    overrides = [Override.parse(word) for word in words]
    return _settle(_apply(values, overrides), overrides, stored)
