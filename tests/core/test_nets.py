import pytest
import torch

from feint.core.fitting import Fit
from feint.core.nets import VAE, Discriminator, UNet
from feint.core.seeding import seeded


@pytest.mark.parametrize("shape", [(7,), (2, 19), (1, 3, 3), (3, 13, 30), (2, 3, 9, 6)])
def test_every_network_takes_any_shape_and_treats_rows_alone(shape):
    with seeded():
        x = 255 * torch.rand(3, *shape)
        bounds = (0, 255)
        unet, plain = UNet(shape, bounds=bounds, width=4), UNet(shape, bounds=bounds, width=4, skips=False)
        vae, judge = VAE(shape, bounds=bounds, latent=3, width=4), Discriminator(shape, bounds=bounds)
        assert unet(x).shape == plain(x).shape == vae(x).shape == x.shape
        assert judge(x).shape == vae.loss(x).shape == (3,)
    assert 0 <= vae(x).min() <= vae(x).max() <= 255
    for net in (unet, plain, vae, judge):
        torch.testing.assert_close(net(x)[1:2], net(x[1:2]))


def test_the_autoencoder_learns_data_that_lies_on_a_line():
    with seeded():
        x = torch.rand(128, 1, 1, 1) * torch.rand(1, 1, 6, 6).round()
        vae = VAE(x.shape[1:], latent=2, width=4)
    Fit(vae.parameters(), len(x), epochs=25, batch=32, rate=0.02).run(
        lambda step: vae.loss(x[step.rows], 0.1).mean(), lambda stage, share: None
    )
    assert (vae(x) - x).square().mean() < 0.2 * x.var(0).mean()
