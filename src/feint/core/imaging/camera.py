"""A simulation of printing an image and photographing it."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.imaging.sampling import axes, cut, sample, sources
from feint.core.numbers import keep_number
from feint.core.random import Random
from feint.core.threat import Bounds


@dataclass(frozen=True)
class Camera:
    """Each photograph draws every effect uniformly, up to these limits. All but `degrees` are shares.

    The effects are those of Athalye et al. 2018, Kurakin et al. 2017 and Sitawarin et al. 2018. The limits are
    feint's own, for a careful photograph by hand, and are not measured on any printer or camera.
    """

    degrees: float = 10.0
    zoom: float = 0.1
    shift: float = 0.05
    """Of the image's side."""
    tilt: float = 0.1
    """Perspective: how much nearer one edge is than the centre."""
    blur: float = 0.5
    """Of a 3x3 binomial filter."""
    fade: float = 0.1
    """Of the range, lost at each end: ink is not black, nor paper white."""
    light: float = 0.1
    """The change in exposure."""
    tint: float = 0.05
    """The same, for each channel by itself."""
    noise: float = 0.02
    """The sensor's standard deviation, which is the same in every photograph."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            keep_number(self, name, 0, {"degrees": 180, "blur": 1}.get(name, 0.45))

    def __call__(self, images: Tensor, random: Random, bounds: Bounds = (0.0, 1.0)) -> Tensor:
        """One photograph of each row, from that row's stream of `random`."""
        low, high = bounds
        draws = random.fractions(10 + images.shape[1]).to(images)
        view, (blur, black, white, light), tint = draws[:, :6], draws[:, 6:10].T[..., None, None, None], draws[:, 10:]
        photo = self._viewed(images, 2 * view - 1)
        if self.blur:
            photo = photo.lerp(_blurred(photo), self.blur * blur)
        exposure = (1 + self.light * (2 * light - 1)) * (1 + self.tint * (2 * tint - 1))[..., None, None]
        gain = exposure * (1 - self.fade * (black + white))
        photo = torch.addcmul(low + exposure * self.fade * black * (high - low) - gain * low, photo, gain)
        if self.noise:
            photo = photo.add(random.normal(*images.shape[1:]).to(images), alpha=self.noise * (high - low))
        return cut(photo, low, high)  # a pixel that saturates in this photograph does not in the next

    def _viewed(self, images: Tensor, draws: Tensor) -> Tensor:
        height, width = images.shape[2:]
        y, x = axes(height, width, images)
        down, across, pitch, yaw = draws[:, 2:].T[..., None, None]
        depth = 1 + (2 * self.tilt / height) * pitch * y + (2 * self.tilt / width) * yaw * x
        y, x = y - self.shift * height * down, x - self.shift * width * across
        y, x = sources(y, x, self.degrees * draws[:, 0], 1 + self.zoom * draws[:, 1])
        return sample(images, y / depth, x / depth, "border")


def _blurred(images: Tensor) -> Tensor:
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    pairs = padded[..., 1:] + padded[..., :-1]
    rows = pairs[..., 1:] + pairs[..., :-1]
    pairs = rows[..., 1:, :] + rows[..., :-1, :]
    return (pairs[..., 1:, :] + pairs[..., :-1, :]) / 16
