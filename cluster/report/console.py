"""What the terminal shows: a live bar for a person, plain lines for a job's log."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from cluster.report import tables
from cluster.runs import results

if TYPE_CHECKING:
    from cluster.distributed.context import Event

LOG_SECONDS = 10

# Without markup, so that a name like "[red]" stays text.
console = Console(markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    console.print(_printable(text), soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    content = tables.Table(title, list(header), [[tables.cell(value) for value in row] for row in rows])
    table, numeric = Table(box=box.SIMPLE_HEAD), content.numeric_columns()
    for column, name in enumerate(header):
        table.add_column(name, justify="right" if column in numeric else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*map(_printable, row))
    if title:
        note(title)
    # A log has no edge, and rich would wrap it at 80 columns.
    (console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=500)).print(table)


def _printable(text: str) -> str:
    """A file's name may hold escape codes, or bytes that are no text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Status:
    """One line on how far the work is."""

    def __init__(self, total: int) -> None:
        columns = (SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False))
        self.bar = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4
        )
        self.task = self.bar.add_task("starting workers", total=total)
        self.printed = -float("inf")

    def update(self, text: str, done: float | None = None) -> None:
        self.bar.update(self.task, description=text, completed=done)
        if not console.is_terminal and done is not None and time.monotonic() - self.printed > LOG_SECONDS:
            self.printed = time.monotonic()
            note(text)

    def other(self, event: "Event") -> None:
        """The events that every kind of run has."""
        if event["kind"] == "note":
            note(event["text"])
        elif event["kind"] == "restart":
            note(f"The workers failed, and are being restarted: {event['text']}")


def follow_training(events: Iterable["Event"], steps: int, batch_size: int) -> None:
    status = Status(steps)
    with status.bar:
        for event in events:
            if event["kind"] == "start":
                verb = f"Resuming at step {event['step']}" if event["step"] else "Training"
                note(
                    f"{verb} on {event['workers']} {event['device'].upper()} "
                    f"worker{'s' * (event['workers'] > 1)} in {event['precision']}."
                )
            elif event["kind"] == "log":
                step, rate = event["step"], event["images_per_second"]
                left = timedelta(seconds=round((steps - step) * batch_size / rate))
                status.update(
                    f"stage {event['stage']}  step {step}/{steps}  loss {event['loss']:.3f}  {rate:,.0f} img/s  "
                    f"{event['data_wait']:.0%} waiting for data  {left} left",
                    step,
                )
            elif event["kind"] == "validating":
                status.update("validating")
            elif event["kind"] == "validation":
                scores = ", ".join(f"{results.headline(row):.1f} at {row['resolution']} px" for row in event["rows"])
                note(f"{results.headline_name(event['rows'][0])} at step {event['step']}: {scores}")
            else:
                status.other(event)
