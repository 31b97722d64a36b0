"""Progress bars."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track


def counted(total: int, description: str, show: bool) -> Iterable[int]:
    """`range(total)`, with a bar on standard error if `show`."""
    return track(range(total), description=f"{description:<24}", console=Console(stderr=True)) if show else range(total)
