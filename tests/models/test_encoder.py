import pytest
import torch
from torch import nn
from torch.testing import assert_close

from offrl.data.schema import Leaf
from offrl.models.encoder import Encoder
from offrl.models.layers import GRU, stem

VECTOR = Leaf(key=("speed",), shape=(3,), dtype="float32")
STATE = Leaf(key=("room", "number"), shape=(), dtype="int64", states=100)
IMAGE = Leaf(key=("image",), shape=(20, 21, 2), dtype="uint8", grid_axis=0)


def windows(rows=4, window=3):
    torch.manual_seed(0)
    return [torch.randn(rows, window, 3), torch.randint(100, (rows, window)), torch.rand(rows, window, 20, 21, 2)]


def test_the_gru_is_torchs_over_the_steps_that_are_not_padding():
    ours, theirs = GRU(1, 4), nn.GRU(4, 4, batch_first=True)
    for layer, name in (ours.from_input, "ih"), (ours.from_state, "hh"):
        layer.weight.data = getattr(theirs, f"weight_{name}_l0").T[None]
        layer.bias.data = getattr(theirs, f"bias_{name}_l0")[None, None]
    x = torch.randn(2, 3, 4)
    last = ours(x[None], torch.tensor([[False, False, False], [True, True, False]]))[0]
    assert_close(last, torch.cat([theirs(x[:1])[1][0], theirs(x[1:, 2:])[1][0]]))


@pytest.mark.parametrize("recurrent", [False, True])
def test_what_lies_under_the_padding_changes_nothing(recurrent):
    encoder = Encoder([VECTOR, STATE, IMAGE], hidden=(8,), window=3, recurrent=recurrent)
    padding, leaves = torch.tensor([[True, False, False]] * 4), windows()
    altered = [leaf.clone() for leaf in leaves]
    for leaf in altered:
        leaf[:, 0] = 7
    assert_close(encoder(altered, padding), encoder(leaves, padding))
    assert not torch.allclose(encoder(altered, padding.flip(1)), encoder(leaves, padding.flip(1)))


def test_ensemble_members_share_no_layer():
    encoder = Encoder([VECTOR, STATE, IMAGE], hidden=(8, 8), window=3, members=3, layer_norm=True)
    features = encoder(windows(), torch.zeros(4, 3, dtype=torch.bool))
    features[1].sum().backward()
    assert features.shape == (3, 4, 8)
    for name, parameter in encoder.named_parameters():
        if "table" not in name:
            assert parameter.grad.reshape(3, -1).any(1).tolist() == [False, True, False], name


def test_channels_first_and_last_give_the_same_features():
    last = Encoder([IMAGE], hidden=(8,))
    first = Encoder([Leaf(key=(), shape=(2, 20, 21), dtype="uint8", grid_axis=1)], hidden=(8,))
    first.load_state_dict(
        {name: x.permute(2, 0, 1) if "scalers" in name else x for name, x in last.state_dict().items()}
    )
    image = windows()[2][:, 0]
    assert_close(first([image.permute(0, 3, 1, 2)], None), last([image], None))


def test_a_custom_encoder_gets_the_observations_own_nesting_and_the_padding():
    class Custom(nn.Module):
        def forward(self, observation, padding_mask):
            return torch.cat([observation["speed"][:, -1], observation["room"]["number"] * ~padding_mask], 1)

    encoder = Encoder([VECTOR, STATE], hidden=(8,), window=3, custom=Custom())
    assert encoder.layers[0].weight.shape == (1, 3 + 3 + 3, 8)
    assert encoder(windows()[:2], torch.zeros(4, 3, dtype=torch.bool)).shape == (1, 4, 8)


@pytest.mark.parametrize("height", [*range(5, 29), *range(47, 66), 84, 210])
def test_every_pixel_reaches_the_features(height):
    shape = (1, height, height + 3)
    convolution = stem(Leaf(key=(), shape=shape, dtype="float32", grid_axis=1), frames=1, members=1)
    for parameter in convolution.parameters():
        nn.init.ones_(parameter)
    image = torch.ones(1, 1, *shape, requires_grad=True)
    features = convolution(convolution.arrange(image))
    assert features.shape == (1, 1, convolution.size)
    assert (torch.autograd.grad(features.sum(), image)[0] > 0).all()
