"""Choosing what judges a run, an environment or logged episodes, and judging it."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from typing import Any, NamedTuple, Unpack

from offrl.config.config import check_names, checked_option
from offrl.config.keywords import Judging, Location, Names, with_keywords
from offrl.config.options import Plan
from offrl.config.periods import DAYS
from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.discounting import check_discount, discounted
from offrl.data.finding import Source, files_of, find_files, is_table
from offrl.data.names import join_names
from offrl.data.options import ReadOptions
from offrl.errors import ConfigError, DatasetError
from offrl.evaluation.capacity import CapacityCurve, Rationing
from offrl.evaluation.frontier import Frontier, frontier
from offrl.evaluation.logs import Logged, choose_episodes, other_sample, read_log, run_of
from offrl.evaluation.rules import Rule, from_column, from_function
from offrl.evaluation.trials import Trial, read_trial
from offrl.online.environments import Environment, given_environment, logged_environment
from offrl.online.rollouts import Schedule
from offrl.online.scores import Played, score
from offrl.ope import Estimate, Estimator, assess
from offrl.ope.breakdown import Breakdown, Questions, break_down
from offrl.policy.policy import Policy
from offrl.results.kinds import Evaluation
from offrl.runs.opening import policy_of
from offrl.runs.run import Run, RunPolicy

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for. With nothing, the log's environment is played, or else its held-out episodes used."""

    environment: Environment | None = None
    data: Dataset | Source | None = None
    held_out: bool = False
    reading: Mapping[str, Any] = field(default_factory=dict)
    schedule: Schedule = field(default_factory=Schedule)
    columns: Sequence[str] = ()  # Each names the column or columns in which the log holds a rule's actions.
    gamma: float | None = None  # For estimates. By default, the first run's.
    per: str | None = None  # What that is for. By default, as for the first run.
    questions: Questions = field(default_factory=Questions)
    since: object = None  # When today's practice began, as the user wrote it.
    capacity: Mapping[str, float] | None = None  # An expression, and the share of the decisions that it may be true of.
    arm: str | None = None  # The column that holds a trial's arms.

    def __post_init__(self) -> None:
        check_names(self.reading, (entry.name for entry in fields(ReadOptions)))
        if self.gamma is not None:
            checked_option("gamma", self.gamma)
        if self.capacity is not None and (
            self.arm or not isinstance(self.capacity, Mapping) or len(self.capacity) != 1
        ):
            raise ConfigError("An estimate takes one capacity, an expression and a share, and no --arm beside it.")
        if self.per is not None:
            object.__setattr__(self, "per", checked_option("per", self.per))

    @classmethod
    def of(
        cls,
        data: Dataset | Source | None,
        options: Mapping[str, Any],
        *,
        outcome: Names = None,
        by: str | None = None,
        **others: Any,
    ) -> "Request":
        """From the keywords of ``Judging``, less those that are about the policy."""
        reading = dict(options)

        def taken(*names: str) -> dict[str, Any]:
            return {name: reading.pop(name) for name in names if name in reading}

        environment, schedule = (
            given_environment(reading.pop("env", None)),
            taken("episodes", "seed", "max_steps", "parallel"),
        )
        others |= taken("held_out", "gamma", "per", "since", "capacity") | {"questions": Questions.of(outcome, by)}
        return cls(environment=environment, data=data, schedule=Schedule(**schedule), reading=reading, **others)

    def environment_for(self, runs: Sequence[Run]) -> Environment | None:
        """None if logged episodes are to judge."""
        asks_for_logs = self.data is not None or self.held_out or bool(self.columns) or self.gamma is not None
        asks_for_logs |= self.since is not None or self.per is not None or bool(self.capacity)
        if self.environment and asks_for_logs:
            raise ConfigError("Give either an environment to play or logged episodes to estimate from, not both.")
        if self.environment and self.questions:
            raise ConfigError("--outcome and --by name columns of a log. Give a log, and no environment.")
        used = {"max_episode_steps", "categorical"} if self.questions.by else {"max_episode_steps"}
        if self.data is None and (unused := set(self.reading) - used):
            raise ConfigError(f"{', '.join(sorted(unused))} says how a --dataset is read. Give one, or leave it out.")
        if self.environment or asks_for_logs or self.questions:
            return self.environment
        named = {run.data.env_id for run in runs} - {None}
        setups = {run.data.env_setup for run in runs} - {None}
        if len(named) > 1 or len(setups) > 1:
            raise ConfigError("The runs' logs name different environments. Give --env or --dataset.")
        return logged_environment(next(iter(named), None), next(iter(setups), None))

    def schedule_for(self, run: Run) -> Schedule:
        """A time limit that the log was read with holds in the environment too."""
        limit = {**run.data.options, **self.reading}.get("max_episode_steps")
        return replace(self.schedule, max_steps=self.schedule.max_steps or limit)

    def episodes_for(self, policies: Sequence[Policy]) -> list[Logged]:
        """One for each policy, and then one for each of the columns."""
        runs = [run_of(policy) for policy in policies]
        if self.data is None and len({run.data.fingerprint for run in runs}) > 1:
            raise ConfigError("The runs were trained on different logs. Give --dataset or --env to judge them all.")
        chosen, data = self._from_another_sample(policies) or self._chosen(policies, self._log(runs))
        data, episodes = (chosen[0].data, chosen[0].episodes) if chosen else (data, None)
        return chosen + [Logged(data=data, candidate=from_column(data, x), episodes=episodes) for x in self.columns]

    def _log(self, runs: Sequence[Run]) -> Dataset:
        rereads = self.columns or "categorical" in self.reading
        if self.data is not None or not runs or (rereads and (runs[0].data.sources or runs[0].memory)):
            return self.read(runs[0] if runs else None)
        return runs[0].dataset()

    def _chosen(self, policies: Sequence[Policy], data: Dataset, unseen: bool = False) -> tuple[list[Logged], Dataset]:
        data, held_out = self.discounted(data, list(map(run_of, policies))), self.held_out or self.data is None
        return choose_episodes(policies, data, held_out=held_out, unseen=unseen) if policies else [], data

    def _from_another_sample(self, policies: Sequence[Policy]) -> tuple[list[Logged], Dataset] | None:
        """Runs that learnt from a sample of a table are judged on more of it than they held out."""
        runs = list(map(run_of, policies))
        # Read in another way, other columns might decide which episodes a sample has.
        if not runs or isinstance(self.data, Dataset) or set(self.reading) - {"categorical"}:
            return None
        if self.data is not None and not runs[0].data.is_from(files_of(self.data)):
            return None
        try:
            if share := other_sample(runs):
                reading = {**self.reading, "sample": share}
                data = read_log(runs[0], runs[0].data.sources, reading, self.columns or None)
                return self._chosen(policies, data, unseen=True)
        except DatasetError as error:
            logger.warning("The table's other episodes cannot judge it. %s", error)
        return None

    def read(self, run: Run | None) -> Dataset:
        if run is None and (self.data is None or self.held_out):
            raise ConfigError("A rule is judged on a log, and has no held-out episodes. Give --dataset, or data=.")
        source: Any = self.data
        if run and source is None:
            source = run.memory[0] if run.memory else run.data.sources
        tabular = (
            self.columns and not isinstance(source, Dataset) and (is_frame(source) or is_table(find_files(source)[0]))
        )
        return read_log(run, source, self.reading, self.columns if tabular else None)

    def discounted(self, data: Dataset, runs: Sequence[Run]) -> Dataset:
        """As the estimates discount it. A run has settled what its gamma is for."""
        per = self.per or ((runs[0].plan.per or "step") if runs else "")
        if self.per is None and len({run.plan.per or "step" for run in runs}) > 1:
            logger.warning("The runs' discounts are for different periods. All are judged by the first's: a %s.", per)
        if runs and runs[0].data.gammas and data.logged.gammas is None and self.gamma is None:
            raise ConfigError(
                "The run's log gave each step's discount, and this one does not. Give --field gamma= or --gamma."
            )
        check_discount(data, Plan.gamma if self.gamma is None else self.gamma, given=self.gamma is not None, per=per)
        return discounted(data, per)

    def estimator(self, logged: Logged, gamma: float) -> Estimator:
        """Of today's practice."""
        since = None if self.since is None else logged.data.context.moment(self.since)
        data, candidate = logged.chosen, logged.candidate
        if (
            candidate.carries
            and logged.policy
            and (gamma, data.store.period) != (logged.policy.gamma, DAYS.get(logged.policy.per))
        ):
            raise ConfigError("The policy acts on what it has earned at its own discount. Leave --gamma and --per out.")
        earned = candidate.needs_earned(data.store)
        return Estimator(data, gamma=gamma, window=candidate.window, seed=self.schedule.seed, earned=earned).today(
            since
        )

    def discount(self, policies: Sequence[Policy]) -> float:
        if self.gamma is not None:
            return self.gamma
        gamma = policies[0].gamma if policies else Plan.gamma
        if any(policy.gamma != gamma for policy in policies):
            logger.warning("The runs have different discounts. All are judged by the first's, %g.", gamma)
        return gamma


class Examined(NamedTuple):
    """All that a log says about one policy."""

    estimate: Estimate
    breakdown: Breakdown
    capacity: CapacityCurve | None = None
    frontier: Frontier | None = None

    def text(self, *, details: bool = False) -> str:
        """Harm to a segment is said beside the verdict, and the tables come before the notes."""
        head, *rest, notes = self.estimate.text(details=details).split("\n\n")
        verdict, *advice = head.split("\n")
        head = "\n".join([verdict, *self.breakdown.warnings, *advice])
        tables = (x.text() for x in (self.frontier, self.capacity, self.breakdown) if x is not None)
        return "\n\n".join(filter(None, [head, *rest, *tables, notes]))


def evaluation_of(policy: Policy | Rule | None, request: Request) -> tuple[Played | Examined | Trial, dict[str, Any]]:
    """The result, and its JSON form with what it rests on. With no policy, the request's column is judged."""
    policies = [policy] if isinstance(policy, Policy) else []
    runs = list(map(run_of, policies))
    facts: dict[str, Any] = {"run": runs[0].name if runs else None}
    if request.arm:
        if request.data is None or request.environment or request.columns or request.held_out or (policy and not runs):
            raise ConfigError(
                "--arm compares the arms of a trial. Give its log as --dataset, and no rule or environment."
            )
        log = read_trial(runs[0] if runs else None, request.data, request.reading, request.arm)
        aim = (policies[0].risk, policies[0].architecture.scale) if policies else ()
        trial = Trial.of(
            request.discounted(log, runs), request.questions, request.discount(policies), request.since, *aim
        )
        return trial, facts | trial.to_json()
    if environment := request.environment_for(runs):
        if not runs:
            raise ConfigError("A function is judged from a log. Give data= and gamma=, and no environment.")
        played = score(environment, policies[0], request.schedule_for(runs[0]), runs[0].data.mean_return)
        if limit := runs[0].plan.limit:
            logger.warning("The limit %s is not checked in an environment. --held-out checks it on the log.", limit)
        return played, facts | played.to_json()
    if policy is None or isinstance(policy, Policy):
        (logged,) = request.episodes_for(policies)
    else:
        data, library = request.discounted(request.read(None), []), type(request.data).__module__.partition(".")[0]
        logged = Logged(data=data, candidate=from_function(data, policy, library if is_frame(request.data) else None))
    gamma = request.discount(policies)
    questions = request.questions.about(runs[0].plan, logged.data, gamma) if runs else request.questions
    found = examine(logged, questions, gamma, request)
    facts |= {"source": logged.describe()} | described(logged, found.estimate)
    if found.frontier:
        facts |= {"frontier": found.frontier.points, "frontier_baseline": found.frontier.today}
    return found, facts | found.breakdown.to_json() | ({"capacity": asdict(found.capacity)} if found.capacity else {})


def examine(logged: Logged, questions: Questions, gamma: float, request: Request) -> Examined:
    questions.check(logged.data)
    (found,) = examine_each([logged], [questions], gamma, request)
    return found if request.capacity else found._replace(frontier=frontier(logged, found.estimate))


def examine_each(
    each: Sequence[Logged], questions: Sequence[Questions], gamma: float, request: Request
) -> list[Examined]:
    """On the same episodes of one log. Those that read it alike share an estimator."""
    logger.info("Estimating from %s.", each[0].describe())
    estimators, results = dict[object, Estimator](), []
    for logged, asked in zip(each, questions, strict=True):
        candidate = replace(logged.candidate, choose=cache(logged.candidate.choose))  # A function is asked only once.
        schema, window = logged.data.schema, candidate.window
        reading = (
            schema.actions,
            window,
            candidate.needs_earned(logged.data.store),
            *((leaf.key, leaf.features) for leaf in schema.leaves),
        )
        if reading not in estimators:
            estimators[reading] = request.estimator(logged, gamma)
        rationing = None
        if request.capacity and (logged.policy or len(each) == 1):  # Beside runs, a rule is judged as it is.
            rationing = Rationing(logged, estimators[reading], *next(iter(request.capacity.items())))
        result = assess(estimators[reading], rationing.candidate if rationing else candidate)
        breakdown = break_down(result, asked)
        notes = [*breakdown.notes, *logged.notes(), *result.notes]
        results.append(
            Examined(replace(result, notes=notes), breakdown, rationing.curve(result) if rationing else None)
        )
    return results


def described(logged: Logged, result: Estimate) -> dict[str, Any]:
    return {"trained_on": logged.candidate.trained_on, "overlap": logged.overlap} | result.to_json()


def evaluated(policy: Policy | Rule | None, request: Request, *, details: bool = False) -> Evaluation:
    found, facts = evaluation_of(policy, request)
    titles = {"Arms": request.arm, "Column": "".join(request.columns[:1]), "Run": facts["run"]}
    title = [f"{kind}: {name}" for kind, name in titles.items() if name][:1]
    return Evaluation(
        facts, "\n".join([*title, found.text(details=details) if isinstance(found, Examined) else found.text()])
    )


@with_keywords
def evaluate(
    policy: Policy | Rule | Location | None,
    data: Dataset | Source | None = None,
    *,
    policy_column: Names = None,
    outcome: Names = None,
    by: str | None = None,
    arm: str | None = None,
    **options: Unpack[Judging],
) -> Evaluation:
    """Score a policy, a run folder or a function, and return what ``offrl eval --json`` prints.

    With neither ``env`` nor ``data``: the environment that its log names, else the log that it was trained on.
    A function gets the features of ``data``, as a frame for a table and otherwise as an array. It gives
    actions in the log's labels, or ``[B, A]`` chances.

    Args:
        env: An environment to play: a Gymnasium id, an instance, or a function that makes one.
        data: A log to estimate from: a dataset, a data frame, or its path or paths.
        held_out: Estimate from its own log, by models that did not learn from the episodes that judge them.
        episodes: How many to play.
        max_steps: The step cap. By default the time limit, or 10,000 if there is none.
        parallel: The most instances of the environment at once.
        gamma: The discount of an estimate. By default the run's, or else 0.99.
        per: What that discount is for, such as ``"day"``. By default as for the run, or else a step.
        policy_column: With a ``policy`` of None, the column or columns of ``data`` that hold the actions to judge.
        outcome: Columns or expressions whose discounted sums are estimated too.
        by: A column whose value at each episode's start puts it in a segment, which gets a verdict of its own.
        since: When today's practice began. By default, at the log's last clear change, or else at its start.
        capacity: An expression, and the share of the decisions that get such an action: those that gain most.
        arm: The column of ``data`` that holds a trial's arms, to compare them. The ``policy`` may then be None.
        unfinished: Use a run folder even if its training has not ended.
        risk, risk_weight: As for ``load_policy``.
        options: Also the reading options for ``data``, in place of those that the run remembers.
    """
    if (policy is None) == (not policy_column) and not (arm and policy is None):
        raise ConfigError("Give either a policy, or None and a policy_column or an arm.")
    given: dict[str, Any] = dict(options)
    if isinstance(policy, str | os.PathLike | RunPolicy):
        policy = policy_of(policy, given)
    columns = [policy_column if isinstance(policy_column, str) else join_names(policy_column)] if policy_column else []
    return evaluated(policy, Request.of(data, given, outcome=outcome, by=by, columns=columns, arm=arm))
