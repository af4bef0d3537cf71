"""Finding what a setting names by its import path."""

import importlib
from typing import Any

from treadle.errors import InputError, suggest


def imported(path: str, setting: str) -> Any:
    """The object at `package.module.name` or `package.module:name`."""
    module_name, _, name = path.replace(":", ".").rpartition(".")
    if not module_name or module_name.startswith("."):
        raise InputError(f"{setting}: '{path}' is not an import path of the form module.name.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise InputError(
            f"{setting}: there is no module '{module_name}'. Install it, or put it beside the YAML file."
        ) from None
    if not hasattr(module, name):
        raise InputError(f"{setting}: '{module_name}' has no '{name}'.{suggest(name, dir(module))}")
    return getattr(module, name)
