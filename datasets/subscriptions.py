"""A simulated subscription business: its log as a warehouse exports it, and the true value of any policy.

A policy is a function from a frame of FEATURES to a frame of contact_channel and discount_pct.
Run as a script, it writes subscriptions.csv, refreshed.csv (one month more) and next_month.csv.
"""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd

Policy = Callable[[pd.DataFrame], pd.DataFrame]

GAMMA = 0.95
FEATURES = ["plan", "country", "source", "tenure", "usage", "nps", "tickets", "addon_spend", "last_discount"]
OFFERS = pd.DataFrame(
    [("none", 0), ("email", 0), ("email", 10), ("email", 25), ("call", 0), ("call", 10), ("call", 25)],
    columns=["contact_channel", "discount_pct"],
)
PRICES = {"basic": 10.0, "plus": 25.0, "pro": 60.0}


def newcomers(count: int, rng: np.random.Generator) -> pd.DataFrame:
    customers = pd.DataFrame(
        {
            "plan": rng.choice(list(PRICES), count, p=[0.5, 0.35, 0.15]),
            "country": rng.choice(["US", "DE", "FR", "BR", "NA", "JP"], count, p=[0.4, 0.2, 0.15, 0.15, 0.03, 0.07]),
            "source": rng.choice(["organic", "paid", "referral"], count),
            "tenure": 0,
            "last_discount": 0,
            "engagement": rng.normal(0, 1, count),
            "wealth": rng.normal(0, 1.3, count),
        }
    )
    return observed(customers, rng)


def observed(customers: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    count, engagement = len(customers), customers.engagement
    return customers.assign(
        tickets=rng.poisson(0.3, count),
        addon_spend=np.exp(1 + customers.wealth + 0.3 * engagement + rng.normal(0, 0.4, count)).round(2),
        nps=(7 + 1.5 * engagement + rng.normal(0, 1.5, count)).round().clip(0, 10).mask(rng.random(count) < 0.6),
        usage=(50 + 15 * engagement).round(1).mask(rng.random(count) < 0.08),
    )


def month(c: pd.DataFrame, offers: pd.DataFrame, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """What each customer brought in, and those who stay."""
    channel, percent = offers.contact_channel.to_numpy(), offers.discount_pct.to_numpy(float)
    call, email, cut, paid = channel == "call", channel == "email", percent / 100, c.source == "paid"
    thrift = 1 + 1.0 * (c.country == "BR") + 0.6 * paid - 0.6 * (c.plan == "pro")
    logit = -2.5 - 0.8 * c.engagement + 0.6 * c.tickets.clip(upper=2) + 0.3 * paid - 0.02 * c.tenure.clip(upper=12)
    logit += 0.015 * c.last_discount - 3 * cut * thrift - call * (0.15 + (c.tickets > 0))
    logit += email * np.where(c.engagement > 0.3, 0.35, -0.15)
    stays, price = rng.random(len(c)) > 1 / (1 + np.exp(-logit)), c.plan.map(PRICES).astype(float)
    revenue = stays * (price * (1 - cut) + 0.2 * c.addon_spend) - 6 * call - 0.05 * email
    results = pd.DataFrame({"revenue": revenue.round(2), "discount_cost": stays * price * cut, "churned": ~stays})
    engagement = 0.8 * c.engagement + rng.normal(0, 0.6, len(c)) + 0.15 * call
    later = c.assign(engagement=engagement, last_discount=percent, tenure=c.tenure + 1)
    return results, observed(later[stays].reset_index(drop=True), rng)


def practice(rng: np.random.Generator) -> Policy:
    """The policy that makes the log."""

    def offer(seen: pd.DataFrame) -> pd.DataFrame:
        idle = (seen.usage < 42).to_numpy()[:, None]
        chances = np.where(idle, [0.15, 0.12, 0.2, 0.28, 0.08, 0.07, 0.1], [0.5, 0.22, 0.08, 0.05, 0.07, 0.04, 0.04])
        return OFFERS.iloc[(chances.cumsum(1) < rng.random((len(seen), 1))).sum(1).clip(max=6)]

    return offer


def trial(policy: Policy, arms: pd.DataFrame) -> Policy:
    """For those whom ``arms`` puts in the policy arm. All others get the usual practice."""
    usual, by_id = practice(np.random.default_rng(0)), arms.set_index("customer_id").arm

    def offer(seen: pd.DataFrame) -> pd.DataFrame:
        arm = seen.customer_id.map(by_id)
        new, old = (each(seen)[list(OFFERS)].set_axis(seen.index) for each in (policy, usual))
        return new.where(arm == "policy", old, axis=0).assign(arm=arm)

    return offer


def export(months: int = 24, joining: int = 410, seed: int = 0, launched: Policy | None = None) -> pd.DataFrame:
    """One row for each customer and month, shuffled. Many customers are still active at the end.

    A ``launched`` policy takes over from the usual practice in 2026. Any action_prob or arm that it gives is logged.
    """
    rng, customers, rows = np.random.default_rng(seed), None, []
    for number in range(months):
        ids = [f"C{seed}-{(number * joining + i) * 7919 % 1000003:07d}" for i in range(joining)]
        customers = pd.concat([customers, newcomers(joining, rng).assign(customer_id=ids)], ignore_index=True)
        seen = customers[["customer_id", *FEATURES]].assign(
            month=pd.Timestamp("2024-01-01") + pd.DateOffset(months=number)
        )
        policy = launched if launched and number >= 24 else practice(rng)
        offers = policy(seen).filter([*OFFERS, "action_prob", "arm"]).reset_index(drop=True)
        results, customers = month(customers, offers, rng)
        rows.append(pd.concat([seen, offers, results], axis=1))
    return pd.concat(rows).sample(frac=1, random_state=seed).reset_index(drop=True)


def truth(policy: Policy, count: int = 60_000, seed: int = 9) -> pd.DataFrame:
    """For each new customer: the discounted sums of revenue, discount_cost and churned, and the first FEATURES."""
    rng = np.random.default_rng(seed)
    customers, totals = newcomers(count, rng).assign(place=np.arange(count)), np.zeros((count, 3))
    starts = customers[FEATURES]
    for number in range(110):
        if len(places := customers.place.to_numpy()):
            results, customers = month(customers, policy(customers[FEATURES]), rng)
            totals[places] += GAMMA**number * results.to_numpy(float)
    return pd.DataFrame(totals, columns=results.columns).join(starts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--joining", type=int, default=410, help="New customers a month.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    log = export(25, arguments.joining, arguments.seed)
    last = log.month == log.month.max()
    log[~last].to_csv("subscriptions.csv", index=False)
    log.to_csv("refreshed.csv", index=False)
    log.loc[last, ["customer_id", "month", *FEATURES]].to_csv("next_month.csv", index=False)
