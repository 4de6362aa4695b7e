"""Prints rich's tables as plain text."""

from rich.console import Console
from rich.table import Table


def print_table(table: Table, width: int | None = None) -> None:
    """Prints the cells as they are, with no markup, and with no styles even if the environment forces colour."""
    Console(markup=False, highlight=False, emoji=False, color_system=None, width=width).print(table)
