"""How work tells its caller of its progress. An event is plain data with a "kind"; `report.console` shows them."""

from collections.abc import Callable
from typing import Any

Event = dict[str, Any]
OnEvent = Callable[[Event], None]


def ignore(event: Event) -> None:
    pass


def notes_to(on_event: OnEvent) -> Callable[[str], None]:
    """A function that sends a line of text."""
    return lambda text: on_event({"kind": "note", "text": text})
