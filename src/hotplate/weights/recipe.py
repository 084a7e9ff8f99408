"""How the device copy of a weight differs from the user's tensor."""

from dataclasses import dataclass

from hotplate.weights.layout import Place, dense_strides


@dataclass(frozen=True)
class Recipe:
    channels_last: bool = False

    def stride(self, place: Place) -> tuple[int, ...]:
        if self.channels_last and len(place.shape) == 4:
            return dense_strides(place.shape, channels_last=True)
        return place.stride
