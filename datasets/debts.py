"""Debt collection: irregular gaps, call fatigue, a daily call capacity, hidden notes and a change of strategy.

make_log() gives the warehouse's export. true_value(policy) gives any policy's mean net present value per account.
A policy takes a frame of today's due accounts and gives their treatments, or (treatments, priority for a call).
"""

import argparse
from collections import defaultdict

import numpy as np
import pandas as pd

ACTIONS = np.array(["CALL", "HOLD", "LETTER", "SMS"])
COST = np.array([14.0, 0.0, 2.5, 0.1])
GAP = np.array([[1, 10], [30, 60], [15, 40], [3, 20]])  # Days until the next decision.
DAILY = 0.997  # The discount for one day.
CONTACTS, PLACING, SWITCH, EXPORT = 12, 600, 320, 660
START = pd.Timestamp("2024-01-01")
FIELDS = {
    "episode": "account_ref",
    "time": "contact_date",
    "action": "treatment",
    "terminated": "status != 'OPEN'",
    "reward": "amount_paid * (not missing(amount_paid)) - contact_cost",
    "observation": "product,region,bureau_score,placed_balance,balance,days_placed,contact_no",
}


def practice(era=None):
    """The agents: "old" (call-heavy), "new" (today's practice), or by default whichever was in force."""

    def policy(rows):
        new = rows["_day"].to_numpy() >= SWITCH if era is None else np.full(len(rows), era == "new")
        big = (rows.balance.to_numpy() > 900)[:, None]
        propensities = np.where(
            new[:, None], np.where(big, [0.2, 0.1, 0.3, 0.4], [0.05, 0.1, 0.2, 0.65]), [0.4, 0.35, 0.15, 0.1]
        )
        propensities[:, 0] *= np.where(rows["_note"].to_numpy(), 4.0, 0.4) ** rows["_heed"].to_numpy()
        propensities /= propensities.sum(1, keepdims=True)
        return ACTIONS[(rows["_u"].to_numpy()[:, None] > propensities.cumsum(1)).sum(1).clip(0, 3)]

    return policy


def simulate(policy, accounts, seed, capacity=None, heed=1.0, days=None, watch=None):
    """Plays day by day. Calls beyond the capacity become texts. Columns that start with _ are the agents' alone.

    ``watch`` gets each day's rows once their outcomes are known.
    """
    rng = np.random.default_rng(seed)
    placed = rng.integers(0, PLACING, accounts)
    owed = np.round(rng.lognormal(6.5, 0.7, accounts), 2)
    score = rng.normal(600, 60, accounts).round()
    shown = np.where(rng.random(accounts) < 0.12, np.nan, score)
    product = rng.choice(["card", "loan", "auto"], accounts, p=[0.5, 0.3, 0.2])
    region = rng.choice(["North", "South", "East", "West"], accounts)
    luck = rng.random((accounts, CONTACTS, 6))
    balance, due, contact = owed.copy(), placed.copy(), np.zeros(accounts, int)
    called, live, out = np.zeros((accounts, 3), int), np.ones(accounts, bool), []
    for day in range(days or PLACING + 60 * CONTACTS):
        i = np.flatnonzero(live & (due == day))
        if not len(i):
            continue
        u, age, tired = luck[i, contact[i]], day - placed[i], called[i].sum(1)
        note = u[:, 0] < 0.25  # "Says that money is coming": it is in the agents' notes, and not in the table.
        rows = pd.DataFrame(
            {
                "account": i,
                "product": product[i],
                "region": region[i],
                "bureau_score": shown[i],
                "placed_balance": owed[i],
                "balance": balance[i],
                "days_placed": age,
                "contact_no": contact[i] + 1,
                "calls_last3": tired,
                "_day": day,
                "_note": note,
                "_heed": heed,
                "_u": u[:, 1],
            }
        )
        chosen = policy(rows)
        chosen, priority = chosen if isinstance(chosen, tuple) else (chosen, u[:, 5])
        a = np.searchsorted(ACTIONS, np.char.upper(np.asarray(chosen, str)))
        if capacity is not None:
            calls = np.flatnonzero(a == 0)
            a[calls[np.argsort(-np.asarray(priority)[calls])[capacity:]]] = 3
        card = product[i] == "card"
        effect = np.choose(
            a, [0.45 - 0.5 * tired, 0.3 + 0 * tired, np.where(card, 0.0, 0.45), np.where(card, 0.2, -0.1)]
        )
        logit = -2.5 + 0.008 * (score[i] - 600) + 2.0 * note + effect
        paid = np.minimum(balance[i], (0.34 * owed[i]).round(2)) * (u[:, 2] < 1 / (1 + np.exp(-logit)))
        complaint = (a == 0) & (u[:, 3] < 0.01 + 0.05 * tired)
        gap = GAP[a, 0] + (u[:, 4] * (GAP[a, 1] - GAP[a, 0] + 1)).astype(int)
        balance[i] = (balance[i] - paid).round(2)
        contact[i] += 1
        status = np.select(
            [balance[i] <= 0, complaint, contact[i] == CONTACTS], ["PAID", "COMPLAINT", "WRITTEN_OFF"], "OPEN"
        )
        live[i], due[i] = status == "OPEN", day + gap
        called[i] = np.c_[called[i, 1:], a == 0]
        out.append(rows.assign(treatment=ACTIONS[a], paid=paid, cost=COST[a], gap=gap, status=status))
        if watch:
            watch(out[-1])
    return pd.concat(out, ignore_index=True)


def make_log(accounts=4000, seed=0, capacity=18, heed=1.0):
    """The export: shuffled, day-first dates, mixed spellings, empty cells, and columns filled in afterwards."""
    log = simulate(practice(), accounts, seed, capacity, heed, EXPORT)
    rng = np.random.default_rng(seed + 1)
    new = log["_day"] >= SWITCH
    table = log[["product", "region", "bureau_score", "placed_balance", "balance", "days_placed", "contact_no"]].assign(
        account_ref="AC" + (log.account + 70000).astype(str),
        contact_date=(START + pd.to_timedelta(log["_day"], "D")).dt.strftime("%d/%m/%Y"),
        strategy=np.where(new, "S2", "S1"),
        treatment=log.treatment.where(new, log.treatment.str.title()),
        amount_paid=log.paid.where(log.paid > 0),
        contact_cost=log.cost,
        balance_after=(log.balance - log.paid).round(2),
        days_to_next=log.gap.where(log.status == "OPEN"),
        status=log.status,
    )
    return table.iloc[rng.permutation(len(table))].reset_index(drop=True)


def play(policy, accounts=20000, heed=1.0):
    """``policy`` gets today's rows and their accounts' earlier ones, both with the export's names."""
    past = defaultdict(list)

    def named(rows):
        known = {"account_ref": rows.account, "contact_date": START + pd.Timedelta(days=int(rows["_day"].iloc[0]))}
        return rows.rename(columns={"paid": "amount_paid", "cost": "contact_cost"}).assign(**known)

    def watch(rows):
        for row in named(rows)[columns].to_numpy().tolist():
            past[row[0]].append(row)

    def decide(rows):
        earlier = [row for account in rows.account for row in past[account]]
        return policy(named(rows), pd.DataFrame(earlier, columns=columns) if earlier else None)

    columns = [
        "account_ref",
        "contact_date",
        "treatment",
        "amount_paid",
        "contact_cost",
        *FIELDS["observation"].split(","),
    ]
    return simulate(decide, accounts, 99, heed=heed, watch=watch)


def worth(log):
    """Mean net present value per account."""
    return float(((log.paid - log.cost) * DAILY**log.days_placed).groupby(log.account).sum().mean())


def true_value(policy, accounts=20000, heed=1.0):
    """One seed fixes the luck, so values pair up."""
    return worth(simulate(policy, accounts, 99, heed=heed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write debts.csv, in which the agents ignore their notes.")
    parser.add_argument("--accounts", type=int, default=4000)
    make_log(parser.parse_args().accounts, heed=0).to_csv("debts.csv", index=False)
