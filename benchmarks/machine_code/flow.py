"""A kernel's blocks and loops, and the few of its instructions on which its branches depend."""

import functools
import itertools
import struct
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.machine_code.binary import Kernel
from benchmarks.machine_code.semantics import PREDICATE, REGISTER, Instruction


@dataclass
class Block:
    """Straight code. It is known by the number of its first instruction."""

    code: list[Instruction]
    following: int
    target: int | None = None  # of a direct jump
    conditions: list[str] = field(default_factory=list)  # the jump is made if all hold
    successors: list[int] = field(default_factory=list)
    needed: set[str] = field(default_factory=set)  # at its start, by some later branch
    steering: list[Instruction] = field(default_factory=list)  # what computes those

    @functools.cached_property
    def opcodes(self) -> Counter[str]:
        return Counter(instruction.opcode for instruction in self.code)


def _target(jump: Instruction) -> int | None:
    direct = jump.name == "BRA" or jump.opcode.startswith("CALL.REL")
    return int(jump.operands[-1], 16) // 16 if direct else None


class Flow:
    def __init__(self, kernel: Kernel) -> None:
        code = [Instruction(text) for text in kernel.listing()]
        jumps = {at: jump for at, jump in enumerate(code) if jump.is_jump}
        words = (word for (word,) in struct.iter_unpack("<I", kernel.jump_tables()))
        self.cases = [word // 16 for word in words if word % 16 == 0 and word < 16 * len(code)]
        # A call that is handed no address to return to is just a long jump.
        calls = [
            at
            for at, jump in jumps.items()
            if jump.opcode.startswith("CALL.REL")
            and any(i.operands[-1:] == [hex(16 * at + 16)] for i in code[max(0, at - 32) : at])
        ]
        self.returns = [at + 1 for at in calls]
        self.subroutines = min((_target(code[at]) for at in calls), default=len(code))
        targets = {_target(jump) or 0 for jump in jumps.values()}
        starts = sorted({0, len(code), *self.cases, *targets, *(at + 1 for at in jumps)})
        blocks = {a: self._block(code[a:b], b) for a, b in itertools.pairwise(starts)}
        self.blocks: dict[int, Block] = {}
        reached = [0]
        while reached:
            if (start := reached.pop()) not in self.blocks and start in blocks:
                self.blocks[start] = blocks[start]
                reached += blocks[start].successors
        self.blocks = dict(sorted(self.blocks.items()))
        self.loops = {  # from the first block to the last
            block.target: start
            for start, block in self.blocks.items()
            if block.code[-1].name == "BRA" and block.target is not None and block.target <= start
        }
        self._find_steering()

    def _block(self, code: list[Instruction], following: int) -> Block:
        block, last = Block(code, following), code[-1]
        # BRA.DIV leads to a slow form for warps that have come apart, and an outside call returns.
        if not last.is_jump or last.opcode.startswith(("BRA.DIV", "CALL.ABS")):
            block.conditions, block.successors = ["!PT"], [following]
            return block
        block.target = _target(last)
        block.conditions = [p for p in (last.guard, *last.operands) if PREDICATE.match(p)]
        indirect = {"RET": self.returns, "BRX": self.cases, "BRXU": self.cases}.get(last.name, [])
        block.successors = [*indirect] if block.target is None else [block.target]
        block.successors += [following] * (block.conditions != ["PT"])
        return block

    def _find_steering(self) -> None:
        changed = True
        while changed:
            changed = False
            for block in reversed(self.blocks.values()):
                later = (self.blocks[s].needed for s in block.successors if s in self.blocks)
                needed, block.steering = set().union(*later), []
                if block.code[-1].is_jump:
                    needed.update(REGISTER.findall(block.code[-1].text))
                for instruction in reversed(block.code):
                    if not needed.isdisjoint(instruction.outputs):
                        block.steering.append(instruction)
                        if instruction.guard == "PT":
                            needed.difference_update(instruction.outputs)
                        needed |= instruction.needs()
                block.steering.reverse()
                changed, block.needed = changed or needed != block.needed, needed

    def loop_around(self, start: int) -> int | None:
        return max((a for a, b in self.loops.items() if a <= start <= b), default=None)

    def is_inside(self, start: int | None, loop: int) -> bool:
        return start is not None and loop <= start <= self.loops[loop]
