"""Small logs that are easy to misread. Each docstring gives the reading options, and what is true of the log."""

import numpy as np
import pandas as pd


def change_score(rng, n=5000):
    """--one-step --field "reward=after - before". Low scorers were coached more often, and coaching costs 1."""
    skill = rng.normal(50, 7, n)
    before = skill + rng.normal(0, 7, n)
    coached = rng.random(n) < np.clip(1 / (1 + np.exp((before - 50) / 8)), 0.1, 0.9)
    after = skill - coached + rng.normal(0, 7, n)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 70, n),
            "before": before.round(1),
            "action": np.where(coached, "coach", "none"),
            "after": after.round(1),
            "rule": "coach",
        }
    )


def tripled(rng, n=600):
    """--one-step. A join has tripled every row, and the action does nothing."""
    once = pd.DataFrame(
        {
            "order_id": np.arange(n),
            "segment": rng.choice(list("abcd"), n),
            "action": rng.choice(["a", "b"], n),
            "reward": rng.normal(size=n),
            "rule": "a",
        }
    )
    return pd.concat([once] * 3).sample(frac=1, random_state=0)


def dropouts(rng, n=2000):
    """Each dose adds 2 points to the final score."""
    rows = []
    for patient in range(n):
        doses, age = 0, rng.integers(30, 80)
        for visit in range(3):
            drug = rng.random() < 0.5
            gone = rng.random() < (0.2 if drug else 0.03)
            finished = visit == 2 and not gone
            score = 50 + 2 * (doses + drug) + rng.normal(0, 5) if finished else np.nan
            rows.append((patient, visit, visit, age, doses, "drug" if drug else "none", score, int(finished), "drug"))
            doses += drug
            if gone:
                break
    return pd.DataFrame(
        rows, columns=["patient", "step", "visit", "age", "doses", "action", "score", "finished", "rule"]
    )


def mailing(rng, n=20_000):
    """--one-step --field reward=spend. The mail is randomised, and `bought` is a second outcome."""
    mail = rng.random(n) < 0.5
    bought = rng.random(n) < np.where(mail, 0.10, 0.05)
    return pd.DataFrame(
        {
            "recency": rng.integers(1, 13, n),
            "action": np.where(mail, "mail", "none"),
            "bought": 1 * bought,
            "spend": (bought * rng.gamma(4, 25, n)).round(2),
            "rule": "mail",
        }
    )


def invoices(rng, n=4000):
    """--one-step. `invoice` is the reward with a little noise. The best policy gains 0.4."""
    x, action = rng.normal(size=n), rng.integers(2, size=n)
    reward = action * (x - 0.3) + rng.normal(0, 0.5, n)
    return pd.DataFrame({"x": x, "invoice": 1.2 * reward + rng.normal(0, 0.15, n), "action": action, "reward": reward})


def survival(rng, n=1500):
    """--field episode=id --field action=treatment --field reward=-outcome. Some are lost to follow-up."""
    rows = []
    for person in range(n):
        age = rng.integers(30, 80)
        for period in range(20):
            treated = int(rng.random() < 0.5)
            died = rng.random() < (0.02 if treated else 0.06)
            lost = not died and rng.random() < 0.08
            rows.append((person, period, age, treated, int(died), int(lost)))
            if died or lost:
                break
    return pd.DataFrame(rows, columns=["id", "period", "age", "treatment", "outcome", "censored"])


def short_export(rng, n=12_000):
    """--field episode=customer_id --field action=offer --field reward=revenue. Three months, with 10% leaving in each.

    At gamma 0.99 a basic customer is worth 10.35 with the upgrade and 9.17 without, and a gold one 18.35.
    """
    rows = []
    for customer in range(n):
        gold = rng.random() < 0.5
        for month in (1, 2, 3):
            upgrade, churned = rng.random() < 0.5, rng.random() < 0.1
            rows.append(
                (
                    customer,
                    f"2024-0{month}-01",
                    "gold" if gold else "basic",
                    "upgrade" if upgrade else "none",
                    1 + gold - 7 * upgrade,
                    churned,
                )
            )
            gold |= upgrade
            if churned:
                break
    return pd.DataFrame(rows, columns=["customer_id", "month", "tier", "offer", "revenue", "churned"])


def top_fifth(rng, n=6000):
    """--one-step --limit "action <= 0.2". Everyone gains, so the best is to treat the top fifth, which earns 0.4."""
    x, action = rng.random(n), rng.integers(2, size=n)
    return pd.DataFrame(
        {"x": x, "z": rng.normal(size=n), "action": action, "reward": action * (0.2 + 2 * x) + rng.normal(size=n)}
    )


def countdown(rng):
    """--field episode=drive --field observation=down --episode-end terminated. The rows are already in order."""
    rows = [
        (
            drive,
            k + 1,
            "{:02d}:{:02d}".format(*divmod(900 - 35 * k - drive, 60)),
            int(rng.random() < 0.05),
            rng.choice(["run", "pass"]),
            rng.integers(9),
        )
        for drive in range(60)
        for k in range(4)
    ]
    return pd.DataFrame(rows, columns=["drive", "down", "time", "timeout", "action", "reward"])


def two_stages(rng, n=300):
    """Both stages of a trial in one row: o11 and o12, then a1; the flag r, o21 and o22, then a2; the outcome y."""
    first = rng.choice([-1, 1], n)
    middle = 1 * (rng.random(n) < 0.5 + 0.3 * first)
    return pd.DataFrame(
        {
            "id": range(n),
            "o11": rng.integers(2, size=n),
            "o12": rng.normal(size=n),
            "a1": first,
            "r": rng.integers(2, size=n),
            "o21": middle,
            "o22": rng.normal(size=n),
            "a2": rng.choice([-1, 1], n),
            "y": 3 + middle + rng.normal(size=n),
        }
    )


def games(rng, n=200):
    """--episode-end terminated. Each game is played to its end, and there is no episode column."""
    rows = []
    for _ in range(n):
        board = "..."
        for place in range(3):
            move = rng.choice(["L", "R"])
            following = board[:place] + move + board[place + 1 :]
            rows.append((board, move, following, int(following == "LRL")))
            board = following
    return pd.DataFrame(rows, columns=["state", "action", "next_state", "reward"])


def rollout(rng, n=8000):
    """--one-step. An offer that costs 0.3 spreads from 10% to 90% while sales rise. `chance` is its action_prob."""
    day = np.sort(rng.integers(70, size=n))
    share = 0.1 + 0.8 * (day // 7) / 9
    new = rng.random(n) < share
    return pd.DataFrame(
        {
            "date": pd.Timestamp("2025-10-01") + pd.to_timedelta(day, "D"),
            "age": rng.integers(18, 70, n),
            "action": np.where(new, "new", "old"),
            "reward": (5 + 3 * day / 70 - 0.3 * new + rng.normal(size=n)).round(2),
            "chance": np.where(new, share, 1 - share),
            "rule": "new",
        }
    )


def schools(rng, count=40, pupils=50):
    """--one-step. Whole schools are randomised, and the programme does nothing."""
    school = np.repeat(np.arange(count), pupils)
    action = np.where(rng.permutation(count)[school] % 2, "programme", "none")
    reward = rng.normal(0, 0.5, count)[school] + rng.normal(size=len(school))
    return pd.DataFrame(
        {
            "school_id": school + 100,
            "age": rng.normal(10, 1, len(school)).round(2),
            "action": action,
            "reward": reward,
            "rule": "programme",
        }
    )


def funnel(rng, n=1000):
    """--field episode=customer --field observation=stage. Six stages, each left by one right action of 20."""
    stage, rows = np.zeros(n, int), []
    for step in range(24):
        action = np.where(rng.random(n) < 0.15, stage + 1, rng.integers(20, size=n))
        following = stage + ((action == stage + 1) & (stage < 5))
        reward = (step == 23) * np.where(following == 5, 1, -1)
        rows.append(
            pd.DataFrame(
                {
                    "customer": np.arange(n),
                    "step": step,
                    "stage": stage,
                    "action": action,
                    "reward": reward,
                    "done": step == 23,
                    "rule": stage + 1,
                }
            )
        )
        stage = following
    return pd.concat(rows)


BUSY = {
    "weekends": lambda times: times.day_of_week > 4,
    "evenings": lambda times: times.hour >= 18,
    "paydays": lambda times: times.day >= 28,
    "campaigns": lambda times: np.isin(times.day_of_year, np.random.default_rng(1).choice(170, 35)),
}


def routine(rng, kind, n=9000):
    """--one-step. An offer that costs 0.1 is made more often at busy times. The log ends on a Sunday, the 30th."""
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(182 * 86_400, size=n), "s")
    busy = np.asarray(BUSY[kind](times))
    new = rng.random(n) < np.where(busy, 0.8, 0.3)
    log = pd.DataFrame({"timestamp": times, "age": rng.integers(18, 70, n), "action": np.where(new, "new", "old")})
    return log.assign(reward=busy - 0.1 * new + rng.normal(size=n), rule="new")
