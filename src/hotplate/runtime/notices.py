"""What a model has to tell the user: notes for the report, and one warning for each cause."""

import warnings

from hotplate.errors import HotplateWarning


class Notices:
    """The notes of one model, which `label` names in warnings."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.notes: dict[str, str] = {}  # by topic
        self._warned: set[str] = set()

    def note(self, topic: str, text: str, warn: bool = True) -> None:
        """Replace the topic's note. An empty text removes it."""
        self.notes.pop(topic, None)
        if text:
            self.notes[topic] = text
        if text and warn:
            self.warn(text)

    def warn(self, text: str) -> None:
        self._warn(text, f"{self.label} {text}")

    def eager(self, block: str, reason: str) -> None:
        self._warn(reason, f"{self.label}.{block} runs eagerly: {reason}")

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, HotplateWarning, stacklevel=2)
