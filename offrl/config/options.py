"""Every option, with its limits, its help, and any default that does not depend on the log."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from offrl.config.periods import PERIODS
from offrl.config.presets import PRESETS
from offrl.config.risk import TIES

ADVANTAGES = ("none", "sparse", "average")
LARGEST = 1e30  # Training is in float32, which ends at 3e38.


class Text(str):
    """The kind of an option that is kept as it was typed."""


def option(default: Any, kind: Any, text: str, low: float = 0, high: float = LARGEST) -> Any:
    """``kind`` is a type, a tuple of choices, or ``list`` for expressions.

    ``training.defaults.resolve`` chooses where the default is missing.
    """
    return field(default=default, metadata={"kind": kind, "help": text, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What was decided for a run: a JSON value for every option."""

    algo: str = option("qr-dqn", tuple(PRESETS), "The head that is learnt; bc only clones the log.")
    tune: bool = option(MISSING, bool, "Choose the open options from the log. By default, unless --steps.")
    steps: int = option(MISSING, int, "Updates in all.", 1, 10**10)
    batch_size: int = option(MISSING, int, "Transitions an update, over all processes.", 1, 2**20)
    lr: float = option(1e-3, float, "Adam's first rate. It falls linearly to 0.", 1e-12)
    hidden: tuple[int, ...] = option((128, 128), tuple, "Hidden layer sizes, such as 256,256.", 1, 2**16)
    quantiles: int = option(MISSING, int, "Quantiles, C51 atoms or REM heads.", 1, 4096)
    kappa: float = option(MISSING, float, "Huber threshold, relative to the spread of returns.")
    gamma: float = option(0.99, float, "Discount.", 0, 1)
    per: str = option("", PERIODS, "What --gamma is for: each step, or each period of the time column.")
    n_step: int = option(1, int, "Logged rewards summed before bootstrapping.", 1, 1024)
    window: int = option(1, int, "Observations that the policy sees at once.", 1, 1024)
    history: int = option(0, int, "Earlier steps that the policy sees, with their actions, rewards and gaps.", 0, 1023)
    advantage: str = option(
        "none", ADVANTAGES, "Solve first for what each action adds: by the features, or on average."
    )
    behavior_weight: float = option(MISSING, float, "Preference for the log's likely actions.")
    cloning_weight: float = option(0.02, float, "Weight of the loss that learns the log's likely actions.", 1e-9)
    lapse: float = option(0.0, float, "Plan as if this share of later steps will act as the log did.", 0, 1)
    emphasis: bool = option(False, bool, "With --lapse, fit the mean chiefly where the policy acts.")
    lasso: float = option(0.0, float, "Penalty on each input's weights, which silences idle features.")
    mean_head: bool = option(MISSING, bool, "Learn the mean apart from the quantiles, which miss rare outcomes.")
    cql_weight: float = option(0.0, float, "Weight of the CQL penalty.")
    ensemble: int = option(1, int, "Networks trained side by side.", 1, 256)
    pessimism: float = option(0.0, float, "Standard deviations of the ensemble taken off each value.")
    augment: bool = option(False, bool, "Train on the symmetries of a board whose cells are the actions.")
    risk: str = option("mean", str, "What to maximise over whole episodes: mean, cvar:LEVEL or target:RETURN.")
    risk_weight: float = option(TIES, float, "The weight of the --risk, beside that of the mean.", 0, 1)
    forbid: tuple[str, ...] = option((), list, "Never act where this is true, such as 'dose > 5 and age < 12'.")
    limit: str = option("", Text, "A cap or floor on a column's total in an episode, such as 'cost <= 2'.")
    price: float = option(0.0, float, "Reward given up for a unit of the column in --limit. By default, it is found.")
    adjust: bool = option(MISSING, bool, "Weight the steps to allow for confounders, time and logged chances.")
    holdout: float = option(MISSING, float, "Share of the episodes kept for evaluation.", 0, 0.99)
    folds: int = option(MISSING, int, "Models that each leave out a part of the log, so that all can judge.", 0, 20)
    seed: int = option(0, int, "Seed of the weights and the batches.", 0, 2**63 - 1)
    split_seed: int = option(MISSING, int, "Seed of which episodes are held out. By default, --seed.", 0, 2**63 - 1)
    encoder: str = option("stack", ("stack", "gru", "custom"), "How the steps of a window are joined.")
    channels: str = option(MISSING, ("first", "last"), "An image's channel axis, if its shape leaves doubt.")
    layer_norm: bool = option(True, bool, "Normalise the hidden layers.")
    dueling: bool = option(True, bool, "Let the actions share most of the last layer.")
    polyak: float = option(MISSING, float, "How far the target moves to the weights an update.", 1e-9, 1)
    weight_decay: float = option(0.0, float, "Decoupled weight decay, as in AdamW.")
    precision: str = option("float32", ("float32", "bfloat16"), "Of the encoder's products.")
    compile: bool = option(MISSING, bool, "Compile the step. By default, for a long run on a GPU.")
    device: str = option("auto", str, "auto, cpu, cuda or cuda:N.")
    threads: int = option(MISSING, int, "CPU threads.", 1, 1024)
    checkpoint_every: int = option(MISSING, int, "Updates between saves. By default, each minute.", 1)
    eval_every: int = option(MISSING, int, "Score this often, and keep the best weights too.", 1)
    tensorboard: bool = option(False, bool, "Also write the metrics for TensorBoard.")


OPTIONS = {entry.name: entry for entry in fields(Plan)}
# These say how a run is carried out and not what it learns, so they may change when it is resumed.
OPERATIONAL = ("device", "threads", "checkpoint_every", "tensorboard")
# What these options hold when they are not in use.
UNUSED = {"per": "", "channels": "", "threads": 0, "checkpoint_every": 0, "eval_every": 0}
# Where the search starts, for a log without images, and all the options that it may set.
TUNED = {"hidden": (64, 64), "lr": 0.004, "cloning_weight": 0.1, "lapse": 0.5, "emphasis": True}
SEARCHED = (
    *TUNED,
    "algo",
    "steps",
    "batch_size",
    "lasso",
    "behavior_weight",
    "polyak",
    "n_step",
    "ensemble",
    "advantage",
)
