"""Write the table of docs/settings.md from the schema: `python scripts/settings_reference.py`."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from treadle.config.schema import Settings
from treadle.config.validate import sections_in

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
HEADING = "## Reference\n"


def rows(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    body = ast.parse(inspect.getsource(section)).body[0].body
    for declared, text in itertools.pairwise(body):
        if isinstance(declared, ast.AnnAssign):
            name = declared.target.id
            field = section.model_fields[name]
            unset = field.is_required() or field.default_factory or field.default in (None, [], {}, "")
            default = "" if unset else "`" + json.dumps(field.default).strip('"') + "`"
            yield f"| `{prefix}{name}` | {default} | {' '.join(text.value.value.split())} |\n"
            for inner in sections_in(field.annotation):
                yield from rows(inner, f"{prefix}{name}.")


def page() -> str:
    introduction = PAGE.read_text().partition(HEADING)[0]
    return f"{introduction}{HEADING}\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows(Settings))}"


if __name__ == "__main__":
    PAGE.write_text(page())
