"""Progress bars."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track


def counted(total: int, description: str, show: bool, start: int = 0) -> Iterable[int]:
    """`range(start, total)`, with a bar on standard error if `show`."""
    if not show:
        return range(start, total)
    return track(range(start, total), f"{description:<24}", total, start, console=Console(stderr=True))
