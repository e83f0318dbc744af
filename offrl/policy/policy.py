"""A trained policy, for raw observations."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import repeat
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from offrl.config.keywords import Location
from offrl.data.columns import is_frame
from offrl.data.options import ReadOptions
from offrl.data.store import Indices, Store
from offrl.data.tables.stages import decisions_in, staged, stages_in
from offrl.errors import ConfigError, DatasetError, RunError
from offrl.models.advantage import TERMS
from offrl.policy.actor import Actor
from offrl.policy.advice import Advice, advise, at_levels
from offrl.policy.capacity import Capacity
from offrl.policy.explorer import Explorer, digested
from offrl.policy.frames import Records, as_frame, decision_columns, like, table_of, widened
from offrl.policy.input_warnings import UNMASKED, warn_of_inputs
from offrl.policy.observations import checked, checked_mask, checked_past, leaves_of, mask_in, unpadded, with_index
from offrl.policy.progress import NAMES, Tracker
from offrl.policy.readout import Readout
from offrl.policy.single import Single
from offrl.policy.windows import with_history
from offrl.printing import aligned, number
from offrl.replay.transitions import PolicyInput, logged_inputs
from offrl.results.kinds import Distribution

UNSAID: Any = object()  # A history of None says that every episode is new, and none at all is more likely a mistake.

logger = logging.getLogger(__name__)

CHUNK_VALUES = 2**22


class SoFar(TypedDict, total=False):
    """What a policy may need of each episode so far. The last three are numbers, or one for each row."""

    padding_mask: Any
    past: Any
    earned: Any
    step: Any
    discount: Any


class Policy:
    """What ``train`` and ``load_policy`` return.

    Observations are a batch ``[B, ...]``, or a dict, tuple or TensorDict of batches. A policy with a
    window takes ``[B, W, ...]``, oldest first, and a ``[B, W]`` ``padding_mask`` that is true before the
    episode's start, or the two together as a padded view gives them; its ``actor`` keeps both. One with a
    history also takes ``past``: ``[B, W - 1, 3]``, each earlier step's action, its reward and the gap after it. One
    with a risk takes what each episode has ``earned``, and may need its ``step`` or its ``discount``. A data
    frame's columns are matched by name. Tensors are answered with tensors, and all else with NumPy arrays.

    Attributes:
        num_actions: The length of every ``A`` axis.
        action_base: The log's number for the first action.
        action_names: The log's names for the actions, if it has any.
        feature_names: The columns of an observation in order, if the log named them.
        window: How many steps the policy sees.
        history: How many earlier steps it sees with their actions, rewards and gaps.
        gamma: The discount of its values.
        per: What that discount is for: a step, a period such as a day, or "column" if the log gave each step's own.
        risk: What it maximises over whole episodes.
        uses_masks: Whether it was trained with action masks.
    """

    def __init__(self, readout: Readout, *, gamma: float, per: str = "") -> None:
        self.readout, self.gamma, self.per = readout.eval().requires_grad_(False), gamma, per or "step"
        self.architecture = readout.network.architecture
        self.schema = schema = self.architecture.schema
        self.num_actions, self.window, self.uses_masks = schema.actions.count, self.architecture.window, schema.masked
        self.action_base, self.action_names = schema.actions.base, schema.actions.names
        self.feature_names, self.history = schema.feature_names, self.window - 1 if self.architecture.past else 0
        self.tracker, self.risk = Tracker(readout, gamma, self.per), readout.rule.risk

    def predict(self, observations: Any, action_mask: Any = None, **so_far: Unpack[SoFar]) -> Any:
        """``[B]`` actions in the log's own numbering. ``action_mask`` is ``[B, A]``, true where allowed."""
        return self._answer(self._labelled, observations, self._input(observations, so_far, action_mask, True))

    def explore(
        self,
        observations: Any,
        share: float,
        action_mask: Any = None,
        *,
        seed: int | None = None,
        **so_far: Unpack[SoFar],
    ) -> tuple[Any, Any]:
        """As ``predict``, but with the chance ``share`` another allowed action. Also gives ``[B]`` chances to log."""
        advice = self._advice(self._input(observations, so_far, action_mask, True), share, seed)
        actions = torch.from_numpy(self.schema.actions.answers)[advice.action]
        return self._like(observations, actions), self._like(observations, advice.chance)

    def decide(
        self,
        frame: Any,
        action_mask: Any = None,
        *,
        history: Any = UNSAID,
        earned: str | float | None = None,
        step: str | int | None = None,
        discount: str | float | None = None,
        interval: float | None = None,
        capacity: Mapping[str, float] | None = None,
        explore: float | None = None,
        seed: int | None = None,
        why: bool = False,
    ) -> Any:
        """For a pandas or Polars frame of raw rows, one of the same kind and index with the decisions.

        A dict or a pandas series is one row, and a list of dicts several. Each is answered in kind, from any thread.

        It has the action's columns, under the log's names and with its labels, and the decision's expected return
        as ``value``. Features and masks are found by name, and other columns are ignored.

        Args:
            history: For a policy that looks back, those episodes' earlier rows, as the log has them and in any order.
                None says that every episode is new.
            earned: For a policy with a risk, in place of a history: the column of each episode's discounted
                rewards so far.
            step: Likewise, the steps that it has taken. By default, the column that counted them in the log.
            discount: Likewise, the product of its discounts so far, if they are not the same for each step.
            interval: A chance, such as 0.8. It adds ``low`` and ``high``, between which the return falls that often.
            capacity: For each expression, such as ``"action == 'call'"``, the most rows that get such an action.
                They are those that gain most by it. A number below 1 is a share.
            explore: The chance of another allowed action. It adds ``action_prob``, the chance of the one decided.
            seed: Makes exploring repeatable for the same rows.
            why: Adds ``highest_value_action``, and ``why_not`` if that is not the decision.
        """
        options: dict[str, Any] = {"earned": earned, "step": step, "discount": discount, "interval": interval}
        options |= {"capacity": capacity, "explore": explore, "seed": seed}
        if isinstance(frame, Mapping):
            plain = action_mask is None and not why and all(x is None for x in options.values())
            if plain and self._single and (answer := self._single(frame)):
                return answer
            mask = None if action_mask is None else np.asarray(action_mask)[None]
            return self.decide([frame], mask, history=history, why=why, **options)[0]
        if hasattr(type(frame), "iloc") and not is_frame(frame):
            answer = self.decide(frame.to_dict(), action_mask, history=history, why=why, **options)
            return type(frame)(answer, name=frame.name, dtype=object)
        if (frame := as_frame(given_rows := frame, self.feature_names)) is None:
            raise DatasetError(
                f"decide takes a data frame, a dict or a list of dicts, got {type(given_rows).__name__}. "
                "For arrays, use predict."
            )
        rows, long = frame if isinstance(frame, Records) else with_index(frame), None
        if action_mask is None:
            action_mask = mask_in(rows, dict(self.schema.pins).get("action_mask", ""))
        if stages := stages_in(self.schema):
            if not len(frame):
                return like(frame, dict.fromkeys([*decisions_in(self.schema), "value"], np.empty(0)))
            long = staged(table_of(frame), ReadOptions(stage=stages), {}, bare=True)
            rows = long.table.columns
        if not (history is None or history is UNSAID) and (history := as_frame(given_rows := history)) is None:
            raise DatasetError(
                f"history must be a data frame, a list of dicts or None; got {type(given_rows).__name__}."
            )
        given = self._with_history(self._checked(rows, ("B",), action_mask, True), frame, history)
        if self.tracker.is_used and len(frame):
            so_far = {"earned": earned, "step": long.stages if long else step, "discount": discount}
            earlier = table_of(history) if history is not None and history is not UNSAID and len(history) else None
            today = long.table if long else table_of(frame)
            given = given._replace(progress=self.tracker.of_rows(today, so_far, earlier, told=history is not UNSAID))
        room = None if capacity is None else self.room([given], capacity)
        advice = self._advice(given, explore, seed, room, interval)
        columns = decision_columns(advice, self.schema.actions, chances=explore is not None, why=why)
        return like(frame, widened(columns, long) if long else columns)

    def room(self, batches: Iterable[PolicyInput], capacity: Mapping[str, float], counted: Any = slice(None)) -> Tensor:
        """``[B, A]`` the actions for which there is capacity in the batches' rows, of which some are ``counted``."""
        scarce = Capacity(self.schema, capacity)
        parts = [scarce.options(self.readout, x) for batch in batches for x in self._chunks(batch)]
        scores, bits = (np.concatenate(x) for x in zip(*parts, strict=True))
        room = np.ones(scores.shape, np.bool_)
        room[counted] = scarce.within(scores[counted], bits[counted])
        return torch.from_numpy(room)

    def exploring(self, share: float) -> Readout:
        """What acts while it explores so often."""
        return self.readout

    def q_values(self, observations: Any, **so_far: Unpack[SoFar]) -> Any:
        """``[B, A]`` expected returns."""
        return self._values(self.readout.q_values, observations, so_far)

    def quantiles(self, observations: Any, **so_far: Unpack[SoFar]) -> Any:
        """``[B, A, N]`` quantiles of the return, ascending, at the levels ``(i + 0.5) / N``."""
        return self._values(self.readout.quantiles, observations, so_far)

    def distribution(self, case: Mapping[str, Any] | Any, **so_far: Unpack[SoFar]) -> Distribution:
        """Each action's return for one case: a dict, a series or an observation. It has a plot and a frame."""
        if not self.readout.has_ranges:
            raise ConfigError(
                "This policy forecasts no distribution. Train with qr-dqn, and with any risk that it acts on."
            )
        named = hasattr(case, "keys") and self.feature_names
        found = np.asarray(self.quantiles(Records([dict(case)]) if named else np.asarray(case)[None], **so_far))[0]
        levels, titles = (np.arange(found.shape[1]) + 0.5) / found.shape[1], self.schema.actions.titles
        ranges = at_levels(torch.from_numpy(found), (0.1, 0.5, 0.9)).tolist()
        rows = [["Action", "10%", "50%", "90%"], *([x, *map(number, y)] for x, y in zip(titles, ranges, strict=True))]
        facts = {"levels": levels.tolist(), "quantiles": dict(zip(titles, found.tolist(), strict=True))}
        return Distribution(facts, "\n".join(aligned(rows)))

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Copy its run to that folder, from which ``load_policy`` and the commands take it."""
        raise RunError("This policy has no run to save.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_single"}

    @cached_property
    def _single(self) -> Single | None:
        return Single(self.readout) if Single.suits(self.readout) and not self.tracker.is_used else None

    def actor(self) -> Actor:
        """An actor for one episode at a time."""
        return Actor(self.tracker)

    def batches(self, store: Store, at: Indices, among: Any = None) -> Iterator[tuple[Indices, PolicyInput]]:
        """What it saw at those transitions, in pieces that need little memory, each with its part of ``at``.

        ``among`` has other ``rows`` and ``steps`` for ``at`` to count in, such as the final observations too.
        """
        rows, steps = (among or store).rows, (among or store).steps
        progress = self.tracker.at_rows(store) if self.tracker.is_used else None
        for start in range(0, len(at), self._batch_rows):
            index = at[start : start + self._batch_rows]
            given = logged_inputs(store, rows[index], steps[index], self.window, history=self.history > 0)
            yield index, given if progress is None else given._replace(progress=torch.from_numpy(progress[rows[index]]))

    @property
    def _batch_rows(self) -> int:
        plan = self.architecture
        frame = sum(math.prod(field.shape) for field in plan.fields) + sum(plan.hidden)
        frame += 16 * TERMS * bool(plan.advantages)  # Its ramps are quick only while they stay in the cache.
        return max(CHUNK_VALUES // (plan.members * (self.window * frame + plan.actions * plan.outputs)), 1)

    def _labelled(self, given: PolicyInput) -> Tensor:
        return torch.from_numpy(self.schema.actions.answers)[self.readout.action(given)]

    def _advice(
        self,
        given: PolicyInput,
        share: float | None,
        seed: int | None,
        room: Tensor | None = None,
        interval: float | None = None,
    ) -> Advice:
        if share is None and seed is not None:
            raise ConfigError("A seed changes nothing without explore. Give both, or neither.")
        explorer = None if share is None else Explorer(share, seed, (x[digested(len(x))] for x in given.present))
        readout = self.exploring(explorer.share) if explorer else self.readout
        rooms = repeat(None) if room is None else room.split(self._batch_rows)
        pairs = zip(self._chunks(given), rooms, strict=False)
        parts = [advise(readout, x, readout.features(x), explorer, own, interval) for x, own in pairs]
        return Advice._make(None if column[0] is None else torch.cat(column) for column in zip(*parts, strict=True))

    def _with_history(self, present: PolicyInput, frame: Any, history: Any) -> PolicyInput:
        if self.window == 1:  # So that one script serves a policy with a history and one without.
            return present
        if history is UNSAID:
            raise ConfigError(
                f"The policy looks back over {self.window} rows, so one row is not enough. Give history=, with these "
                "episodes' earlier rows, or history=None if all are new."
            )
        if history is None or not (len(history) and len(frame)):
            return with_history(self.readout, present, None, None)
        return with_history(self.readout, present, table_of(frame), table_of(history))

    def _values(self, read: Callable[[Tensor, PolicyInput], Tensor], observations: Any, so_far: SoFar) -> Any:
        if self.readout.network.head is None:
            raise ConfigError("A bc policy only clones the log and has no values. Train another algo for them.")
        given = self._input(observations, so_far, None, False)
        return self._answer(lambda batch: read(self.readout.features(batch), batch), observations, given)

    def _answer(self, read: Callable[[PolicyInput], Tensor], observations: Any, given: PolicyInput) -> Any:
        return self._like(observations, torch.cat([read(batch) for batch in self._chunks(given)]))

    def _like(self, observations: Any, answer: Tensor) -> Any:
        (first,), _ = unpadded(leaves_of(observations, self.architecture.fields[:1]), None)
        return answer.to(first.device) if isinstance(first, Tensor) else answer.numpy()

    def _input(self, observations: Any, so_far: SoFar, action_mask: Any, acts: bool) -> PolicyInput:
        if unknown := so_far.keys() - SoFar.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        leading: tuple[str | int, ...] = ("B",) if self.window == 1 else ("B", self.window)
        given, past = (
            self._checked(observations, leading, action_mask, acts, so_far.get("padding_mask")),
            so_far.get("past"),
        )
        progress = {name: so_far.get(name) for name in NAMES}
        if self.tracker.is_used and is_frame(observations) and len(observations) and progress["step"] is None:
            progress["step"] = self.tracker.counted(table_of(observations))
        given = given._replace(progress=self.tracker.given(len(given.observation[0]), progress, forecasts=not acts))
        if (past is None) == (self.history > 0):
            raise ConfigError(
                "The policy looks at earlier actions and rewards. Give them as past=, or use decide or policy.actor()."
                if self.history
                else "past= is for a policy that was trained with --history."
            )
        return (
            given if past is None else given._replace(past=checked_past(past, given.padding_mask, self.schema.actions))
        )

    def _checked(
        self, observations: Any, leading: tuple[str | int, ...], action_mask: Any, acts: bool, padding_mask: Any = None
    ) -> PolicyInput:
        plan = self.architecture
        given, padding_mask = unpadded(leaves_of(observations, plan.fields), padding_mask)
        advice = "For one observation at a time, use policy.actor()."
        leaves = [checked(leaf, field, leading, advice) for leaf, field in zip(given, self.readout.fields, strict=True)]
        rows = len(leaves[0])
        if any(len(leaf) != rows for leaf in leaves):
            raise DatasetError(f"The observation's parts have {[len(leaf) for leaf in leaves]} rows.")
        padding = self._padding(padding_mask, rows) if len(leading) > 1 or padding_mask is not None else None
        mask = None if action_mask is None else checked_mask(action_mask, (rows, self.num_actions))
        if acts:
            self.readout.constraints.checked(
                PolicyInput(tuple(leaves), padding, mask), "row {:,} (counting from 0)".format
            )
        if acts and mask is None and self.uses_masks:
            logger.warning(UNMASKED)
        for leaf, values in zip(plan.fields, leaves, strict=True):
            warn_of_inputs(leaf, (values if padding is None else values[~padding]).numpy())
        return PolicyInput(tuple(leaves), padding, mask)

    def _chunks(self, given: PolicyInput) -> Iterator[PolicyInput]:
        """So that a whole log can be passed at once."""
        size = self._batch_rows
        return (given.rows(slice(start, start + size)) for start in range(0, max(len(given.observation[0]), 1), size))

    def _padding(self, padding: Tensor | None, rows: int) -> Tensor | None:
        if padding is None:
            return None if self.window == 1 else torch.zeros(rows, self.window, dtype=torch.bool)
        if self.window == 1 or padding.shape != (rows, self.window):
            raise DatasetError(
                f"padding_mask has shape {list(padding.shape)}; it must be [B, W] and goes with a window "
                f"above 1. Here B is {rows} and the window is {self.window}."
            )
        return padding
