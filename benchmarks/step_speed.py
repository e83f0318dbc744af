"""How fast is a whole update, sampling included, beside JAX, d3rlpy, sb3-contrib and its matrix products alone?

python -m benchmarks.step_speed [--device cuda] [--threads 1 2] [--workloads table wide] [--parts steps cores]
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for
from benchmarks.harness.products import Products
from benchmarks.harness.records import bars, record, table
from benchmarks.harness.timing import clock, interleave
from benchmarks.rivals.environment import start_rival
from benchmarks.worlds.workloads import WORKLOADS
from offrl.config.config import Config
from offrl.models.model import Network
from offrl.replay.transitions import Transitions
from offrl.runtime import hardware
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.step import Step
from offrl.training.architecture import plan_network
from offrl.training.defaults import resolve
from offrl.training.learner import Learner

MODELS = 16
RIVALS = ("jax", "d3rlpy", "sb3-contrib")
MODES = {
    "cpu": {"offrl eager": {}, "offrl compiled": {"compile": True}},
    "cuda": {
        "offrl eager": {"capture": False},
        "offrl captured": {},
        "offrl compiled": {"compile": True},
        "offrl bfloat16": {"compile": True, "precision": "bfloat16"},
    },
}


class Timed(NamedTuple):
    seconds: Callable[[int], float]  # That a number of updates take.
    models: int = 1


class Bench:
    """One workload's log, and the steps that are timed on it."""

    def __init__(self, name: str, device: torch.device, clock: str = "wall") -> None:
        self.clock = clock
        self.name, self.workload, self.processes = name, WORKLOADS[name], ProcessGroup(device)
        self.data = offrl.Dataset.from_arrays(**self.workload.log())
        self.transitions = Transitions(self.data.store, gamma=0.99, window=self.workload.window)

    def learners(self, models: int, **options: Any) -> list[Learner]:
        """Each has its own seed, rate and episodes. The first has them all, as a single model does."""
        data, found = self.data, []
        for seed in range(models):
            config = Config.of({"compile": False, **self.workload.options(), **options, "seed": seed})
            plan = resolve(Config({**config.given, "lr": config["lr"] / (1 + seed)}), data, self.processes)
            episodes = np.arange(seed, len(data.store.first_rows))
            torch.manual_seed(seed)
            network = Network(plan_network(plan, data.select(episodes)))
            found.append(Learner(plan, network, data.store, episodes, self.processes.device))
        return found

    def step(self, models: int = 1, capture: bool = True, **options: Any) -> Step:
        step = Step(self.learners(models, **options), self.transitions, self.processes, capture=capture)
        if (step.compiled, step.captured) != ("compile" in options, capture and self.processes.device.type == "cuda"):
            raise SystemExit("The step fell back to a slower form, so it would be timed under the wrong name.")
        return step

    def timed(self, update: Callable[[], None], models: int = 1) -> Timed:
        wait = torch.cuda.synchronize if self.processes.device.type == "cuda" else lambda: None

        def run(updates: int) -> float:
            wait()
            began = clock(self.clock)()
            for _ in range(updates):
                update()
            wait()
            return clock(self.clock)() - began

        return Timed(run, models)

    def rival(self, name: str, threads: int, stack: ExitStack) -> tuple[Timed, str]:
        """In a process of its own. Also gives its version."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        pipes |= {"environment": "jax" if name == "jax" else "d3rlpy"}
        process = stack.enter_context(start_rival("updates", name, self.name, threads, self.clock, **pipes))

        def run(updates: int) -> float:
            print(updates, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return Timed(run), json.loads(process.stdout.readline())

    def floors(self) -> dict[str, Timed]:
        step = self.step(capture=False)
        with Products() as products:
            step()
        if self.processes.device.type == "cpu":
            floors = {"products": products.in_torch(), "products in offrl's kernel": products.in_offrls_kernel()}
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                products.in_torch()()
            floors = {"products": graph.replay}
        return {name: self.timed(floor) for name, floor in floors.items()}


def in_turns(contenders: Mapping[str, Timed], rounds: int, seconds: float) -> dict[str, dict[str, float]]:
    """Milliseconds for an update of one model, from turns of about that many seconds."""

    def turn(timed: Timed) -> Callable[[], float]:
        updates = max(round(seconds * 3 / timed.seconds(3)), 1)
        return lambda: 1e3 * timed.seconds(updates) / updates / timed.models

    return interleave({name: turn(run) for name, run in contenders.items()}, rounds)


def time_steps(
    bench: Bench, threads: int, rounds: int, rivals: Sequence[str], versions: dict[str, str]
) -> dict[str, Any]:
    kind = bench.processes.device.type
    modes = {mode: options for mode, options in MODES[kind].items() if bench.name == "pixels" or "bfloat" not in mode}
    with hardware.threads(threads), ExitStack() as stack:
        steps = {mode: bench.step(**options) for mode, options in modes.items()}
        if bench.name == "default":
            steps |= {f"{mode}, each of {MODELS}": bench.step(MODELS, **options) for mode, options in modes.items()}
        contenders, losses = {}, {}
        for name in (x for x in rivals if not bench.workload.default and (x, bench.name) != ("jax", "pixels")):
            contenders[name], versions[name] = bench.rival(name, threads, stack)
        for mode, step in steps.items():
            contenders[mode] = bench.timed(step, len(step.totals))
            contenders[mode].seconds(5)
            losses[mode] = step.totals[0].tolist()
        for mode, found in losses.items():  # Every form must make the same five updates.
            torch.testing.assert_close(found, losses["offrl eager"], rtol=3e-2 if "bfloat" in mode else 2e-3, atol=0)
        contenders |= bench.floors()
        times = in_turns(contenders, rounds, 0.25)
    return {"workload": bench.name, "threads": threads, "clock": bench.clock, "milliseconds": times}


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_cores(bench: Bench, models: int, rounds: int) -> Iterator[dict[str, Any]]:
    """The default threads against ``--threads 1``, chosen and run as training does it: alone, then under load."""

    def run(learners: list[Learner], updates: int) -> float:
        first = learners[0]
        workers, each = hardware.workers_and_threads(models, first.is_large, first.plan.threads, bench.processes.device)
        with hardware.threads(each), ThreadPoolExecutor(workers) as pool:
            steps = [Step(learners[place::workers], bench.transitions, bench.processes) for place in range(workers)]
            apply = partial(pool.map if workers > 1 else map, lambda step: bench.timed(step).seconds(updates), steps)
            return bench.timed(lambda: list(apply())).seconds(1)

    settings = {"--threads 1": {"threads": 1}, "default": {}}
    contenders = {
        name: Timed(partial(run, bench.learners(models, **options)), models) for name, options in settings.items()
    }
    for busy in False, True:
        with busy_process() if busy else nullcontext():
            times = in_turns(contenders, rounds, 0.7)
        yield {"workload": bench.name, "models": models, "busy": busy, "milliseconds": times}


def steps_table(results: list[dict[str, Any]]) -> str:
    """Each of offrl's times, with how many times as fast it is as the first contender."""

    def cell(times: dict[str, dict[str, float]], name: str) -> str:
        if name not in times:
            return ""
        first, median = next(iter(times)), times[name]["median"]
        compared = first in RIVALS and name.startswith("offrl")
        return f"{median:.3g}" + f" ({times[first]['median'] / median:.1f}x)" * compared

    names = dict.fromkeys(name for result in results for name in result["milliseconds"])
    header = ["ms an update", *(f"{result['workload']}, {result['threads']} thread(s)" for result in results)]
    return table(header, [[name, *(cell(result["milliseconds"], name) for result in results)] for name in names])


def cores_table(results: list[dict[str, Any]]) -> str:
    def ratio(times: dict[str, dict[str, float]]) -> str:
        return f"{times['--threads 1']['median'] / times['default']['median']:.2f}"

    header = ["Workload", "Models", "Beside a busy process", "The default's rate over one thread's"]
    return table(header, [[r["workload"], r["models"], r["busy"], ratio(r["milliseconds"])] for r in results])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=MODES, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=["steps", "cores"], default=["steps", "cores"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-rivals", action="store_true", help="Install none, and keep no record of the steps.")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    device, versions = hardware.choose_device(args.device), {}
    if "steps" in args.parts:
        rivals, results = RIVALS if device.type == "cpu" and not args.no_rivals else (), []
        for count, name in product(args.threads, args.workloads):
            bench = Bench(name, device, "cpu" if (count, device.type) == (1, "cpu") else "wall")
            results.append(time_steps(bench, count, args.rounds, rivals, versions))
        if args.no_rivals:  # It must not replace the only record of their times.
            print(steps_table(results))
        else:
            path = args.out / f"step_speed_{args.device}.json"
            record(path, {"rivals": versions, "results": results}, steps_table(results))
            shown = {r["workload"]: r["milliseconds"] for r in results if r["threads"] == args.threads[0]}
            bars(path.with_suffix(".png"), shown, "ms an update")
    if "cores" in args.parts and device.type == "cpu":
        sizes = {"default": (MODELS, 2, 1), "wide": (1,), "pixels": (1,)}
        cases = [(Bench(name, device), models) for name in args.workloads for models in sizes.get(name, ())]
        results = [result for case in cases for result in time_cores(*case, args.rounds)]
        record(args.out / "step_speed_cores.json", {"results": results}, cores_table(results))


if __name__ == "__main__":
    main()
