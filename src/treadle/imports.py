"""Finding what a setting names by its import path, and the packages of an extra."""

import importlib
import importlib.util
from typing import Any

from treadle.errors import InputError, suggest


def require(extra: str, *modules: str) -> None:
    """Refuse to go on without these top-level modules, which the extra installs. It imports none."""
    for module in modules:
        found = importlib.util.find_spec(module)
        if found is None or found.origin is None:  # A mere folder of that name, such as `wandb`, is found too.
            raise InputError(f"The package {module} is not installed. Run: pip install 'treadle[{extra}]'")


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
