"""Offline distributional Q-learning from HDF5 logs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from offrl.errors import ConfigError, DatasetError, OffrlError, RunError
from offrl.spelling import OffrlWarning

if TYPE_CHECKING:
    from offrl.data.conversion import convert
    from offrl.data.dataset import Dataset
    from offrl.data.inspection import inspect
    from offrl.data.loading import load_dataset
    from offrl.evaluation.comparison import compare
    from offrl.evaluation.evidence import evaluate
    from offrl.explanations import explain
    from offrl.online.collection import collect
    from offrl.policy.actor import Actor
    from offrl.policy.policy import Policy
    from offrl.reports.report import report
    from offrl.runs.opening import load_policy
    from offrl.serving.export import export
    from offrl.serving.scoring import predict
    from offrl.training.sweep import sweep
    from offrl.training.train import train

__version__ = "0.1.0"

__all__ = [
    "Actor",
    "ConfigError",
    "Dataset",
    "DatasetError",
    "OffrlError",
    "OffrlWarning",
    "Policy",
    "RunError",
    "collect",
    "compare",
    "convert",
    "evaluate",
    "explain",
    "export",
    "inspect",
    "load_dataset",
    "load_policy",
    "predict",
    "report",
    "sweep",
    "train",
]

# Imported on first use, so that `offrl --help` does not wait for torch.
_HOMES = {
    "Actor": "policy.actor",
    "Dataset": "data.dataset",
    "Policy": "policy.policy",
    "collect": "online.collection",
    "compare": "evaluation.comparison",
    "convert": "data.conversion",
    "inspect": "data.inspection",
    "predict": "serving.scoring",
    "report": "reports.report",
    "evaluate": "evaluation.evidence",
    "explain": "explanations",
    "export": "serving.export",
    "load_dataset": "data.loading",
    "load_policy": "runs.opening",
    "sweep": "training.sweep",
    "train": "training.train",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'offrl' has no attribute {name!r}")
        return getattr(import_module(f"offrl.{_HOMES[name]}"), name)
