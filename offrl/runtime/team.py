"""Processes that share whole tasks. The first decides everything, and the others do what it hands them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from torch import distributed

from offrl.errors import OffrlError, RunError

Task = TypeVar("Task")
Done = TypeVar("Done")


class _Orders(NamedTuple):
    kind: str
    shares: Sequence[Sequence[Any]]  # By rank.


class _End(NamedTuple):
    succeeded: bool


class Team:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def shares(self, tasks: Sequence[Task]) -> list[Sequence[Task]]:
        """By rank. The first task is the leader's."""
        return [tasks[rank :: self.size] for rank in range(self.size)]

    def spread(self, kind: str, shares: Sequence[Sequence[Task]], own: Callable[[Sequence[Task]], Done]) -> list[Done]:
        """What each process makes of its share: this one with ``own``, and the others with theirs for that ``kind``."""
        if not any(shares[1:]):
            return [own(shares[0])]
        self._exchange(_Orders(kind, [(), *shares[1:]]))
        done = own(shares[0])
        _, *others = self._exchange(None)
        if errors := [x for x in others if isinstance(x, OffrlError)]:
            raise errors[0]
        return [done, *others]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Afterwards the others are let go."""
        try:
            yield
        except BaseException:
            with suppress(RunError):
                self._exchange(_End(False))
            raise
        self._exchange(_End(True))

    def follow(self, workers: Mapping[str, Callable[[Any], Any]]) -> bool:
        """Work until the leader has finished. Gives whether it succeeded."""
        done = None
        while not isinstance(message := self._exchange(done)[0], _End):
            try:
                done = message and workers[message.kind](message.shares[self.rank])
            except OffrlError as error:
                done = error
        return message.succeeded

    def _exchange(self, message: Any) -> list[Any]:
        """Every message is of this one kind, so a leader that fails can end the job at any turn."""
        messages = [message] * self.size
        try:
            if self.size > 1:
                distributed.all_gather_object(messages, message)
        except RuntimeError as error:
            raise RunError("Another process has stopped. All that was saved is kept: go on with --resume.") from error
        return messages
