"""Tables and bars. Names and paths go in as `Text`, so that they are never read as markup."""

import shutil
import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

BAR_CELLS, NARROW_BAR_CELLS = 24, 6


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def _has_blocks() -> bool:
    return sys.stdout.encoding.startswith("utf")


def bar(part: int, whole: int) -> Text:
    cells = NARROW_BAR_CELLS if sys.stdout.isatty() and shutil.get_terminal_size().columns < 80 else BAR_CELLS
    filled = min(cells, -(-part * cells // whole)) if whole else 0
    full, empty = "█░" if _has_blocks() else "#."
    return Text.assemble((full * filled, "green"), (empty * (cells - filled), "dim"))


def sparks(values: list[float], top: float) -> Text:
    marks = " ▁▂▃▄▅▆▇█" if _has_blocks() else " .:-=+*#@"
    return Text("".join(marks[min(8, int(-(-8 * value // top)))] if top else " " for value in values), "yellow")


def table(*headers: str) -> Table:
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        made.add_column(header, overflow="fold")
    return made
