"""What the terminal shows: a live bar for a person, plain lines for a job's log."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from cluster.errors import printable
from cluster.events import Event, OnEvent, ignore
from cluster.report import tables
from cluster.runs import results

MIN_GPU_BATCH = 16
LOG_SECONDS = 10

# Without markup, so that a name like "[red]" stays text.
console = Console(markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    console.print(printable(text), soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    content = tables.Table(title, list(header), [[tables.cell(value) for value in row] for row in rows])
    table, numeric = Table(box=box.SIMPLE_HEAD), content.numeric_columns()
    for column, name in enumerate(header):
        table.add_column(name, justify="right" if column in numeric else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*map(printable, row))
    if title:
        note(title)
    # A log has no edge, and rich would wrap it at 80 columns.
    (console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=500)).print(table)


@contextmanager
def progress(verbose: bool) -> Iterator[OnEvent]:
    """Gives the function that shows a run's events, or ignores them."""
    if not verbose:
        yield ignore
        return
    display = _Display()
    try:
        yield display.show
    finally:
        display.bar.stop()


class _Display:
    """Each kind of event that is shown has a method of its name."""

    def __init__(self) -> None:
        columns = (SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False))
        self.live = console.is_terminal or console.is_jupyter
        self.bar = Progress(*columns, console=console, transient=True, disable=not self.live, refresh_per_second=4)
        self.task = self.bar.add_task("starting workers", total=None)
        self.printed, self.steps, self.batch_size, self.current_pass = -float("inf"), 0, 0, Event()

    def show(self, event: Event) -> None:
        getattr(self, f"on_{event['kind']}", ignore)(event)

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self.bar.start()
        self.bar.update(self.task, description=text, completed=done, total=total)
        if not self.live and done is not None and time.monotonic() - self.printed > LOG_SECONDS:
            self.printed = time.monotonic()
            note(text)

    def on_note(self, event: Event) -> None:
        note(event["text"])

    def on_table(self, event: Event) -> None:
        self.bar.stop()
        table = event["table"]
        show_table(table.title, table.header, table.rows)
        if table.caption:
            note(table.caption)
            note("")

    def on_plan(self, event: Event) -> None:
        self.steps = event["steps"]
        self.status("starting workers")

    def on_start(self, event: Event) -> None:
        workers, plural, step = event["workers"], "s" * (event["workers"] > 1), event.get("step")
        verb = "Evaluating" if step is None else f"Resuming at step {step}" if step else "Training"
        devices = f"GPU{plural} ({event['gpu']})" if event["gpu"] else f"CPU worker{plural}"
        note(f"{verb} on {workers} {devices} in {event['precision']}{', compiled' * event.get('compiled', False)}.")
        self.batch_size = event.get("batch_size", 0)
        if event["gpu"] and 0 < self.batch_size < MIN_GPU_BATCH * workers:
            note(
                f"Each GPU gets only {self.batch_size / workers:.3g} images a step, which leaves it mostly idle. "
                f"For {MIN_GPU_BATCH} or more, raise batch_size or use fewer workers."
            )

    def on_log(self, event: Event) -> None:
        step, rate = event["step"], event["images_per_second"]
        left = timedelta(seconds=round((self.steps - step) * self.batch_size / rate))
        text = f"stage {event['stage']}  step {step}/{self.steps}  loss {event['loss']:.3f}  {rate:,.0f} img/s"
        self.status(f"{text}  {event['data_wait']:.0%} waiting for data  {left} left", step, self.steps)

    def on_validating(self, event: Event) -> None:
        self.status("validating")

    def on_validation(self, event: Event) -> None:
        for corruption, rows in groupby(event["rows"], key=lambda row: row["corruption"]):
            scores = (f"{results.headline(row):.1f} at {tables.resolution_name(row, long=True)}" for row in rows)
            name = results.headline_name(event["rows"][0])
            note(f"{name} at step {event['step']}{f', {corruption}' * bool(corruption)}: {', '.join(scores)}")

    def on_pass(self, event: Event) -> None:
        self.current_pass = event

    def on_images(self, event: Event) -> None:
        name, number, passes = (self.current_pass[key] for key in ("name", "number", "passes"))
        text = f"{name} ({number + 1} of {passes})  {event['done']:,}/{event['count']:,} images"
        self.status(text, number + event["done"] / event["count"], passes)
