"""Examples that the model sees through a camera."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from feint.core.errors import InputError
from feint.core.imaging import Camera
from feint.core.threat import Composite, Threat
from feint.core.threats.transformation import check_images


@dataclass(frozen=True)
class Physical(Composite):
    """The attacker makes an example within `threat`, and the model sees photographs of it (Athalye et al. 2018).

    Every accuracy, the clean one too, is the share of right answers on photographs that no search has seen.
    """

    norm = "Physical"

    eps: float = field(default=1.0, init=False, repr=False)
    threat: Threat
    camera: Camera = field(default_factory=Camera)

    def __post_init__(self) -> None:
        if not isinstance(self.threat, Threat) or isinstance(self.threat, Physical) or self.threat.eps is None:
            raise InputError("A physical threat takes one other with a budget, such as Physical(Linf(0.2)).")
        if not isinstance(self.camera, Camera):
            raise InputError(f"A camera looks like feint.Camera(degrees=20), not {self.camera!r:.60}.")
        if self.levels not in (None, self.threat.levels):
            object.__setattr__(self, "threat", replace(self.threat, levels=self.levels))
        object.__setattr__(self, "eps", self.threat.eps)
        object.__setattr__(self, "levels", self.threat.levels)

    def __str__(self) -> str:
        return f"{self.threat}, photographed"

    @property
    def members(self) -> tuple[Threat, ...]:
        return self.threat.members

    @property
    def digital(self) -> Threat:
        return self.threat

    def check(self, shape: Sequence[int]) -> None:
        check_images(self.norm, shape)
        self.threat.check(shape)
