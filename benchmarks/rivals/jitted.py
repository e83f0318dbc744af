"""What a researcher would write in JAX: double QR-DQN with the CQL penalty, on rlax's loss.

Sampling and all the updates of a call are inside one jitted loop.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import optax
import rlax

from benchmarks.worlds.workloads import Workload


def jax_updates(workload: Workload) -> Callable[[int], float]:
    log, key, optimiser = workload.log(), jax.random.key(0), optax.adam(1e-4)
    x, action, reward = (jnp.asarray(log[name]) for name in ("observations", "actions", "rewards"))
    discount, taus = 0.99 * ~jnp.asarray(log["terminals"]), (jnp.arange(workload.quantiles) + 0.5) / workload.quantiles
    sizes = [*workload.shape, *workload.hidden, workload.quantiles * workload.actions]
    weights = [(jax.random.normal(key, (a, b)) / a**0.5, jnp.zeros(b)) for a, b in pairwise(sizes)]

    def network(weights: Any, x: Any) -> Any:
        for w, b in weights[:-1]:
            x = jax.nn.relu(x @ w + b)
        return (x @ weights[-1][0] + weights[-1][1]).reshape(-1, workload.quantiles, workload.actions)

    def loss(online: Any, target: Any, i: Any) -> Any:
        now, chooser = network(online, x[i]), network(jax.lax.stop_gradient(online), x[i + 1])
        each = jax.vmap(lambda q, a, r, d, s, t: rlax.quantile_q_learning(q, taus, a, r, d, s, t, 1.0))
        penalty = optax.softmax_cross_entropy_with_integer_labels(now.mean(1), action[i])
        return (each(now, action[i], reward[i], discount[i], chooser, network(target, x[i + 1])) + penalty).mean()

    def update(number: Any, state: Any) -> Any:
        online, target, moments = state
        rows = jax.random.randint(jax.random.fold_in(key, number), (workload.batch,), 0, len(x) - 1)
        changes, moments = optimiser.update(jax.grad(loss)(online, target, rows), moments)
        online = optax.apply_updates(online, changes)
        return online, optax.incremental_update(online, target, 0.01), moments

    run = jax.jit(partial(jax.lax.fori_loop, 0, body_fun=update))
    start = weights, weights, optimiser.init(weights)
    return lambda count: float(run(count, init_val=start)[0][-1][1].sum())
