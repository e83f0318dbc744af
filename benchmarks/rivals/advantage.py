"""What a data scientist would write with LightGBM: the log's own value, then stumps for what each action adds to it."""

import numpy as np

TREES = {"verbose": -1, "num_threads": 1, "learning_rate": 0.1, "min_data_in_leaf": 200}


def advantage_script(data, gamma):
    """A function from observations to actions, for a log with one vector of numbers."""
    import lightgbm

    store, (observed,) = data.store, data.store.observations.values()
    x, following = observed[store.rows], observed[np.where(store.terminated, store.rows, store.rows + 1)]
    reward, going = store.rewards.astype(np.float64), gamma * ~store.terminated
    target = reward.copy()
    for row in range(len(reward) - 2, -1, -1):
        target[row] += going[row] * target[row + 1]
    rows = lightgbm.Dataset(x, target, params=TREES)
    for _ in range(4):
        value = lightgbm.train(TREES | {"num_leaves": 12}, rows.set_label(target), 80)
        target = reward + going * value.predict(following, num_threads=1)
    residual, models = target - value.predict(x, num_threads=1), []
    for action in range(data.num_actions):
        taken = store.actions == action
        part = lightgbm.Dataset(x[taken], residual[taken], params=TREES)
        stumps = TREES | {"num_leaves": 2, "metric": "l2"}
        errors = lightgbm.cv(stumps, part, 100, nfold=4, stratified=False)["valid l2-mean"]
        models.append(lightgbm.train(stumps, part, int(np.argmin(errors)) + 1))
    return lambda seen: np.stack([model.predict(seen, num_threads=1) for model in models], 1).argmax(1)
