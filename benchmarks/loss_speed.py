"""How fast is each loss, forward and backward, in eager torch, under torch.compile, and as offrl has it?

python -m benchmarks.loss_speed --device cpu|cuda
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for
from benchmarks.harness.records import bars, record, table
from benchmarks.harness.timing import interleave
from offrl import losses
from offrl.runtime.kernels import reference

ACTIONS, KAPPA = 18, 0.5
GRID = {"cpu": ((32, 256), (32, 64, 200)), "cuda": ((32, 256, 4096), (32, 200))}
Call = Callable[[], tuple[Tensor, Tensor]]


def plain_huber(y: Tensor, target: Tensor) -> Tensor:
    error = (target - y).abs()
    return torch.where(error < KAPPA, error * error / 2, KAPPA * (error - KAPPA / 2))


def case(
    name: str, rows: int, width: int, device: str
) -> tuple[Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]:
    """The plain formula, offrl's function, and their inputs, of which the first gets the gradient."""
    normal = partial(torch.randn, device=device)
    if name == "picking":
        inputs = [normal(rows, ACTIONS, width), torch.randint(ACTIONS, (rows,), device=device)]
        return lambda x, a: x[torch.arange(len(x), device=device), a], losses.pick_quantile_value_by_action, inputs
    inputs = [normal(rows, width), normal(rows, width)]
    if name == "huber":
        return plain_huber, partial(losses.compute_huber_loss, beta=KAPPA), inputs
    if name in ("mean", "sum"):
        return lambda x: getattr(x, name)(), partial(losses.compute_reduce, reduction_type=name), inputs[:1]
    taus = (torch.arange(width, device=device)[None] + 0.5) / width
    ours = partial(losses.compute_quantile_huber_loss, taus=taus[None], kappa=KAPPA)
    return (
        lambda y, target: reference.quantile_huber(y.squeeze(1), target.squeeze(2), taus, KAPPA),
        ours,
        [normal(rows, 1, width), normal(rows, width, 1)],
    )


def timer(call: Callable[[], Any], device: str) -> Callable[[], float]:
    """Measures microseconds a call, over about 20 ms."""

    def measure(repeats: int) -> float:
        if device == "cpu":
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            return (time.perf_counter() - began) * 1e6 / repeats
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / repeats

    measure(1)
    return partial(measure, min(max(int(20_000 / measure(2)), 1), 200))


def captured(call: Call) -> Callable[[], None]:
    """As in training, where a CUDA graph leaves only the device's own time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def peak_megabytes(call: Call, device: str) -> float:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6


def compare(name: str, rows: int, width: int, device: str, threads: list[int]) -> list[dict[str, Any]]:
    plain, ours, inputs = case(name, rows, width, device)
    upstream = torch.randn_like(plain(*inputs))

    def with_gradient(function: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        leaf = inputs[0].detach().requires_grad_()
        value = function(leaf, *inputs[1:])
        return value.detach(), torch.autograd.grad(value, leaf, upstream)[0]

    results = []
    for count in threads:
        torch.set_num_threads(count)
        torch.compiler.reset()  # What it builds is particular to the thread count.
        forms = {"eager": plain, "torch.compile": torch.compile(plain, dynamic=False), "offrl": ours}
        calls = {form: partial(with_gradient, function) for form, function in forms.items()}
        for call in calls.values():
            torch.testing.assert_close(call(), calls["eager"](), rtol=1e-4, atol=1e-3)
        result = {"op": name, "B": rows, "N": width, "threads": count}
        result["megabytes"] = {form: round(peak_megabytes(call, device), 3) for form, call in calls.items()}
        result["microseconds"] = interleave({form: timer(call, device) for form, call in calls.items()}, 9)
        if device == "cuda":
            result["captured"] = interleave({form: timer(captured(call), device) for form, call in calls.items()}, 9)
        results.append(result)
    return results


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=GRID, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--ops", nargs="+", default=["quantile huber", "picking", "huber", "mean", "sum"])
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    torch.manual_seed(0)
    results = []
    for name in args.ops:
        sizes = list(product(*GRID[args.device]))
        # The others are single torch calls, for which the grid's corners tell all.
        for rows, width in sizes if name == "quantile huber" else (sizes[0], sizes[-1]):
            results += compare(name, rows, width, args.device, args.threads if name == "quantile huber" else [1])
    lines = [
        [r["op"] + " (captured)" * (kind == "captured"), r["B"], r["N"], r["threads"]]
        + [f"{times['median']:,.0f}" for times in r[kind].values()]
        + [f"{r[kind][form]['median'] / r[kind]['offrl']['median']:.1f}x" for form in ("eager", "torch.compile")]
        + [" / ".join(f"{size:.2f}" for size in r["megabytes"].values())]
        for r in results
        for kind in ("microseconds", "captured")
        if kind in r
    ]
    header = ["Op", "B", "N", "Threads", "Eager, µs", "Compiled", "offrl", "Over eager", "Over compiled", "Peak MB"]
    path = args.out / f"loss_speed_{args.device}.json"
    record(path, {"results": results}, table(header, lines))
    shown = {f"{r['op']}\n{r['B']} x {r['N']}": r["microseconds"] for r in results if r["threads"] == args.threads[0]}
    bars(path.with_suffix(".png"), shown, "µs, forward and backward")


if __name__ == "__main__":
    main()
