"""Time a whole update, sampling included, beside d3rlpy, sb3-contrib and the matrix products alone.

python benchmarks/train_step.py [--device cuda] [--threads 1 2] [--workloads small wide]
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import RESULTS, bars, interleave, record, rival_python, table
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS, Workload

import offrl
from offrl.training.config import Config
from offrl.training.defaults import decide
from offrl.training.hardware import choose_device
from offrl.training.learner import Learner
from offrl.training.planning import plan_network
from offrl.training.step import Step
from offrl.training.world import World

MODES = {
    "cpu": {"offrl eager": {}, "offrl compiled": {"compile": True}},
    "cuda": {
        "offrl eager": {"capture": False},
        "offrl captured": {},
        "offrl compiled": {"compile": True},
        "offrl bfloat16": {"compile": True, "precision": "bfloat16"},
    },
}
Timed = Callable[[int], float]  # From a number of updates to the seconds that they took.


def make_step(workload: Workload, data: offrl.Dataset, world: World, capture: bool = True, **options: Any) -> Step:
    shape = {"hidden": workload.hidden, "quantiles": workload.quantiles, "window": workload.window}
    like_d3rlpy = {
        "behavior_weight": 0,
        "cql_weight": 1,
        "layer_norm": False,
        "dueling": False,
        "ensemble": 1,
        "n_step": 1,
        "lr": 1e-4,
    }
    fixed = {"steps": 10**6, "batch_size": workload.batch, "compile": False, **shape, **like_d3rlpy}
    plan = decide(Config.of(fixed | options), data, world)
    torch.manual_seed(0)
    step = Learner(plan, plan_network(plan, data), data.store, world).step(capture=capture)
    if (step.compiled, step.captured) != (plan.compile, capture and world.device.type == "cuda"):
        raise SystemExit("The step fell back to a slower form, so it would be timed under the wrong name.")
    return step


class Products(TorchDispatchMode):
    """Records the matrix products and convolutions of a step, to run them again with nothing between."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        inputs = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        if name in ("bmm", "baddbmm", "convolution", "convolution_backward"):
            self.calls.append(partial(func, *inputs))
        elif name == "picked_linear":  # The same arithmetic, as if every row took one action.
            self.calls.append(partial(torch.mm, inputs[0], inputs[1][0].T))
        elif name == "picked_linear_backward":
            self.calls += [partial(torch.mm, inputs[0], inputs[2][0]), partial(torch.mm, inputs[0].T, inputs[1])]
        return func(*args, **(kwargs or {}))

    def run(self) -> None:
        for call in self.calls:
            call()


def timed(update: Callable[[], None], device: torch.device) -> Timed:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def run(updates: int) -> float:
        wait()
        began = time.perf_counter()
        for _ in range(updates):
            update()
        wait()
        return time.perf_counter() - began

    return run


def rival(name: str, workload: str, threads: int, stack: ExitStack, versions: dict[str, str]) -> Timed:
    command = [rival_python(), Path(__file__).with_name("rivals.py"), name, workload, str(threads)]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
    versions[name] = json.loads(process.stdout.readline())

    def run(updates: int) -> float:
        print(updates, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return run


def compare(name: str, device: torch.device, threads: int, rounds: int, versions: dict[str, str]) -> dict[str, Any]:
    torch.set_num_threads(threads)
    workload = WORKLOADS[name]
    data = offrl.Dataset.from_arrays(**workload.log())
    modes = {mode: options for mode, options in MODES[device.type].items() if name == "pixels" or "bfloat" not in mode}
    steps = {mode: make_step(workload, data, World(device), **options) for mode, options in modes.items()}
    for mode, step in steps.items():  # Every form must make the same five updates.
        timed(step, device)(5)
        tolerance = 3e-2 if "bfloat" in mode else 2e-3
        torch.testing.assert_close(step.totals, steps["offrl eager"].totals, rtol=tolerance, atol=0)
    with Products() as products:
        steps["offrl eager"]()
    floor = products.run
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            products.run()
        floor = graph.replay
    with ExitStack() as stack:
        rivals = ("d3rlpy", "sb3-contrib") if device.type == "cpu" else ()
        contenders = {other: rival(other, name, threads, stack, versions) for other in rivals}
        contenders |= {mode: timed(step, device) for mode, step in steps.items()}
        contenders["products alone"] = timed(floor, device)

        def milliseconds(run: Timed, updates: int) -> float:
            return 1e3 * run(updates) / updates

        counts = {mode: max(round(0.25 * 3 / run(3)), 1) for mode, run in contenders.items()}
        times = interleave({mode: partial(milliseconds, run, counts[mode]) for mode, run in contenders.items()}, rounds)
    return {"workload": name, "threads": threads, "milliseconds": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MODES, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    device, versions = choose_device(args.device), {}
    results = [compare(name, device, count, args.rounds, versions) for count in args.threads for name in args.workloads]
    names = list(dict.fromkeys(name for result in results for name in result["milliseconds"]))
    baseline = names[0]

    def cell(times: dict[str, dict[str, float]], name: str) -> str:
        if name not in times:
            return ""
        ratio = times[baseline]["median"] / times[name]["median"]
        return f"{times[name]['median']:.3g}" + f" ({ratio:.1f}x)" * (name != baseline and name.startswith("offrl"))

    rows = [[r["workload"], r["threads"], *(cell(r["milliseconds"], name) for name in names)] for r in results]
    path = args.out / f"train_step_{args.device}.json"
    record(path, {"rivals": versions, "results": results}, table(["ms an update", "Threads", *names], rows))
    shown = {r["workload"]: r["milliseconds"] for r in results if r["threads"] == args.threads[0]}
    bars(path.with_suffix(".png"), shown, "ms an update")


if __name__ == "__main__":
    main()
