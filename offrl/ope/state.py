"""The state that the estimator works with, and what it learns of it before any policy is looked at.

The state is the present row with its confounders. Past actions and rewards join it if they foretell the outcomes, past
states if they foretell the actions too, and the step or a trend in time if they foretell either. A routine,
such as the weekday, joins if it foretells the actions, and sharp boundaries if they foretell both.
Any other part would only add noise.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.dataset import Dataset
from offrl.data.store import Floats, Indices, Matrix
from offrl.ope import history, trees
from offrl.ope.basis import Basis, Features, Tabular
from offrl.ope.constants import FADES, FAINT, FEW, SAMPLE, SLIGHT, WIDTH
from offrl.ope.inputs import Inputs, action_codes, encode, is_pictured, label, projection, standardised
from offrl.ope.networks import apply, fitted, slopes, whitening
from offrl.ope.practice import last_change
from offrl.ope.propensities import counted_propensities, learnt_propensities
from offrl.ope.relevance import beyond, centred, foretells, like_steps, recurs
from offrl.ope.rows import LogRows, chunks


@dataclass(frozen=True, kw_only=True, eq=False)
class State:
    inputs: Inputs
    basis: Basis
    propensities: Matrix  # [M, A], as they were fitted.
    residuals: Matrix  # [N, 3], what it leaves unexplained of each step's end, reward and next value.
    parts: tuple[str, ...] = ()  # Those beyond the present row.
    change: float | None = None  # When the behaviour policy last changed.
    coarser: "State | None" = None  # The state before the past joined it, or else before sharp boundaries did.

    @classmethod
    def of_present(cls, log: LogRows, data: Dataset, window: int, seed: int, *, by_step: bool = False) -> "State":
        """Under a deadline, a table keeps the steps apart only if it is told to."""
        inputs, labels = encode(log, data, window), label(log, data, window, by_step=by_step)
        if labels is None:
            return _learnt(log, data, inputs, {}, [], seed)
        return _counted(log, data, inputs, Tabular.of(labels, log, pooled=log.timed and not by_step))

    @classmethod
    def learn(
        cls,
        log: LogRows,
        data: Dataset,
        window: int,
        seed: int,
        *,
        by_step: bool = False,
        earned: bool = False,
        sharp: bool = True,
    ) -> "State":
        """Only a ``sharp`` one looks for boundaries."""
        kept, cues = {history.EARNED: history.earned(log)} if earned else {}, list[Matrix]()
        if earned:
            state = _learnt(log, data, inputs := encode(log, data, window), kept, cues, seed)
        else:
            inputs = (state := cls.of_present(log, data, window, seed, by_step=by_step)).inputs
        times, steps, change = data.context.times(log.rows), history.ramps(log, log.steps), None
        leading = apply(whitening(numbers := torch.from_numpy(inputs.numbers), FEW), numbers).numpy()

        def grown(state: State, parts: dict[str, Matrix], alike: Indices | None = None) -> State:
            while more := {
                name: x for name, x in parts.items() if name not in kept and state._needs(log, name, x, alike)
            }:
                kept.update(more)
                state = _learnt(log, data, inputs, kept, cues, seed)
            return state

        if state.pooled and state._needs(log, history.STEP, steps):
            state = cls.of_present(log, data, window, seed, by_step=True)
        state = grown(state, {history.STEP: steps})
        if times is not None:  # Before the past joins, since that would give the time away.
            trend = history.ramps(log, times)
            # A routine is tested apart from the trend, but joins as it is, lest it give the time away too.
            routines = history.cycles(times, dated=data.context.dated)
            days = history.days(times, dated=data.context.dated)
            routines = {x: y for x, y in routines.items() if state._follows(log, y, trend, days)}
            kept.update(routines)
            state = _learnt(log, data, inputs, kept, cues, seed) if routines else state
            if (change := last_change(log, data.logged, times, state.inputs.numbers, state.propensities)) is not None:
                trend = np.column_stack([trend, np.where(times >= change, 1, -1).astype(np.float32)])
            if state.foretells_outcomes(log, trend):
                kept[history.TIME] = trend
            elif change is not None or state.foretells_actions(log, trend):
                cues.append(trend)
            state = _learnt(log, data, inputs, kept, cues, seed) if cues or history.TIME in kept else state
            dates = history.dates(log, times, dated=data.context.dated)
            state = grown(state, {history.DATES: beyond(log, dates, trend)})
        if sharp and (boundaries := state._boundaries(log, data)) is not None:
            kept[trees.BOUNDARIES] = boundaries
            state = replace(_learnt(log, data, inputs, kept, cues, seed), coarser=state)
        parts = history.past(log, leading, state.residuals[:, 1])
        alike = like_steps(log, leading) if parts else None
        whole = grown(
            grown(state, {name: x for name, x in parts.items() if name != history.EARLIER}, alike), parts, alike
        )
        return replace(whole, change=change, coarser=state.coarser if whole is state else state)

    @property
    def present(self) -> "State | None":
        """If the past is among the parts, the state without it."""
        return self.coarser if {*self.parts} & {*history.PAST} else None

    @property
    def pooled(self) -> bool:
        return isinstance(self.basis, Tabular) and self.basis.pooled

    def follows_the_step(self, log: LogRows, chances: Matrix) -> bool:
        """Whether a policy's ``[N, A]`` chances depend on the step, in like states."""
        taken = self._beyond(log, chances @ action_codes(log, chances.shape[1]))
        return foretells(log, self._beyond(log, history.ramps(log, log.steps)), taken)

    def _needs(self, log: LogRows, name: str, columns: Matrix, alike: Indices | None = None) -> bool:
        if name == history.STEP:
            return self.foretells_actions(log, columns) or self.foretells_outcomes(log, columns)
        if name not in history.PAST:
            return self.foretells_actions(log, columns)
        if fades := history.fades(log, name):
            if self._actions_linger(log, fades):
                return True
            taken = np.eye(self.propensities.shape[1], dtype=np.bool_)[log.store.actions]
            columns = np.hstack([columns[: log.acted], history.repeats(log, taken, fades)])
        # Among like steps only. The past says where in the present a step is, and so would foretell any misfit.
        return self.foretells_outcomes(log, columns, alike) and (
            name != history.STATES or self.foretells_actions(log, columns)
        )

    def _actions_linger(self, log: LogRows, fades: list[float]) -> bool:
        """Whether the unforeseen part of earlier actions foretells the outcomes.

        In a noisy table every effect is faint, and a late one counts as much as the present one. Misfit can pass for
        it only as far as the state shows that part, so the less it shows, the fainter an effect is believed.
        """
        unforeseen = self._unforeseen(log)
        earlier = np.hstack([history.traces(log, unforeseen, x)[: log.acted] for x in fades])
        hidden = self._beyond(log, earlier)
        shown = np.linalg.norm(earlier - hidden) / (np.linalg.norm(earlier) or 1)
        return foretells(log, hidden, self.residuals, FAINT * min(float(shown) / SLIGHT, 1))

    def _boundaries(self, log: LogRows, data: Dataset) -> Matrix | None:
        """``[M, 2]`` what trees foresee of the rewards and the actions, if the smooth fits miss a part of it in both.

        The trees also see those fits, since a threshold on one of them can follow a curved boundary.
        """
        if isinstance(self.basis, Tabular) or any(map(is_pictured, data.schema.leaves)):
            return None
        shared, rewards = self.basis.shared, history.standard_score(ahead(log, FADES[1]))
        forecasts = shared @ slopes(shared[: log.acted], rewards[:, None])
        codes = action_codes(log, self.propensities.shape[1])
        chances = self.propensities @ codes
        # Of many actions, only the contrast that goes with the rewards can pass for an effect.
        contrast = (chances - chances.mean(0)).T @ forecasts[:, 0]
        inputs = np.hstack([self.inputs.numbers, forecasts, chances])
        actions = history.standard_score((codes @ contrast)[log.store.actions])
        found = trees.cross_fitted(log, inputs, [rewards, actions])
        needed = self.foretells_outcomes(log, found) and self.foretells_actions(log, found)
        return standardised(found) if needed else None

    def basis_for(self, log: LogRows, chances: Matrix, values: Floats | None) -> Basis:
        """With columns that follow one policy: its ``[N, A]`` chances, and any ``[M]`` or ``[M, K]`` values of its own.

        Where past actions matter, they also say how often the episode has had its action, and has followed it so far.
        """
        if isinstance(self.basis, Tabular):
            return self.basis
        own, shared = [chances @ action_codes(log, chances.shape[1])], self.basis.shared
        # Its values are few columns, which add little noise, so their size all but spares them the penalty.
        known = [] if values is None else [FEW * standardised(values.reshape(len(values), -1))]
        if fades := history.fades(log, *self.parts):
            own.append(history.repeats(log, chances, fades))
            followed = chances[np.arange(log.acted), log.store.actions, None]
            known.append(standardised(history.traces(log, followed, fades[-1])))
        columns = standardised(np.hstack(own).round(4))
        # It is not asked where an episode was cut off, so there they are what the other features foresee.
        columns = np.vstack([columns, shared[log.acted :] @ slopes(shared[: log.acted], columns)])
        return Features(shared, np.hstack([columns, *known]))

    def foretells_actions(self, log: LogRows, columns: Matrix) -> bool:
        return foretells(log, self._beyond(log, columns), self._unforeseen(log))

    def _follows(self, log: LogRows, routine: Matrix, trend: Matrix, days: Indices) -> bool:
        """Whether the actions follow it. A campaign moves a whole day's steps, and so counts once."""
        columns, unforeseen = self._beyond(log, beyond(log, routine, trend)), self._unforeseen(log)
        occasions = (days * routine.shape[1] + routine.argmax(1))[: log.acted]
        return foretells(log, columns, unforeseen) and recurs(
            columns, beyond(log, unforeseen, trend[: log.acted]), occasions
        )

    def _unforeseen(self, log: LogRows) -> Matrix:
        codes = action_codes(log, self.propensities.shape[1])
        return np.asarray(codes[log.store.actions] - self.propensities[: log.acted] @ codes)

    def foretells_outcomes(self, log: LogRows, columns: Matrix, groups: Indices | None = None) -> bool:
        """With ``[N]`` groups, only differences within one count."""
        columns = self._beyond(log, columns)
        return foretells(log, columns if groups is None else centred(columns, groups, log.counts), self.residuals)

    def _beyond(self, log: LogRows, columns: Matrix) -> Matrix:
        """``[N, K]`` what the state does not say of the columns already."""
        columns = columns[: log.acted]
        if isinstance(self.basis, Tabular):
            return centred(columns, self.basis.index[: log.acted], log.counts)
        return columns - (shared := self.basis.shared[: log.acted]) @ slopes(shared, columns)


def _counted(log: LogRows, data: Dataset, inputs: Inputs, table: Tabular) -> State:
    targets, here, states = _targets(log), table.index[: log.acted], table.states[: log.acted]
    propensities = counted_propensities(log, table, data.num_actions)
    values = (np.bincount(states, targets[:, -1]) / np.bincount(states))[table.states]
    outcomes = centred(_outcomes(log, targets, values), here * data.num_actions + log.store.actions, log.counts)
    return State(inputs=inputs, basis=table, propensities=propensities, residuals=outcomes)


def _learnt(
    log: LogRows, data: Dataset, inputs: Inputs, parts: dict[str, Matrix], cues: list[Matrix], seed: int
) -> State:
    """The features are the inputs, the propensities, and the hidden layer of a network that foresees the outcomes.

    With the propensities among them, the solve balances whatever the behaviour policy acted on. Only they see the
    ``cues``, which are a trend in time.
    """
    everything, width = torch.from_numpy(np.hstack([inputs.numbers, *parts.values(), *cues])), inputs.numbers.shape[1]
    numbers = everything[:, : width + sum(x.shape[1] for x in parts.values())]
    propensities, behavior = learnt_propensities(log, everything, data.num_actions, seed)
    targets, taken = torch.from_numpy(_targets(log)), torch.tensor(log.store.actions)

    def wanted(rows: Tensor) -> Tensor:
        """The outputs of each row's own action, and then those that all share."""
        actions = nn.functional.pad(taken[rows, None], (0, 1), value=data.num_actions)
        return (actions[..., None] * targets.shape[1] + torch.arange(targets.shape[1])).flatten(1)

    def forecasts(outputs: Tensor) -> Tensor:
        return torch.add(*outputs.chunk(2, 1))

    def misfit(outputs: Tensor, rows: Tensor) -> Tensor:
        return (forecasts(outputs) - targets.index_select(0, rows)).square().sum(1)

    network = fitted(log, numbers, (data.num_actions + 1) * targets.shape[1], misfit, seed, wanted)
    some = numbers[np.random.default_rng(seed).permutation(len(numbers))[:SAMPLE]]

    def today(rows: Tensor) -> Tensor:
        """The propensities at the end of the log."""
        found = behavior(nn.functional.pad(rows, (0, everything.shape[1] - rows.shape[1]), value=1)).softmax(1)
        # Whitening costs the square of their number.
        return torch.as_tensor(found if data.num_actions <= 4 * WIDTH else found @ projected)

    projected = torch.from_numpy(projection(data.num_actions, WIDTH))
    linear, chances = whitening(some[:, :width], WIDTH), whitening(today(some), FEW)

    def raw(rows: Tensor) -> Tensor:
        return torch.cat([linear(rows[:, :width]), rows[:, width:], network.hidden(rows), chances(today(rows))], 1)

    white = whitening(raw(some), 4 * WIDTH)
    shared = apply(lambda rows: torch.cat([torch.ones(len(rows), 1), white(raw(rows))], 1), numbers).numpy()
    index, foreseen = torch.arange(log.acted), torch.empty_like(targets)
    for part in chunks(log.acted, FEW * (numbers.shape[1] + WIDTH)):
        foreseen[part] = forecasts(network(numbers[part], wanted(index[part])))
    values = shared @ slopes(shared[: log.acted], foreseen[:, -1:].numpy())
    outcomes = _outcomes(log, targets.numpy(), values[:, 0])
    known = np.hstack([foreseen.numpy(), action_codes(log)[log.store.actions], values[: log.acted]])
    calendar = [
        name not in (history.STEP, history.EARNED, trees.BOUNDARIES, *history.PAST)
        for name, columns in parts.items()
        for _ in columns.T
    ]
    calendar += [True] * (everything.shape[1] - numbers.shape[1])
    names = (data.context.names("time")[0] if timed else "" for timed in calendar)
    return State(
        inputs=Inputs(everything.numpy(), (*inputs.names, *names)),
        basis=Features(shared, shared[:, :0]),
        propensities=propensities,
        residuals=outcomes - known @ slopes(known, outcomes),
        parts=(*parts, *[history.TIME] * len(cues)),
    )


def _targets(log: LogRows) -> Matrix:
    """``[N, K]`` standard scores: the end, and the rewards to come over each horizon, the reward itself first."""
    columns = [log.store.terminated, *(ahead(log, fade) for fade in FADES)]
    return np.stack(list(map(history.standard_score, columns)), 1)


def ahead(log: LogRows, fade: float) -> Floats:
    """``[N]`` sums of the rewards to come, discounted and faded. An episode that was cut off goes on at the mean."""
    usual = log.store.rewards.mean(dtype=np.float64) / (1 - fade * log.discounts.mean())
    return log.store.returns_to_go(fade * log.gammas, lambda *_: float(usual))


def _outcomes(log: LogRows, targets: Matrix, values: Floats | Matrix) -> Matrix:
    """``[N, 3]`` what each step led to: the end, the reward, and the next of the ``[M]`` values."""
    return np.column_stack([targets[:, :2], values[log.following] * (log.discounts > 0)]).astype(np.float32)
