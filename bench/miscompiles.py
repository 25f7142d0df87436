"""Scans sm_90 machine code for two ways in which ptxas 12.8 and 12.9 miscompile wgmma.

ptxas may drop the instruction that sets a part of a matrix descriptor. Or it may reuse the
registers of an A operand while the HGMMA, which runs asynchronously, still reads them. Triton 3.6
can cause the latter by itself, when a loop waits for too few HGMMAs.

Both scans follow every path through the control-flow graph. They do not know which branch
conditions go together, and they follow no value through memory.
"""

from collections.abc import Callable
from typing import TypeVar

from bench.sass import GENERAL, UNIFORM, Block, Instruction, lowest, registers

# Unfinished HGMMAs, each with the number of groups that were committed since it began, its own too.
InFlight = frozenset[tuple[Instruction, int]]
OLDEST = 8  # a wait leaves at most 7 groups pending, so greater ages need not be told apart

State = TypeVar("State", int, InFlight)
Findings = dict[int, str]  # by address


def unwritten_descriptors(blocks: list[Block]) -> list[str]:
    """The HGMMAs whose descriptor depends on a uniform register that some path never wrote."""
    return _scan(blocks, UNIFORM, _follow_unwritten)


def overwritten_operands(blocks: list[Block]) -> list[str]:
    """The instructions that write to the accumulator or the A operand of an unfinished HGMMA."""
    nothing: InFlight = frozenset()
    return _scan(blocks, nothing, _follow_in_flight)


def _scan(
    blocks: list[Block], entry: State, follow: Callable[[Block, State, Findings], State]
) -> list[str]:
    """Carry a state through the blocks, uniting it where paths meet, until it stops growing."""
    findings: Findings = {}
    before, pending = {blocks[0]: entry}, {blocks[0]}
    while pending:
        for block in blocks:
            if block not in pending:
                continue
            pending.remove(block)
            after = follow(block, before[block], findings)
            for successor in block.successors:
                united = before.get(successor, after) | after
                if united != before.get(successor):
                    before[successor] = united
                    pending.add(successor)
    return [findings[address] for address in sorted(findings)]


def _follow_unwritten(block: Block, garbage: int, findings: Findings) -> int:
    """`garbage` is the registers that may be unwritten, or computed from one that was."""
    sound_under: dict[str, int] = {}  # by guard: registers that are sound whenever it holds
    for instruction in block.instructions:
        guard, writes = instruction.guard, instruction.writes
        bad = instruction.reads & garbage & ~sound_under.get(guard, 0)
        if instruction.name.endswith("GMMA"):
            if bad & UNIFORM:
                findings[instruction.address] = f"{lowest(bad & UNIFORM)} of {instruction}"
            bad = 0
        if bad:
            garbage |= writes
        elif guard:
            opposite = guard[1:] if guard.startswith("!") else f"!{guard}"
            sound_under[guard] = sound_under.get(guard, 0) | writes
            garbage &= ~(writes & sound_under.get(opposite, 0))
        else:
            garbage &= ~writes
        if sound_under:
            sound_under = {
                other: sound & ~writes if bad else sound
                for other, sound in sound_under.items()
                if not registers(other) & writes
            }
    return garbage


def _follow_in_flight(block: Block, in_flight: InFlight, findings: Findings) -> InFlight:
    owned = _owned(in_flight)
    for instruction in block.instructions:
        if instruction.writes & owned:
            for owner, _ in sorted(in_flight):
                clash = instruction.writes & (owner.writes | owner.reads & GENERAL)
                chained = instruction.name == owner.name and instruction.writes == owner.writes
                if clash and not chained:
                    findings[instruction.address] = (
                        f"{instruction} writes {lowest(clash)} of {owner}"
                    )
                    break
        if instruction.name.endswith("GMMA"):
            after = in_flight | {(instruction, 0)}
            if instruction.operands[-1] == "gsb0":  # commits the group
                after = frozenset((owner, min(age + 1, OLDEST)) for owner, age in after)
        elif instruction.text.startswith("WARPGROUP.DEPBAR"):
            left_pending = int(instruction.operands[-1], 16)
            after = frozenset((owner, age) for owner, age in in_flight if age <= left_pending)
        else:
            continue
        in_flight = in_flight | after if instruction.guard else after
        owned = _owned(in_flight)
    return in_flight


def _owned(in_flight: InFlight) -> int:
    owned = 0
    for owner, _ in in_flight:
        owned |= owner.writes | owner.reads & GENERAL
    return owned
