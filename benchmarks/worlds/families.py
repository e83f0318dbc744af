"""Logs as businesses and clinics make them. Each family breaks one assumption, and each draw has its own strength.

A draw is a table with a rule in its column ``rule``. Half of the rules are priced so that they gain nothing.
"""

import zlib
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from benchmarks.worlds.world import draw

FAMILIES = ("trend", "change", "clusters", "memory", "history", "dropout", "boundary", "confounding")
MEMORIES = ("fatigue", "responders", "delay")
DAYS, GAP, START = 240, 7, pd.Timestamp("2025-01-01")  # Decisions come a week apart.
ROWS, TRIALS = 6_000, 100_000  # In a log of the usual size, and the episodes that measure a truth.
TAILS = (0.05, 0.1, 0.25)


class Draw:
    def __init__(self, family, seed):
        self.family, self.seed = family, zlib.crc32(f"{family} {seed}".encode())
        rng = np.random.default_rng(self.seed)
        single = family in ("trend", "change", "clusters", "boundary", "confounding") and rng.random() < 0.5
        self.steps = 1 if single else int(rng.integers(3, 9))
        self.actions, self.features = int(rng.integers(2, 5)), int(rng.integers(2, 7))
        self.gamma, self.strength, self.shape = rng.choice([0.9, 1.0]), rng.uniform(0.2, 1), int(rng.integers(3))
        self.logged = family in ("trend", "change", "memory", "dropout") and rng.random() < 0.3
        self.worth, self.hazard = rng.normal(0, 0.5, self.features), rng.uniform(0, 0.15)
        self.suits, self.habits = rng.normal(0, 0.35, (2, self.features, self.actions))
        self.shift, self.pushes = rng.normal(0, 1, self.actions), rng.normal(0, 0.2, self.actions)
        self.switch, self.rising = rng.uniform(0.3, 0.75), rng.choice([-1, 1])
        self.cluster_size, self.decay = int(rng.integers(10, 60)), rng.uniform(0.6, 1)
        self.offered = np.arange(self.actions) > 0
        self.fixed, self.level, self.price = rng.random() < 0.5, rng.random() < 0.5, 0.0
        if self.level:  # The gain is linear in the price.
            free, self.price = self.truth(count=TRIALS // 5)["gain"], 1.0
            self.price = float(np.clip(free / (free - self.truth(count=TRIALS // 5)["gain"]), -3, 3))

    def has(self, family):
        return self.strength * (self.family == family)

    def rule(self, x):
        """One offer for all, or the one that suits each case best."""
        return np.ones(len(x), int) if self.fixed else (x @ self.suits).argmax(1)

    def season(self, day):
        """It stays where the log leaves it."""
        time = np.minimum(day, DAYS) / DAYS
        return self.rising * (3 * time, 1.5 * np.sin(5 * time), 2.0 * (time > self.switch))[self.shape]

    def tier(self, x):
        """Whether a case is inside a sharp boundary, at which both the log's habit and the reward jump."""
        one, other = x[:, 0] + self.pushes[0], x[:, 1] + self.pushes[1]
        inside = (
            one**2 + other**2 < 2 * self.switch + 0.5,
            (one > 0) & (other < self.switch),
            one + other > self.switch,
        )
        return inside[self.shape] * (self.family == "boundary")

    def practice(self, x, day, cases, note):
        """``[B, A]`` chances."""
        time, first = np.minimum(day, DAYS)[:, None] / DAYS, np.arange(self.actions) == 1
        logits = x @ self.habits + self.has("trend") * 4 * (time - 0.5) * first
        changed = (time > self.switch) * (self.has("change") > 0) * (0.6 + self.strength)
        logits += changed * ((self.shape > 0) * (first + 0.5 * self.shift) + (self.shape < 2) * 2 * x @ self.suits)
        logits += self.has("confounding") * note[:, None] * first
        logits += (self.has("boundary") > 0) * 6 * self.decay * (self.tier(x)[:, None] - 0.5) * first
        usual = np.eye(self.actions + 1)[cases["last"], : self.actions]
        cue = (np.tanh(cases["paid"])[:, None] * first, usual * np.sign(cases["paid"])[:, None], usual)[self.shape]
        logits += 1.5 * self.has("history") * cue
        if self.has("clusters") and self.shape:  # Each cluster keeps to one action, always or mostly.
            return softmax(logits + (30, 3)[self.shape - 1] * np.eye(self.actions)[cases["arm"]], 1)
        return 0.9 * softmax(logits, 1) + 0.1 / self.actions

    def play(self, count, rng, *, ruled=False, since=0, today=False, cluster_size=1):
        """A frame of every step. With ``today``, the last practice is in force throughout."""
        clusters, memory = np.arange(count) // cluster_size, MEMORIES[self.shape] if self.has("memory") else ""
        start = rng.integers(since, DAYS, count)
        cases = {
            "case": np.arange(count),
            "site": clusters,
            "day": start,
            "x": rng.normal(size=(count, self.features)),
            "level": self.has("clusters") * rng.normal(0, 0.8, count)[clusters],
            "arm": rng.integers(self.actions, size=count)[clusters],
            "type": rng.integers(self.actions, size=count),
            "last": np.full(count, self.actions),
            "paid": np.zeros(count),
            "doses": np.zeros((count, self.actions)),
        }
        cases["level"] += self.has("history") * rng.normal(size=count)
        rows = []
        for step in range(self.steps):
            x, day, size = cases["x"], cases["day"], len(cases["case"])
            note, each = rng.choice([-1.0, 1.0], size), np.arange(size)
            ruling, day_in_force = self.rule(x), day * 0 + DAYS if today else day
            chances = np.eye(self.actions)[ruling] if ruled else self.practice(x, day_in_force, cases, note)
            action = draw(chances, rng)
            doses = cases["doses"][each, action]
            reward = np.tanh(x) @ self.worth + (x @ self.suits)[each, action] + cases["level"] + 1
            reward += self.has("trend") * self.season(day) + self.has("confounding") * self.rising * 0.7 * note
            reward += 4 * self.strength * self.rising * self.tier(x)
            reward += self.strength * self.offered[action] * (memory == "fatigue") * (0.5 - 0.5 * doses)
            reward += self.strength * (memory == "delay") * 0.4 * self.rising * cases["doses"][:, 1]
            cured = (memory == "responders") & (rng.random(size) < self.strength * 0.8 * (action == cases["type"]))
            reward += 5 * cured - (memory == "responders") - self.price * (action == ruling) + rng.normal(size=size)
            ended = cured | (rng.random(size) < 2 * self.hazard * expit(-x[:, 0])) | (step == self.steps - 1)
            leaving = expit(-2.2 + self.strength * (x[:, 0] * (self.shape > 0) + (action == 1) * (self.shape < 2)))
            seen = {name: cases[name] for name in ("case", "site", "day")} | {"step": step, "note": note}
            seen |= {f"x{place}": column for place, column in enumerate(x.T)}
            seen |= {"action": action, "chance": chances[each, action], "reward": reward, "ended": ended}
            seen |= {"rule": ruling, "lost": ~ended & (rng.random(size) < leaving * (self.has("dropout") > 0))}
            rows.append(pd.DataFrame(seen))
            after = 0.8 * x + rng.normal(0, 0.6, x.shape) + np.outer(self.pushes[action], np.arange(self.features) == 0)
            cases |= {"x": after, "day": day + GAP, "last": action, "paid": reward - 1}
            cases["doses"] = self.decay * cases["doses"] + np.eye(self.actions)[action]
            cases = {name: column[~ended] for name, column in cases.items()}
        return pd.concat(rows, ignore_index=True)

    def log(self, size=1):
        """The export, and the options that read it."""
        count = round(size * ROWS / self.steps)
        rows = self.play(count, np.random.default_rng([self.seed, size]), cluster_size=self.cluster_size)
        rows = rows[(rows.groupby("case").lost.cumsum() == rows.lost) & (rows.day < DAYS)]
        rows = rows.assign(date=START + pd.to_timedelta(rows.day, "D"))
        field = {"observation": [f"x{place}" for place in range(self.features)], "time": "date"}
        field |= {"action_prob": "chance" * self.logged, "cluster": "site" * (self.family == "clusters")}
        if self.steps == 1:
            return rows.drop(columns=["step", "ended", "case"]), {"field": field, "one_step": True, "gamma": 1.0}
        return rows, {"field": field | {"episode": "case", "terminated": "ended"}, "gamma": float(self.gamma)}

    def returns(self, count, **how):
        """Sorted, of episodes that nothing cuts off."""
        rows = self.play(count, np.random.default_rng(self.seed), **how)
        return np.sort(np.bincount(rows.case, rows.reward * self.gamma**rows.step))

    def truth(self, since=None, count=TRIALS):
        """For the episodes that begin since that date. A change of practice counts whether or not it was found."""
        first = 0 if since is None else (pd.Timestamp(since) - START).days
        own = self.returns(count, ruled=True, since=first)
        usual = self.returns(count, since=first, today=self.family == "change")
        tails = [[x[: round(level * count)].mean() for level in TAILS] for x in (own, usual)]
        error = np.hypot(own.std(), usual.std()) / count**0.5
        return {"value": own.mean(), "gain": own.mean() - usual.mean(), "error": error, "tails": tails}

    @cached_property
    def hidden_strength(self):
        """The note's share of what the features leave unexplained, in the rewards and in the actions alike."""
        rng = np.random.default_rng(self.seed)
        x, day = rng.normal(size=(TRIALS, self.features)), np.zeros(TRIALS)
        cases = {"last": np.zeros(TRIALS, int), "paid": day}
        chances = [self.practice(x, day, cases, day + note)[np.arange(TRIALS), self.rule(x)] for note in (-1, 1)]
        # A weight of the gain is the rule's chance over the log's, less 1. Its mean square is 1 / chance - 1.
        actions = 1 - (np.mean(1 / np.mean(chances, 0)) - 1) / (np.mean(1 / np.array(chances)) - 1)
        outcomes = 1 - 1 / (1 + (0.7 * self.strength) ** 2)
        odds = outcomes * actions / (1 - actions)
        return float((np.sqrt(odds**2 + 4 * odds) - odds) / 2)
