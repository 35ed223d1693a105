"""Follows some warps through a kernel, and counts how often each comes to each block.

Threads that a branch has parted run one group after the other, the earliest code first, and so
meet again as they would on a GPU. Long loops are crossed in leaps: where the registers that steer a
loop grow by the same amount on each trip, they are moved on by many trips, and one real trip from
there shows whether the leap went too far.
"""

import functools
from dataclasses import dataclass

import numpy as np

from benchmarks.machine_code.flow import Block, Flow
from benchmarks.machine_code.semantics import Threads, Value, signed

FIRST_TRIPS = 10  # of each loop, before any leap
MOST_WALKED, MOST_TRIPS = 3000, 1 << 26  # of one loop


class Undecidable(Exception):
    """The code cannot be counted without its data."""


class _Endless(Exception):
    pass


@dataclass
class _Trip:
    returning: Value  # which threads go round again
    visits: dict[int, Value]
    growth: dict[str, Value]
    gaps: dict[object, Value]


def _same(a: dict, b: dict) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


class Walk:
    """Where loaded data decides a branch, a `generous` walk runs both sides, and stays in a loop
    until something known ends it. The other kind skips all that it can."""

    def __init__(self, flow: Flow, threads: Threads, generous: bool) -> None:
        self.flow, self.threads, self.generous = flow, threads, generous
        self.unbounded: set[int] = set()  # loops that only data can end: they get one trip
        self.undecided: set[int] = set()  # branches
        self.uneven = False  # whether a leap crossed trips that differ in their work
        start, everyone = threads.registers, threads.active
        while True:
            self.visits: dict[int, Value] = {}  # per block, for each warp
            self.waiting, threads.registers = {0: everyone}, dict(start)
            try:
                with np.errstate(all="ignore"):
                    return self._run(-1, flow.subroutines)
            except _Endless as endless:
                if (loop := endless.args[0]) in self.unbounded:
                    raise Undecidable(f"the loop at {16 * loop:#x} does not end") from None
                self.unbounded.add(loop)

    def _run(self, after: int, last: int) -> None:
        """Until no thread waits in those blocks. Subroutines come first, unless this is in one."""
        called = self.flow.subroutines if after < self.flow.subroutines else np.inf
        while ready := [s for s in self.waiting if after < s <= last or s >= called]:
            start = min(ready, key=lambda s: (s < called, s))
            (self._loop if start in self.flow.loops else self._step)(start)

    def _step(self, start: int) -> None:
        block, threads = self.flow.blocks[start], self.threads
        threads.active = active = self.waiting.pop(start)
        self.visits[start] = self.visits.get(start, 0) + active.reshape(-1, 32).any(1)
        everyone = bool(block.steering) and active.all()
        for instruction in block.steering:
            threads.execute(instruction, everyone)
        holds = [threads.read(condition) for condition in block.conditions]
        possible = functools.reduce(np.logical_and, holds, active)
        jumping = functools.reduce(np.logical_and, [p > 0 for p in holds], active)
        if (open_ := possible ^ jumping).any():
            jumping = jumping | self._guess(start, block, open_)
        self._send(block.following, active ^ jumping)
        if block.target is not None:
            self._send(block.target, jumping)
        elif (jump := block.code[-1]).name in ("RET", "BRX", "BRXU"):
            addresses = np.broadcast_to(threads.read(jump.operands[0]), active.shape)
            for address in np.unique(addresses[jumping]):
                if address // 16 not in block.successors:
                    raise Undecidable(f"data decides where `{jump.text}` leads")
                self._send(int(address) // 16, jumping & (addresses == address))

    def _send(self, start: int, threads: Value) -> None:
        if threads.any():
            self.waiting[start] = self.waiting.get(start, False) | threads

    def _guess(self, start: int, block: Block, threads: Value) -> Value:
        """Which of the threads jump."""
        flow, nobody = self.flow, np.zeros_like(threads)
        sides = [flow.blocks.get(side) for side in (block.following, block.target)]
        slow = [side is not None and side.following in flow.returns for side in sides]
        if slow[0] != slow[1]:  # the compiler's own subroutine for a division's rare operands
            return threads if slow[0] else nobody
        self.undecided.add(block.following - 1)
        if (loop := flow.loop_around(start)) is not None:
            stays = flow.is_inside(block.target, loop)
            if stays != flow.is_inside(block.following, loop):
                return (
                    threads if stays == (self.generous and loop not in self.unbounded) else nobody
                )
        if not self.generous:
            return threads
        every_other = threads.reshape(-1, 32).cumsum(1).ravel() % 2 == 0
        return nobody if block.target is None else threads & every_other

    def _trip(self, loop: int) -> _Trip:
        threads, outer_visits, outer_gaps = self.threads, self.visits, self.threads.gaps
        before = {name: threads.read(name) for name in self.flow.blocks[loop].needed}
        self.visits, threads.gaps = {}, {}
        self._step(loop)
        self._run(loop, self.flow.loops[loop])
        returning = self.waiting.get(loop, np.zeros_like(threads.active))
        growth = {
            name: np.where(returning & ((now | then) >= 0), signed(now - then), 0)
            for name, then in before.items()
            if (now := threads.read(name)) is not then
        }
        growth = {name: amount for name, amount in growth.items() if amount.any()}
        trip = _Trip(returning, self.visits, growth, threads.gaps)
        self.visits, threads.gaps = outer_visits, threads.gaps | outer_gaps
        return trip

    def _leap(self, loop: int, last: _Trip, trips: int) -> _Trip | None:
        """The trip after that many, if the loop gets there. If not, nothing has changed."""
        threads = self.threads
        registers, waiting = threads.registers, dict(self.waiting)
        moved = {name: registers[name] + trips * amount for name, amount in last.growth.items()}
        if any(((value ^ registers[name]) >> 31).any() for name, value in moved.items()):
            return None  # a counter would pass zero, or carry into its upper word
        threads.registers = registers | moved
        try:
            trip = self._trip(loop)
        except _Endless:  # an inner loop, started from beyond the end
            trip = None
        if (
            trip
            and np.array_equal(trip.returning, last.returning)
            and _same(trip.growth, last.growth)
            and not any((gap * last.gaps.get(test, 0) < 0).any() for test, gap in trip.gaps.items())
        ):
            return trip
        threads.registers, self.waiting = registers, waiting
        return None

    def _loop(self, loop: int) -> None:
        visits, done, walked = self.visits, 0, 0
        last, steady, even, room = None, False, True, MOST_TRIPS
        while loop in self.waiting:
            # Uneven trips are sampled more closely, and at odd distances, so as to miss no period.
            leap = min(room // 2, 3 * done if even else done // 8) & ~1
            leap = leap if steady and done >= FIRST_TRIPS else 0
            trip = self._leap(loop, last, leap) if leap else self._trip(loop)
            self.visits, walked = visits, walked + 1
            if walked > MOST_WALKED or done > MOST_TRIPS // 2:
                raise _Endless(loop)
            if trip is None:
                room = leap
                continue
            same_threads = last is not None and np.array_equal(trip.returning, last.returning)
            if same_threads and done > 1:
                even = even and _same(trip.visits, last.visits)
            self.uneven |= bool(leap) and not even
            steady = same_threads and _same(trip.growth, last.growth)
            for start, count in trip.visits.items():
                visits[start] = visits.get(start, 0) + count * (leap + 1)
            last, done, room = trip, done + leap + 1, room - leap - 1
            if room < 0:  # past what stopped the leaps
                room = MOST_TRIPS
