"""Derived weights: other forms of a weight that a program takes, such as oneDNN's or Winograd's.

A weight's allowance chooses its form. Whether there is room to keep that form decides only how
often it is made, and so never changes a result.
"""

import enum
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hotplate.torch_private import opaque, version
from hotplate.weights import derived_ram
from hotplate.weights.allowance import Allowances
from hotplate.weights.host import HostAllocator
from hotplate.weights.layout import lay_out
from hotplate.weights.region import Region

_FORMS = "_hotplate_forms"  # the attribute of a weight that holds them
_MOST_FORMS = 4  # of one weight; a tiled VAE takes turns among so many sizes
_MOST_NAMES = 64  # the derivations that one form is known to serve


class Derivation(NamedTuple):
    """One form in which a program can take a weight. Equal ones give equal tensors.

    A program lists a weight's forms, fastest first. The last must do wherever no other fits.
    """

    make: Callable[..., torch.Tensor]  # a module's function, called as `make(weight, *arguments)`
    arguments: tuple[Any, ...]  # hashable
    nbytes: int  # of the result, but for padding; 0 for the weight itself
    is_optional: bool = False  # the weight itself gives the same bits, only more slowly
    pays_each_call: bool = False  # even if made anew in every call, it beats the forms after it

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self.make(weight, *self.arguments)

    def for_one_call(self, weight: torch.Tensor) -> torch.Tensor:
        return weight if self.is_optional else self.of(weight)


def chosen(forms: Sequence[Derivation], allowance: int) -> Derivation:
    """Return the fastest of `forms` for a weight that may keep `allowance` bytes."""
    for form in forms:
        if form.nbytes <= allowance or form.pays_each_call or form.is_optional:
            return form
    return forms[-1]


def unkept(weight: torch.Tensor, forms: Sequence[Derivation]) -> torch.Tensor:
    """Return the fastest of `forms` on a device that keeps none."""
    return chosen(forms, 0).for_one_call(weight)


class Setback(enum.Enum):
    """Why a weight is not ready in its fastest form."""

    ALLOWANCE = enum.auto()
    RAM = enum.auto()
    DISK = enum.auto()


class _Kept:
    """One derived tensor, in a region of its own, whose memory is surely returned."""

    last_used, is_granted = 0, False

    def __init__(self, made: torch.Tensor, region: Region, owner: "_WeightForms") -> None:
        self.region, self._owner = region, weakref.ref(owner)
        self.nbytes = len(data := _bytes_of(made))
        self.data = region.tensor(0, self.nbytes).copy_(data)
        self.layout = _layout_of(made)
        self.tensor = (
            opaque.on_bytes(self.data, made)
            if made.is_mkldnn
            else lay_out([made])[0][0].shaped(self.data)
        )

    def holds(self, made: torch.Tensor) -> bool:
        is_same = self.layout == _layout_of(made) and torch.equal(self.data, _bytes_of(made))
        self.region.forget_pages()
        return is_same

    def drop(self) -> None:
        if owner := self._owner():
            owner.drop(self)


def _bytes_of(made: torch.Tensor) -> torch.Tensor:
    if made.is_mkldnn:
        return opaque.bytes_of(made)
    order = sorted(range(made.ndim), key=made.stride, reverse=True)
    return made.permute(order).contiguous().view(-1).view(torch.uint8)


def _layout_of(made: torch.Tensor) -> Any:
    return made.dtype, made.shape, opaque.layout_of(made) if made.is_mkldnn else made.stride()


class _WeightForms:
    """The forms that are kept of one weight. They live as long as that tensor object."""

    def __init__(self, weight: torch.Tensor, state: tuple[Any, ...]) -> None:
        self.state = state
        self.data = weight.detach()  # kept, so that its address is not used again
        self.by_name: dict[Derivation, _Kept] = {}
        self.kept: list[_Kept] = []
        self.latest: _Kept | None = None
        self.setback: Setback | None = None
        self.growth = 0  # the most that one of its granted forms has added to its size

    def drop(self, kept: _Kept) -> None:
        self.by_name = {form: each for form, each in self.by_name.items() if each is not kept}
        self.kept = [each for each in self.kept if each is not kept]
        self.latest = None if self.latest is kept else self.latest


class DerivedWeights:
    """Chooses and keeps the derived forms of one weight group's device copy.

    Those of a mapped group lie in a file, and their pages come and go in place of the weights'.
    A form that is larger than its allowance then has pages only while its block runs.
    """

    def __init__(self, host: HostAllocator) -> None:
        self._host = host
        self._allowances: Allowances = {}
        self._make_room: Callable[[int], None] = lambda nbytes: None
        self._weights: weakref.WeakSet[_WeightForms] = weakref.WeakSet()
        self._epoch = object()  # outdates what was kept before a `clear`
        self._pass = self._previous_pass = 0
        self._passing: list[Region] = []  # to be forgotten when the block has run
        self._is_counted = True
        self._were_sources_read = False
        self.sources: Sequence[Region] = ()  # where the weights themselves lie
        self.in_file = False
        self.growth = 0  # what a budget counts beyond the weights' own size

    # For programs

    def get(self, weight: torch.Tensor, forms: Sequence[Derivation]) -> torch.Tensor:
        """Return `weight` in the fastest of `forms` that its allowance permits."""
        # A hook may edit it in mid-forward. oneDNN chooses a layout by the number of threads too.
        state = weight.data_ptr(), version(weight), torch.get_num_threads(), self._epoch
        own: _WeightForms | None = vars(weight).get(_FORMS)
        if own is None or own.state != state:
            own = vars(weight)[_FORMS] = _WeightForms(weight, state)
            self._weights.add(own)
        allowance = self._allowances.get((weight.dtype, weight.shape), 0)
        form = chosen(forms, allowance)
        own.setback = None if form is forms[0] else Setback.ALLOWANCE
        if own.latest and own.latest is not own.by_name.get(form):
            own.latest.region.forget_pages()
            own.latest = None
        if not form.nbytes:
            return weight
        # A mere layout in RAM is the first to give way.
        is_granted = form.nbytes <= allowance and (self.in_file or not form.is_optional)
        kept = own.by_name.get(form) or self._derive(own, form, is_granted)
        if isinstance(kept, torch.Tensor):
            return kept
        own.latest, kept.last_used, kept.is_granted = kept, self._pass, is_granted
        if self.in_file and form.nbytes > weight.nbytes:
            self._count(own, kept, form.nbytes - weight.nbytes)
        if self._were_sources_read:
            self._were_sources_read = False
            for region in self.sources:
                region.forget_pages()
        return kept.tensor

    def _derive(
        self, own: _WeightForms, form: Derivation, is_granted: bool
    ) -> _Kept | torch.Tensor:
        """Make `form` and keep it. If there is no room, return what serves for this call."""
        if not (
            self.in_file or derived_ram.make_room(form.nbytes, is_granted, self._previous_pass)
        ):
            own.setback = Setback.RAM
            return form.for_one_call(own.data)
        made, self._were_sources_read = form.of(own.data), True
        self._host.note_freed_memory(form.nbytes)
        # Other sizes of image ask for the same layout as a rule, but only oneDNN knows.
        kept = next((each for each in own.kept if each.holds(made)), None)
        if kept is None:
            if len(own.kept) >= _MOST_FORMS:
                own.drop(min(own.kept, key=lambda each: each.last_used))
            try:
                region = self._host.allocate_derived(len(_bytes_of(made)), self.in_file)
            except OSError:
                own.setback = Setback.DISK if self.in_file else Setback.RAM
                return made
            with torch.inference_mode(False):
                own.kept.append(kept := _Kept(made, region, own))
            if not self.in_file:
                derived_ram.tenants.add(kept)
        if len(own.by_name) >= _MOST_NAMES:
            own.by_name.clear()
        own.by_name[form] = kept
        return kept

    def _count(self, own: _WeightForms, kept: _Kept, growth: int) -> None:
        """Have the budget count a form in a file that is larger than its weight."""
        if not (kept.is_granted and self._is_counted):
            self._passing.append(kept.region)
        elif (more := growth - own.growth) > 0:
            self._make_room(more)
            own.growth, self.growth = growth, self.growth + more

    def yield_to_weights(self) -> None:
        """Drop the forms' pages, since a block's own code is about to bring the weights' back."""
        self.forget_pages()
        self._were_sources_read = True

    # For the executor

    def allow(self, allowances: Allowances, make_room: Callable[[int], None]) -> None:
        """Follow new `allowances`. `make_room` is told of the bytes that a budget must give."""
        self._make_room = make_room
        if allowances != self._allowances or not self._is_counted:
            self.clear()
        self._allowances = allowances

    def begin_pass(self, number: int, previous: int) -> None:
        self._pass, self._previous_pass = number, previous

    def end_block(self) -> None:
        while self._passing:
            self._passing.pop().forget_pages()

    def end_pass(self) -> None:
        """Return the heap that any group of this model has used to make its forms."""
        self._host.return_freed_memory()

    def stop_counting(self) -> None:
        """From now on let every larger form have pages only while its block runs."""
        if self.growth:
            self._is_counted, self.growth = False, 0
            self.forget_pages()

    def forget_pages(self) -> None:
        for own in self._weights if self.in_file else ():
            if own.latest:
                own.latest.region.forget_pages()

    def clear(self) -> None:
        """Free every form."""
        for own in list(self._weights):
            for kept in own.kept:
                own.drop(kept)
        self._weights, self._passing, self._epoch = weakref.WeakSet(), [], object()
        self._is_counted, self.growth = True, 0

    @staticmethod
    def bytes_read_for(weight: torch.Tensor) -> torch.Tensor:
        """Return the bytes of the form that a program took last for `weight`, or else its own."""
        own = vars(weight).get(_FORMS)
        return own.latest.data if own and own.latest else _bytes_of(weight.detach())

    # For the report

    @property
    def nbytes(self) -> int:
        """The size of all forms that are kept."""
        return sum([kept.nbytes for own in self._weights for kept in own.kept])

    def setbacks(self) -> Counter[Setback]:
        """Count the weights whose latest use had each setback."""
        return Counter(own.setback for own in self._weights if own.setback)
