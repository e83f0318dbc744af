"""Time a whole update, sampling included, beside the last release, d3rlpy, sb3-contrib and the products alone.

python benchmarks/train_step.py [--device cuda] [--threads 1 2] [--workloads table wide] [--parts steps cores]
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import RESULTS, bars, importing_from, interleave, record, release_tree, rival_python, table
from products import Products
from workloads import WORKLOADS, clock

import offrl
from offrl.config.config import Config
from offrl.replay.transitions import Transitions
from offrl.runtime import hardware
from offrl.runtime.pool import assembled
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.step import Step
from offrl.training.architecture import plan_network
from offrl.training.defaults import decide
from offrl.training.learner import Learner

HERE = Path(__file__).parent
MEMBERS = 16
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
    members: int = 1


class Bench:
    """One workload's log, and the steps that are timed on it."""

    def __init__(self, name: str, device: torch.device, clock: str = "wall") -> None:
        self.clock = clock
        self.name, self.workload, self.world = name, WORKLOADS[name], ProcessGroup(device)
        self.data = offrl.Dataset.from_arrays(**self.workload.log())
        self.transitions = Transitions(self.data.store, gamma=0.99, window=self.workload.window)

    def learners(self, members: int, **options: Any) -> list[Learner]:
        """Each has its own seed, rate and episodes. The first has them all, as a single model does."""
        data, found = self.data, []
        for seed in range(members):
            config = Config.of({"compile": False, **self.workload.options(), **options, "seed": seed})
            plan = decide(Config({**config.given, "lr": config["lr"] / (1 + seed)}), data, self.world)
            episodes = np.arange(seed, len(data.store.first_rows))
            found.append(
                Learner(plan, plan_network(plan, data.select(episodes)), data.store, episodes, self.world.device)
            )
        return found

    def step(self, members: int = 1, capture: bool = True, **options: Any) -> Step:
        step = Step(self.learners(members, **options), self.transitions, self.world, capture=capture)
        if (step.compiled, step.captured) != ("compile" in options, capture and self.world.device.type == "cuda"):
            raise SystemExit("The step fell back to a slower form, so it would be timed under the wrong name.")
        return step

    def timed(self, update: Callable[[], None], members: int = 1) -> Timed:
        wait = torch.cuda.synchronize if self.world.device.type == "cuda" else lambda: None

        def run(updates: int) -> float:
            wait()
            began = clock(self.clock)()
            for _ in range(updates):
                update()
            wait()
            return clock(self.clock)() - began

        return Timed(run, members)

    def other(self, name: str, threads: int, stack: ExitStack) -> tuple[Timed, Any]:
        """A contender in a process of its own, and its first answer: a version, or the release's losses."""
        if name.startswith("release"):
            command, environment = [sys.executable, HERE / "release_step.py"], importing_from(release_tree())
            environment["PYTHONPATH"] += os.pathsep + str(HERE)
        else:
            command, environment = [rival_python(), HERE / "rivals.py"], None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(
            subprocess.Popen([*command, name, self.name, str(threads), self.clock], env=environment, **pipes)
        )

        def run(updates: int) -> float:
            print(updates, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return Timed(run), json.loads(process.stdout.readline())

    def floors(self) -> dict[str, Timed]:
        step = self.step(capture=False)
        with Products() as products:
            step()
        if self.world.device.type == "cpu":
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
        return lambda: 1e3 * timed.seconds(updates) / updates / timed.members

    return interleave({name: turn(run) for name, run in contenders.items()}, rounds)


def time_steps(bench: Bench, threads: int, rounds: int, versions: dict[str, str]) -> dict[str, Any]:
    kind = bench.world.device.type
    modes = {mode: options for mode, options in MODES[kind].items() if bench.name == "pixels" or "bfloat" not in mode}
    with hardware.threads(threads), ExitStack() as stack:
        steps = {mode: bench.step(**options) for mode, options in modes.items()}
        if bench.name == "table":
            steps |= {f"{mode}, each of {MEMBERS}": bench.step(MEMBERS, **options) for mode, options in modes.items()}
        contenders, losses = {}, {}
        for name in ("d3rlpy", "sb3-contrib", "release eager", "release compiled") if kind == "cpu" else ():
            contenders[name], answer = bench.other(name, threads, stack)
            (losses if name.startswith("release") else versions)[name] = answer
        for mode, step in steps.items():
            contenders[mode] = bench.timed(step, len(step.totals))
            contenders[mode].seconds(5)
            losses[mode] = step.totals[0].tolist()
        for mode, found in losses.items():  # Every form must make the same five updates.
            if not (bench.workload.default and "release" in mode):  # The release has no mean head.
                torch.testing.assert_close(
                    found, losses["offrl eager"], rtol=3e-2 if "bfloat" in mode else 2e-3, atol=0
                )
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


def time_cores(bench: Bench, members: int, rounds: int) -> Iterator[dict[str, Any]]:
    """The default threads against ``--threads 1``, chosen and run as training does it: alone, then under load."""

    def run(learners: list[Learner], updates: int) -> float:
        with assembled(learners, lambda _: bench.transitions, bench.world) as crew:
            return bench.timed(partial(crew, updates)).seconds(1)

    settings = {"--threads 1": {"threads": 1}, "default": {}}
    contenders = {
        name: Timed(partial(run, bench.learners(members, **options)), members) for name, options in settings.items()
    }
    with ExitStack() as stack:
        for name, threads in zip(settings, (1, min(torch.get_num_threads(), 8)), strict=True) if members == 1 else ():
            contenders[f"release, {name}"] = bench.other("release eager", threads, stack)[0]
        for busy in False, True:
            with busy_process() if busy else nullcontext():
                times = in_turns(contenders, rounds, 0.7)
            yield {"workload": bench.name, "members": members, "busy": busy, "milliseconds": times}


def steps_table(results: list[dict[str, Any]]) -> str:
    """Each of offrl's times, with how many times as fast it is as the first contender and as the release."""

    def cell(times: dict[str, dict[str, float]], name: str) -> str:
        if name not in times:
            return ""
        baselines = [other for other in (next(iter(times)), "release eager") if other in times and other != name]
        ratios = ", ".join(f"{times[other]['median'] / times[name]['median']:.1f}x" for other in baselines)
        return f"{times[name]['median']:.3g}" + f" ({ratios})" * bool(ratios and name.startswith("offrl"))

    names = dict.fromkeys(name for result in results for name in result["milliseconds"])
    header = ["ms an update", *(f"{result['workload']}, {result['threads']} thread(s)" for result in results)]
    return table(header, [[name, *(cell(result["milliseconds"], name) for result in results)] for name in names])


def cores_table(results: list[dict[str, Any]]) -> str:
    def ratio(times: dict[str, dict[str, float]], who: str) -> str:
        one, default = (times.get(who + name) for name in ("--threads 1", "default"))
        return f"{one['median'] / default['median']:.2f}" if one and default else ""

    header = ["Workload", "Models", "Beside a busy process", "The default's rate over one thread's", "The release's"]
    rows = [
        [r["workload"], r["members"], r["busy"], ratio(r["milliseconds"], ""), ratio(r["milliseconds"], "release, ")]
        for r in results
    ]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MODES, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--parts", nargs="+", choices=["steps", "cores"], default=["steps", "cores"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    device, versions = hardware.choose_device(args.device), {}
    if "steps" in args.parts:
        results = [
            time_steps(
                Bench(name, device, "cpu" if (count, device.type) == (1, "cpu") else "wall"),
                count,
                args.rounds,
                versions,
            )
            for count in args.threads
            for name in args.workloads
        ]
        path = args.out / f"train_step_{args.device}.json"
        record(path, {"rivals": versions, "results": results}, steps_table(results))
        shown = {r["workload"]: r["milliseconds"] for r in results if r["threads"] == args.threads[0]}
        bars(path.with_suffix(".png"), shown, "ms an update")
    if "cores" in args.parts and device.type == "cpu":
        sizes = {"table": (MEMBERS, 2, 1), "wide": (1,), "pixels": (1,)}
        cases = [(Bench(name, device), members) for name in args.workloads for members in sizes.get(name, ())]
        results = [result for case in cases for result in time_cores(*case, args.rounds)]
        record(args.out / "train_step_cores.json", {"results": results}, cores_table(results))


if __name__ == "__main__":
    main()
