"""Learners of any shapes, shared out as populations among the cores."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from offrl.config.options import Plan
from offrl.replay.transitions import Transitions
from offrl.runtime.hardware import lanes_and_threads, threads
from offrl.runtime.population import step_shape
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.step import Step
from offrl.training.learner import AnyLearner, Learner
from offrl.training.lookup import TableLearner


class Solving(NamedTuple):
    """A table's ``Step``."""

    learner: TableLearner
    transitions: Transitions
    compiled: bool = False
    captured: bool = False

    def __call__(self) -> None:
        self.learner.update(self.transitions)


class Crew:
    """Calling it makes that many updates of every learner.

    Populations exchange nothing, and their kernels let go of Python's lock, so each runs on a plain thread.

    Attributes:
        steps: Each learner's, in order. Those of one population are the same object.
    """

    def __init__(self, steps: list[Step | Solving], pool: ThreadPoolExecutor | None) -> None:
        self.steps, self._pool = steps, pool
        self._distinct = list(dict.fromkeys(steps))

    def __call__(self, updates: int) -> None:
        def update(step: Step | Solving) -> None:
            for _ in range(updates):
                step()

        list((self._pool.map if self._pool else map)(update, self._distinct))


@contextmanager
def assembled(
    learners: Sequence[AnyLearner], transitions: Callable[[Plan], Transitions], processes: ProcessGroup
) -> Iterator[Crew]:
    """The crew of learners that are all at the same update, with torch's threads set for it."""
    lanes, each = lanes_and_threads(learners[0].plan, [x.architecture for x in learners], processes.device)
    alike: defaultdict[object, list[Learner]] = defaultdict(list)
    steps: dict[AnyLearner, Step | Solving] = {}
    for learner in learners:
        if isinstance(learner, Learner):
            alike[step_shape(learner.plan, learner.architecture)].append(learner)
        else:
            steps[learner] = Solving(learner, transitions(learner.plan))
    with threads(each), ThreadPoolExecutor(lanes) as pool:
        for group in alike.values():
            # Every lane takes a share of every shape, so the lanes finish together whatever each shape costs.
            for population in filter(None, (group[lane::lanes] for lane in range(lanes))):
                steps |= dict.fromkeys(population, Step(population, transitions(group[0].plan), processes))
        yield Crew([steps[learner] for learner in learners], pool if lanes > 1 else None)
