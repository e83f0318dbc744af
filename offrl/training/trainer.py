"""The training loop: updates of all members together, and between them each one's metrics and checkpoints."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from tqdm import tqdm

from offrl.data.dataset import Dataset
from offrl.runtime.hardware import free_bytes, needed_bytes
from offrl.runtime.pool import Crew, assembled
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.signals import StopRequest, deferred_stops
from offrl.training.feeding import feeder
from offrl.training.member import Member

PART_SHARE = 0.25  # Of the memory, for the members that train at once. Recording a step takes more for a moment.
MOST_AT_ONCE = 128  # Each holds a file open.
SLICE_SECONDS = 0.5  # Several members stop at the same update, and look for a signal about this often.


class Loop:
    """Trains members on one log. Between two calls of ``advance``, any of them can be dropped.

    Attributes:
        seconds: Spent on updates alone.
        signal: The one that stopped it, after every member was saved. Otherwise 0.
        captured: Whether the steps were CUDA graphs.
    """

    def __init__(self, data: Dataset, processes: ProcessGroup, *, quiet: bool = False) -> None:
        self.data, self.processes, self.quiet = data, processes, quiet or not processes.leads
        self.seconds, self.signal, self.captured = 0.0, 0, False
        self._transitions = feeder(data.learnable)

    def advance(self, members: Sequence[Member], until: int | None = None, *, title: str = "") -> None:
        """Take each member to update ``until`` or to its last, unless it diverges, and save it there."""
        members = [model for member in members for model in (member, *member.folds)]
        ends = {member: min(member.run.plan.steps, until or member.run.plan.steps) for member in members}
        parts = list(self._parts([member for member in members if _goes_on(member, ends)]))
        total, done = sum(ends.values()), sum(min(member.done, end) for member, end in ends.items())
        hidden = True if self.quiet or not parts else None
        with tqdm(desc=title, total=total, initial=done, unit=" updates", disable=hidden, leave=not title) as self._bar:
            for part in parts:
                with ExitStack() as stack:
                    for member in part:
                        stack.enter_context(member.opened(self.data, self.processes))
                    while not self.signal and (going := [member for member in part if _goes_on(member, ends)]):
                        # After a kill some may be ahead, and they wait for the others.
                        behind = [member for member in going if member.done == min(x.done for x in going)]
                        end = min(ends[member] if member in behind else member.done for member in going)
                        self._together(behind, end)
                if self.signal:
                    return
                for member in part if len(parts) > 1 else ():
                    member.release()

    def _parts(self, members: Sequence[Member]) -> Iterator[list[Member]]:
        """As many at a time as fit in memory. A custom encoder owns torch's generator, so it trains alone."""
        room, part, used = PART_SHARE * free_bytes(self.processes.device), list[Member](), 0.0
        for member in members:
            run = member.run
            need = room if member.encoder is not None else needed_bytes(run.architecture, run.plan.batch_size)
            need += 8 * len(self.data)  # The numbers of its rows, twice.
            if part and (used + need > room or len(part) == MOST_AT_ONCE):
                yield part
                part, used = [], 0
            part.append(member)
            used += need
        if part:
            yield part

    def _together(self, members: list[Member], end: int) -> None:
        """From the update that all are at to ``end``, or until one diverges or a signal comes. Then all are saved."""
        processes = self.processes
        with assembled([member.learner for member in members], self._transitions, processes) as crew:
            for member, step in zip(members, crew.steps, strict=True):
                member.begin(compiled=step.compiled, leads=processes.leads)
            self.captured = all(step.captured for step in crew.steps)
            with deferred_stops() as request:
                while members[0].done < end and not self.signal and not any(member.failure for member in members):
                    due = min(end, *(member.next_pause() for member in members)) - members[0].done
                    updates, seconds = self._update(crew, due, request)
                    self.seconds += seconds
                    rows = [member.advanced(updates, seconds) for member in members]
                    self._bar.update(updates * len(members))
                    if len(rows) == 1 and rows[0]:
                        self._bar.set_postfix(rows[0], refresh=False)
                    self.signal = processes.highest(request.signal)
                for member in members:
                    member.save()
                self.signal = processes.highest(request.signal)

    def _update(self, crew: Crew, due: int, request: StopRequest) -> tuple[int, float]:
        """Make ``due`` updates, or fewer if a signal comes. Gives their number and their seconds."""
        made, size, began = 0, 1, time.perf_counter()
        # Several processes must stop at the same update, so they stop only at a pause.
        while made < due and not (request.signal and self.processes.size == 1):
            crew(size)
            made += size
            if len(crew.steps) > 1:
                size = min(due - made, int(SLICE_SECONDS * made / (time.perf_counter() - began)) + 1)
        if self.processes.device.type == "cuda":
            torch.cuda.synchronize(self.processes.device)
        return made, time.perf_counter() - began


def _goes_on(member: Member, ends: dict[Member, int]) -> bool:
    return not member.failure and member.done < ends[member]
