"""The subscription business of ``datasets/subscriptions.py``: as a table that is exported, and as a world."""

import numpy as np

from benchmarks.worlds.world import World, recipe

business = recipe("subscriptions")
CUSTOMERS = 30_000  # Simulated for a true value.
FIELDS = {
    "episode": "customer_id",
    "time": "month",
    "action": "contact_channel,discount_pct",
    "reward": "revenue",
    "terminated": "churned",
    "observation": ",".join(business.FEATURES),
}
READING = {"field": FIELDS, "gamma": business.GAMMA}


def exports(seed, **options):
    """The log after 24 months, and a month later."""
    log = business.export(25, seed=seed, **options)
    return log[log.month < log.month.max()], log


def practice():
    """The behaviour policy."""
    return business.practice(np.random.default_rng(0))


def revenue(policy):
    """The true value of a function from a frame of customers to their offers."""
    return business.truth(policy, CUSTOMERS).revenue.mean()


class Subscriptions(World):
    """With its categories and empty cells turned into numbers."""

    actions, gamma, episodes, cut, trials = 7, 0.95, 2_000, 18, 30_000

    def start(self, count, rng):
        return business.newcomers(count, rng)

    def step(self, state, action, rng):
        results, stayed = business.month(state.reset_index(drop=True), business.OFFERS.iloc[action], rng)
        ended = results.churned.to_numpy()
        padded = stayed if len(stayed) else state
        return padded.iloc[np.maximum((~ended).cumsum() - 1, 0)], results.revenue.to_numpy(), ended

    def observe(self, state, rng):
        levels = {"plan": business.PRICES, "country": ("US", "DE", "FR", "BR", "NA"), "source": ("paid", "organic")}
        numbers = [state.tickets, state.usage.fillna(50), state.nps.fillna(7), state.tenure, state.last_discount]
        flags = [state[name].to_numpy() == level for name, each in levels.items() for level in each]
        columns = [*numbers, state.addon_spend, state.usage.isna(), state.nps.isna(), *flags]
        return np.column_stack(columns).astype(np.float32)

    def practice(self, seen):
        usual, idle = [0.5, 0.22, 0.08, 0.05, 0.07, 0.04, 0.04], [0.15, 0.12, 0.2, 0.28, 0.08, 0.07, 0.1]
        return np.where(seen[:, 1:2] < 42, idle, usual)

    def good(self, seen):
        return np.where(seen[:, 0] > 0, 4, 0)  # Call whoever has a ticket.

    def ruinous(self, seen):
        return np.where(seen[:, 1] > 50, 3, 0)  # Mail a deep discount to those who would have stayed.
