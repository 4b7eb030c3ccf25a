"""Follows the values that are not finite through one pass, to find the one that did the harm.

A healthy model has such values too: masked scores are -Inf, and `where` may drop a NaN. So each bad
value has a *holder*: the module call that it lives in, or the autograd node that it goes to. If
every holder ends without passing a bad value on, the suspect is dropped.
"""

from msgspec.structs import replace

from megatron.hotpath.formats.nan import Birth
from megatron.hotpath.job.monitors.nan import values

FOR_GOOD = object()  # the holder of a value that has reached the loss, a weight or another rank


class Trail:
    def __init__(self, microbatch: int, stage: int, backward: bool) -> None:
        self.microbatch, self.backward = microbatch, backward
        # A value can only spread along its own microbatch: up the stages, and then down again.
        self.order = (microbatch, int(backward), -stage if backward else stage)
        self._collectives = self._tests = 0
        self._holders: set[object] = set()
        self._suspect: Birth | None = None
        self._minus_inf: Birth | None = None  # the first since the last module with finite output

    @property
    def birth(self) -> Birth | None:
        return self._suspect if FOR_GOOD in self._holders else None

    def count_collective(self) -> None:
        """Count one, after its input has been noted.

        The ranks of a group count alike, so the sender of a NaN has seen it at a lower count than
        any rank that receives it.
        """
        self._collectives, self._tests = self._collectives + 1, 0

    def note(self, fault: str, holder: object, place: Birth, blames_minus_inf: bool = True) -> None:
        """Note the test of a value that `place` made. `fault` is "" if it is finite."""
        self._tests += 1
        if not fault:
            return
        found = replace(
            place,
            value=values.NAN if fault == values.NAN else values.INF,
            backward=self.backward,
            microbatch=self.microbatch,
            order=(*self.order, self._collectives, self._tests),
        )
        if fault == values.MINUS_INF and not self.backward and holder is not FOR_GOOD:
            self._minus_inf = self._minus_inf or found  # harmless, unless a NaN or Inf follows
            return
        self._suspect = self._suspect or (blames_minus_inf and self._minus_inf) or found
        self._holders.add(holder)

    def forget_minus_inf(self) -> None:
        self._minus_inf = None

    def release(self, holder: object) -> None:
        """End a holder. Note the values that it passes on first."""
        self._holders.discard(holder)
        if not self._holders:
            self._suspect = None
