"""What sm_90's integer, predicate and uniform instructions compute, for many threads at once.

A value is an int64 array with an entry per thread, or one number for all: 32 unsigned bits, 0 or 1
for a predicate, or UNKNOWN. Whatever an instruction that is not listed here writes is UNKNOWN, so
loaded data is. The few floating-point ones are those with which the compiler divides integers.
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Value = Any
UNKNOWN, WORD = np.int64(-1), 0xFFFFFFFF
PREDICATE = re.compile(r"!?U?P[0-6T]$")
REGISTER = re.compile(r"(?<![\w.])(U?R\d+|U?P[0-6])\b")
CONSTANT = re.compile(r"c\[0x(\w+)\]\[(?:(U?R\w+)\+?)?(-?0x\w+)?\]")
SPILL = re.compile(r"\[R1(?:\+0x(\w+))?\]")
ALIASES = {"S2UR": "MOV", "S2R": "MOV", "R2UR": "MOV", "CS2R": "MOV", "LDC": "MOV"}
ALIASES |= {"VIMNMX": "IMNMX", "VIADD": "IADD3", "VOTEU": "VOTE", "P2UR": "P2R", "R2UP": "R2P"}
COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ["lt", "le", "gt", "ge", "eq", "ne"]
}


class Threads:
    """The registers of the threads that are walked: 32 for each warp."""

    def __init__(self, registers: dict[str, Value], banks: dict[int, bytes]) -> None:
        self.registers, self.banks = registers, banks
        self.constants: dict[str, Value] = {}  # those at fixed places, once read
        self.active = np.ones(len(registers["SR_LANEID"]), bool)
        self.gaps: dict[Instruction, Value] = {}  # between the sides of each test for equality

    def read(self, operand: str) -> Value:
        """A negated value is 2³² − x, as that gives a sum its carry."""
        if (fixed := _literal(operand)) is not None:
            return fixed
        if (held := self.registers.get(operand)) is not None:
            return held
        if operand[0] in "-~!":
            value = self.read(operand[1:])
            return np.where(
                value < 0, value, {"-": WORD + 1, "~": WORD, "!": 1}[operand[0]] - value
            )
        if operand not in self.constants and (found := CONSTANT.match(operand)):
            bank, indexed_by, offset = found.groups()
            index = self.read(indexed_by or "RZ")
            data = np.frombuffer(self.banks.get(int(bank, 16), b"") + bytes(4), np.uint8)
            at = (index + int(offset or "0", 16)) & WORD
            word = sum(data.take(at + i, mode="clip").astype(np.int64) << 8 * i for i in range(4))
            word = np.where((index < 0) | (at >= len(data) - 4), UNKNOWN, word)
            return word if indexed_by else self.constants.setdefault(operand, word[()])
        return self.constants.get(operand, UNKNOWN)

    def execute(self, instruction: "Instruction", everyone: bool) -> None:
        results = instruction.results(self)
        guard = self.read(instruction.guard)
        for name, value in zip(instruction.outputs, results, strict=False):
            if instruction.guard != "PT":
                value = _select(guard, value, self.read(name))
            self.registers[name] = (
                value if everyone else np.where(self.active, value, self.read(name))
            )


@functools.cache
def _literal(operand: str) -> Value | None:
    if re.fullmatch(r"-?0x\w+", operand):
        return np.int64(int(operand, 16) & WORD)
    fixed = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1, "!PT": 0, "!UPT": 0}.get(operand)
    return None if fixed is None else np.int64(fixed)


def _words(operand: str, count: int) -> list[str]:
    """The operands that hold a wide value, lowest first."""
    higher = operand.replace("-", "~", 1) if operand[0] == "-" else operand
    if re.fullmatch(r"-?0x\w+", operand):
        return [hex(int(operand, 16) >> 32 * i & WORD) for i in range(count)]
    if found := CONSTANT.search(higher):
        start, offset = f"{higher[: found.start()]}c[0x{found[1]}][", int(found[3] or "0", 16)
        index = f"{found[2]}+" if found[2] else ""
        return [operand, *(f"{start}{index}{offset + 4 * i:#x}]" for i in range(1, count))]
    following = (re.sub(r"\d+", lambda n, i=i: str(int(n[0]) + i), higher) for i in range(1, count))
    return [operand, *following]


def signed(x: Value) -> Value:
    return x.astype(np.int32).astype(np.int64)


def _select(p: Value, a: Value, b: Value) -> Value:
    if p.min() >= 0:
        return np.where(p, a, b) if p.ndim else a if p else b
    return np.where(p > 0, a, np.where((p == 0) | (a == b), b, UNKNOWN))


def _table(table: int, a: Value, b: Value, c: Value) -> Value:
    rows = (row for row in range(8) if table >> row & 1)
    terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
    return functools.reduce(operator.or_, terms, np.int64(0))


def _logic(table: int, *predicates: Value) -> Value:
    """Known wherever the unknown predicates make no difference."""
    choices = [(p,) if np.min(p) >= 0 else (np.maximum(p, 0), np.abs(p)) for p in predicates]
    results = (table >> (4 * a + 2 * b + c) & 1 for a, b, c in itertools.product(*choices))
    return functools.reduce(lambda x, y: np.where(x == y, x, UNKNOWN), results)


def _as_float(bits: Value) -> Value:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _as_bits(number: Value) -> Value:
    return np.asarray(number, np.float32).view(np.uint32).astype(np.int64)


class Instruction:
    def __init__(self, text: str) -> None:
        guard, self.opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text).groups()
        self.guard, self.text = guard or "PT", text
        self.operands = [part for part in re.split(r"[, ]+", rest.replace(".reuse", "")) if part]
        self.name, *self.flags = self.opcode.split(".")
        plain = self.name.removeprefix("U")
        self.kind = ALIASES.get(plain, plain).lower()

    @functools.cached_property
    def _sides(self) -> tuple[list[str], list[str]]:
        """What it writes, a register before its predicates, and what it reads."""
        operands, flags = self.operands, self.flags
        if self.kind in ("stl", "ldl") and (slot := SPILL.search(self.text)):
            slots = [f"spill{int(slot[1] or '0', 16) + 4 * i}" for i in range(self._width())]
            held = _words(operands[self.kind == "stl"], len(slots))
            return (slots, held) if self.kind == "stl" else (held, slots)
        if self.kind in ("p2r", "r2p"):
            bits = [f"{self.name[0].strip('PR')}P{i}" for i in self._mask_bits()]
            packed = operands[1 + (self.kind == "p2r")].split(".")[0]
            return (bits, [packed]) if self.kind == "r2p" else (operands[:1], [packed, *bits])
        if not operands or not re.match(r"U?[RP](\d|[ZT]$)", operands[0]) or self.is_jump:
            return [], []
        count = 1 + sum(1 for _ in itertools.takewhile(PREDICATE.match, operands[1:3]))
        if PREDICATE.match(operands[0]):
            count = 2 if self.kind in ("lop3", "shfl", "atom", "atomg") else min(count, 2)
        if self.kind == "vote":
            count = len(operands) - 1
        written, read = sorted(operands[:count], key=lambda o: "P" in o), operands[count:]
        if "R" in written[0]:
            written[:1] = _words(written[0], self._width())
        if self.kind == "imad" and {"WIDE", "HI"} & {*flags}:
            read[2:3] = _words(read[2], 2)
        elif self.kind == "mov" or (self.kind == "i2f" and "U64" in flags):
            read = _words(read[0], 2 if "U64" in flags else self._width())
        return written, read

    def _mask_bits(self) -> list[int]:
        return [i for i in range(7) if int(self.operands[-1], 16) >> i & 1]

    def _width(self) -> int:
        flags = {*self.flags}
        if self.kind == "hgmma":
            return int(self.flags[0].split("x")[1]) // (2 if self.flags[1] == "F32" else 4)
        if flags & {"128", "4"} or (self.kind == "hmma" and self.flags[1] == "F32"):
            return 4
        wide = flags & {"64", "2", "WIDE"} or (self.kind == "f2i" and flags & {"U64", "S64"})
        return 2 if wide or (self.name == "CS2R" and "32" not in flags) else 1

    @property
    def is_jump(self) -> bool:
        return self.name in ("BRA", "BRX", "BRXU", "CALL", "RET", "EXIT", "BPT")

    @functools.cached_property
    def outputs(self) -> list[str]:
        return self._sides[0]

    @functools.cached_property
    def rule(self) -> Callable[..., Sequence[Value]] | None:
        modelled = {
            "mufu": "RCP" in self.flags,
            "hfma2": self.operands[1:3] == ["-RZ", "RZ"] and "R" not in "".join(self.operands[3:]),
            "ldl": SPILL.search(self.text),
            "stl": SPILL.search(self.text),
            "shfl": "IDX" in self.flags,
            "prmt": not self.flags,
            "i2f": "RP" in self.flags and "F64" not in self.flags,
            "f2i": "TRUNC" in self.flags and {"U32", "U64"} & {*self.flags},
        }
        return getattr(self, f"_{self.kind}", None) if modelled.get(self.kind, True) else None

    def needs(self) -> set[str]:
        read = self._sides[1] if self.rule else []
        spills = {name for name in read if name.startswith("spill")}
        return {*REGISTER.findall(" ".join([self.guard, *read])), *spills}

    def results(self, threads: Threads) -> Sequence[Value]:
        if self.rule is None:
            return [UNKNOWN] * len(self.outputs)
        values = [threads.read(operand) for operand in self._sides[1]]
        if self.kind in ("isetp", "plop3", "sel", "vote", "shfl", "hfma2"):
            return self.rule(threads, *values)  # which may know a result from some operands
        unknown = functools.reduce(operator.or_, values) < 0
        results = [result & WORD for result in self.rule(*values)]
        return [np.where(unknown, UNKNOWN, r) for r in results] if unknown.any() else results

    def _typed(self, x: Value) -> Value:
        return x & WORD if "U32" in self.flags else signed(x)

    def _mov(self, *words: Value) -> Sequence[Value]:
        for flag, bits in (("U8", 8), ("S8", 8), ("U16", 16), ("S16", 16)):
            if flag in self.flags:
                top = words[0] << 32 - bits & WORD
                return [(signed(top) if flag[0] == "S" else top) >> 32 - bits]
        return words

    _ldl = _stl = _mov

    def _hfma2(self, *_: Value) -> Sequence[Value]:
        halves = np.array([float(half) for half in self.operands[:2:-1]], np.float16)
        return [np.int64(halves.view(np.uint32)[0])]

    def _iadd3(self, *terms: Value) -> Sequence[Value]:
        total = sum(terms)
        return total, np.minimum(total >> 32, 1), total >> 33

    def _imad(self, a: Value, b: Value, low: Value, *rest: Value) -> Sequence[Value]:
        product = self._typed(a) * self._typed(b)
        if not {"WIDE", "HI"} & {*self.flags}:
            return [product + low + sum(rest)]
        low = low + (product & WORD) + sum(rest[1:])
        high = rest[0] + (product >> 32 & WORD) + (low >> 32)
        return (high, high >> 32) if "HI" in self.flags else (low, high, high >> 32)

    def _lea(self, a: Value, b: Value, *rest: Value) -> Sequence[Value]:
        if "HI" not in self.flags:
            shifted = a << rest[0] & WORD
            negated = self._sides[1][0][0] == "-"
            total = b + (np.where(shifted == 0, WORD + 1, shifted) if negated else shifted)
        else:
            high, shift, *carry = (signed(a) >> 32, *rest) if "SX32" in self.flags else rest
            total = ((high << 32 | a & WORD) >> 32 - shift & WORD) + b + sum(carry)
        return total, total >> 32

    def _shf(self, low: Value, shift: Value, high: Value) -> Sequence[Value]:
        bits = 64 if {"U64", "S64"} & {*self.flags} else 32
        shift = shift & bits - 1 if "W" in self.flags else np.minimum(shift, bits)
        both = high << 32 | low
        if "L" in self.flags:
            both = both << shift
        elif {"S32", "S64"} & {*self.flags}:
            both = both >> shift
        else:
            both = (both.astype(np.uint64) >> shift.astype(np.uint64)).astype(np.int64)
        return [both >> 32 if "HI" in self.flags else both]

    def _lop3(self, a: Value, b: Value, c: Value, table: Value, also: Value = 0) -> Sequence[Value]:
        bits = _table(int(table), a, b, c) & WORD
        return bits, (bits != 0) | also

    def _prmt(self, a: Value, picks: Value, b: Value) -> Sequence[Value]:
        def byte(pick: Value) -> Value:
            value = (b << 32 | a) >> 8 * (pick & 7) & 255
            return np.where(pick & 8, (value >> 7) * 255, value)

        return [sum(byte(picks >> 4 * i) << 8 * i for i in range(4))]

    def _imnmx(self, a: Value, b: Value, least: Value) -> Sequence[Value]:
        return [np.where((self._typed(a) < self._typed(b)) == least, a, b)]

    def _viaddmnmx(self, a: Value, b: Value, c: Value, least: Value) -> Sequence[Value]:
        return self._imnmx(a + b, c, least)

    def _iabs(self, a: Value) -> Sequence[Value]:
        return [np.abs(signed(a))]

    def _sgxt(self, a: Value, bits: Value) -> Sequence[Value]:
        return [self._typed(a << 32 - bits) >> 32 - bits]

    def _p2r(self, rest: Value, *predicates: Value) -> Sequence[Value]:
        shift = 8 * int(self.flags[0][1]) if self.flags else 0
        bits = sum(p << i for p, i in zip(predicates, self._mask_bits(), strict=True))
        return [rest & ~(int(self.operands[-1], 16) << shift) | bits << shift]

    def _r2p(self, packed: Value) -> Sequence[Value]:
        shift = 8 * int(self.operands[1].partition(".B")[2] or 0)
        return [packed >> shift + i & 1 for i in self._mask_bits()]

    def _i2f(self, low: Value, high: Value | None = None) -> Sequence[Value]:
        exact = self._typed(low) * 1.0 if high is None else high * 2.0**32 + low
        return [_as_bits(exact) + (np.float32(exact) < exact)]

    def _mufu(self, a: Value) -> Sequence[Value]:
        return [_as_bits(1 / _as_float(a))]

    def _f2i(self, a: Value) -> Sequence[Value]:
        most = 2.0**64 - 2048 if "U64" in self.flags else WORD
        whole = np.clip(np.nan_to_num(_as_float(a).astype(float)), 0, most).astype(np.uint64)
        return whole.astype(np.int64), whole.astype(np.int64) >> 32

    def _isetp(
        self, threads: Threads, a: Value, b: Value, other: Value, lower: Value | None = None
    ) -> Sequence[Value]:
        holds = COMPARISONS[self.flags[0]](self._typed(a), self._typed(b)).astype(np.int64)
        if lower is not None:
            holds = np.where(a == b, lower, holds)
        unknown = (a | b) < 0
        if self.flags[0] in ("EQ", "NE") and self not in threads.gaps:
            threads.gaps[self] = np.where(threads.active & ~unknown, signed(a - b), 0)
        holds = np.where(unknown, UNKNOWN, holds)
        if (
            "AND" in self.flags
            and self.operands[1][-1] == "T"
            and self.operands[4] in ("PT", "UPT")
        ):
            return [holds]
        tables = (0xC0, 0x0C) if "AND" in self.flags else (0xFC, 0xCF)
        return [
            _logic(t, holds, other, 0) for t in ((0x3C, 0xC3) if "XOR" in self.flags else tables)
        ]

    def _plop3(self, _: Threads, *values: Value) -> Sequence[Value]:
        return [_logic(int(table), *values[:3]) for table in values[3:]]

    def _sel(self, _: Threads, a: Value, b: Value, p: Value) -> Sequence[Value]:
        return [_select(p, a, b)]

    def _vote(self, threads: Threads, p: Value) -> Sequence[Value]:
        settles = int("ANY" in self.flags)  # one such vote settles the matter
        votes = np.where(threads.active, p, 1 - settles).reshape(-1, 32)
        verdict = np.where((votes < 0).any(1), UNKNOWN, 1 - settles)
        verdict = np.where((votes == settles).any(1), settles, verdict).repeat(32)
        return [UNKNOWN, verdict][-len(self.outputs) :]

    def _shfl(self, threads: Threads, a: Value, lane: Value, bounds: Value) -> Sequence[Value]:
        own, kept = np.arange(len(threads.active)), bounds >> 8 & 31
        fetched = np.broadcast_to(a, own.shape)[own & (~31 | kept) | lane & 31 & ~kept]
        return np.where((lane | bounds) < 0, UNKNOWN, fetched), UNKNOWN
