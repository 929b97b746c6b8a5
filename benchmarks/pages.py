"""Put measured tables into the manual."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def rewrite(page: str, tables: Mapping[str, str]) -> None:
    """Each table goes between `<!-- NAME -->` and the next `<!-- end -->`."""
    content = (DOCS / page).read_text()
    for name, text in tables.items():
        content = re.sub(rf"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{text}\n\2", content)
    (DOCS / page).write_text(content)
