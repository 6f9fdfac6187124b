"""Tells a bad day from a bad record."""

from batchd.engine.chunk import Message

SEVERAL = 3
PROBES = 10
"""Messages that may be failing, with none getting through, before no more are started."""


class Outage:
    """A message that has used its attempts is a bad record only if another has got through since it first failed.

    Until then it is a suspect, and has no outcome.
    """

    def __init__(self) -> None:
        self.failing: set[Message] = set()
        self.suspects: list[Message] = []
        self.streak = self._exhausted = 0
        """Messages that have used their attempts since one got through: those that had not failed before, and all."""
        self.any_through = False
        self.unreachable = self._unavailable = False
        self.error = ""

    def got_through(self) -> list[Message]:
        """The suspects, which are now known to be at fault themselves."""
        self.any_through, self.unreachable = True, False
        self.streak = self._exhausted = 0
        self.failing.clear()
        return self.release()

    def release(self) -> list[Message]:
        suspects, self.suspects = self.suspects, []
        return suspects

    def failed(self, message: Message, error: str, *, unreachable: bool) -> None:
        self.unreachable, self.error = unreachable, error
        if message.attempts == 1:
            self.failing.add(message)

    def suspect(self, message: Message, status: int | None) -> bool:
        """Called when `message` has used its attempts. False if it is at fault itself."""
        if message not in self.failing:
            return False
        self.failing.remove(message)
        self._exhausted += 1
        self._unavailable = status == 503 and len(message.positions) > 1
        if message.chunk.origins and not self.unreachable:
            return False  # it was deferred already, so deferring it condemns nothing
        self.suspects.append(message)
        self.streak += self.unreachable or not message.failed_before
        return True

    def is_certain(self) -> bool:
        return self.streak >= SEVERAL

    def is_likely(self) -> bool:
        """The judgement when there is nothing left to try."""
        return self.unreachable or (self.streak > (0 if self._unavailable else 1) and not self.any_through)

    def is_possible(self) -> bool:
        """Nothing has got through, but only messages that had failed before were tried."""
        return (self._exhausted >= SEVERAL or self._unavailable) and not self.any_through

    def is_unlikely(self) -> bool:
        return self._exhausted < SEVERAL
