"""Heads whose outputs are returns, linear in the features: QR-DQN, DQN and REM."""

from torch import Tensor

from offrl.losses import compute_huber_loss, compute_quantile_loss
from offrl.losses.regression import bellman_target
from offrl.models.heads.base import ActionLinear, Head, HeadSize, Target, midpoints


def quantile_loss(quantiles: Tensor, target: Target, taus: Tensor, kappa: float) -> Tensor:
    """Divided by ``N`` and ``kappa``, so that the regularisers' weights mean the same at any of either."""
    loss = compute_quantile_loss(
        quantiles, target.reward, target.following, target.terminated, taus, target.discount, kappa=kappa
    )
    return loss / (quantiles.shape[1] * (kappa or 1))


class QuantileHead(Head):
    """``N`` quantiles at fixed levels (Dabney et al. 2018)."""

    taus: Tensor

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.linear = ActionLinear(size)
        self.register_buffer("taus", midpoints(size.outputs)[None], persistent=False)

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        return quantile_loss(picked, target, self.taus, kappa)


class MeanHead(Head):
    """The expected return alone (Mnih et al. 2015)."""

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.linear = ActionLinear(size)

    def quantiles(self, features: Tensor) -> Tensor:
        return self.means(features).unsqueeze(3)

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        value = bellman_target(target.reward, target.following, target.terminated, target.discount)
        return compute_huber_loss(picked, value, kappa).squeeze(1)


class MixtureHead(MeanHead):
    """``N`` estimates of the mean, trained through a random mixture of them (Agarwal et al. 2020)."""

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.draws = size.outputs

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        mixture = (noise / noise.sum())[:, None]
        return super().loss(picked @ mixture, target._replace(following=target.following @ mixture), noise, kappa)
