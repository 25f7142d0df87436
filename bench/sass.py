"""Parses nvdisasm's listing of an sm_90 kernel into instructions and a control-flow graph.

A set of registers is an int with one bit for each: see `registers`.
"""

import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_BIT = {"R": 0, "UR": 256, "P": 320, "UP": 328}
REGISTER = re.compile(r"\b(U?[RP])(\d+)(\.64)?")  # RZ, URZ, PT and UPT are constants
PREDICATE = re.compile(r"U?P[\dT]")
LINE = re.compile(r"^(\S+):|^\s*/\*([0-9a-f]+)\*/\s+(?:@(\S+)\s+)?(.*?)\s*;", re.MULTILINE)
LABEL = re.compile(r"(?<=`\()[^)]+|\.L_\w+")

JUMPS = ("BRA", "BRX", "BRXU", "JMP", "JMX", "JMXU", "CALL")
ENDS = ("EXIT", "RET", "KILL")
WITHOUT_RESULT = (*JUMPS, *ENDS, "BAR", "NANOSLEEP", "WARPSYNC")
PREDICATE_THEN_REGISTER = ("ATOM", "ELECT", "LOP3", "MATCH", "R2UR", "SHFL", "ULOP3")
DOUBLES = ("DADD", "DFMA", "DMUL")
TYPES_OF_64_BITS = {"F64", "S64", "U64"}


class Instruction(NamedTuple):
    address: int
    guard: str  # such as "P0" or "!UP1"; empty if the instruction always runs
    text: str
    name: str  # the opcode without its modifiers
    operands: tuple[str, ...]
    writes: int
    reads: int  # of an HGMMA, A in registers and the descriptors, but not the accumulator

    def __str__(self) -> str:
        return f"{self.text} at {self.address:#x}"


@dataclass(eq=False)
class Block:
    """Instructions that run one after another."""

    instructions: list[Instruction] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list, repr=False)


def registers(operand: str, width: int = 1) -> int:
    """Those that `operand` names. A value of `width` words lies in consecutive registers."""
    found = 0
    for kind, number, pair in REGISTER.findall(operand):
        words = 1 if kind.endswith("P") else 2 if pair else width
        found |= ((1 << words) - 1) << (FIRST_BIT[kind] + int(number))
    return found


GENERAL, UNIFORM = registers("R0", 256), registers("UR0", 64)


def lowest(found: int) -> str:
    """The name of the first register of a set."""
    bit = (found & -found).bit_length() - 1
    return next(
        f"{kind}{bit - first}" for kind, first in reversed(FIRST_BIT.items()) if bit >= first
    )


def parse(listing: str) -> list[Block]:
    """The kernel's basic blocks, in the order of the listing. The first is its entry.

    A call leads both to its subroutine and to the next instruction, and a return leads nowhere, so
    that no path enters a subroutine from one call and leaves it for another.
    """
    blocks, labelled = [Block()], {}
    for label, address, guard, text in LINE.findall(listing):
        if label:
            if blocks[-1].instructions:
                blocks.append(Block())
            labelled[label] = blocks[-1]
        elif guard not in ("!PT", "!UPT"):
            guard = "" if guard in ("PT", "UPT") else guard
            instruction = Instruction(int(address, 16), guard, text, *_decode(text))
            blocks[-1].instructions.append(instruction)
            if instruction.name in JUMPS + ENDS:
                blocks.append(Block())
    if not blocks[0].instructions:
        raise ValueError("the listing has no instructions")
    for block, following in itertools.pairwise(blocks):
        last = block.instructions[-1]
        if last.name in JUMPS:
            targets = LABEL.findall(last.text)
            if not targets:
                raise ValueError(f"the listing does not say where {last} goes")
            # A call may leave the kernel, as that of a failed assertion does.
            inside = [target for target in targets if last.name != "CALL" or target in labelled]
            block.successors += [labelled[target] for target in inside]
        conditional = last.guard or (last.name == "BRA" and len(last.operands) > 1)
        if conditional or last.name == "CALL" or last.name not in JUMPS + ENDS:
            block.successors.append(following)
    return blocks


@functools.lru_cache(maxsize=1 << 14)
def _decode(text: str) -> tuple[str, tuple[str, ...], int, int]:
    """An instruction's name and operands, and the registers that it writes and reads."""
    opcode, _, rest = text.partition(" ")
    name, *modifiers = opcode.split(".")
    operands = tuple(operand.strip() for operand in rest.split(",")) if rest else ()
    if name.endswith("GMMA"):
        return name, operands, *_matrix_operands(modifiers, operands)
    results, width = _result_count(name, operands), _result_width(name, modifiers)
    writes = reads = 0
    for operand in operands[:results]:
        writes |= registers(operand, width)
    for index, operand in enumerate(operands[results:]):
        if name in ("IMAD", "UIMAD"):  # 32 bits times 32 bits, plus 64
            wide = index == 2 and ("WIDE" in modifiers or "HI" in modifiers)
        else:
            wide = "[" not in operand and ("64" in modifiers or name in DOUBLES)
        reads |= registers(operand, 2 if wide else 1)
    return name, operands, writes, reads


def _matrix_operands(modifiers: list[str], operands: tuple[str, ...]) -> tuple[int, int]:
    """Of `HGMMA.64xNxK.F32 accumulator, [A in registers,] gdesc[URn], ...`.

    URn and the next register describe A, if it is in shared memory. The two after them describe B.
    """
    columns = int(modifiers[0].split("x")[1])
    accumulator = registers(operands[0], columns // (4 if modifiers[1] == "F16" else 2))
    if operands[1].startswith("gdesc"):
        return accumulator, registers(operands[1], 4)
    return accumulator, registers(operands[1], 4) | registers(operands[2], 2) << 2


def _result_count(name: str, operands: tuple[str, ...]) -> int:
    """How many of the leading operands are written."""
    if name in WITHOUT_RESULT or not operands or "[" in operands[0]:
        return 0
    if name.startswith("VOTE"):
        return len(operands) - 1
    predicates = [bool(PREDICATE.fullmatch(operand)) for operand in operands] + [False] * 2
    if predicates[0]:
        return 2 if predicates[1] or name.startswith(PREDICATE_THEN_REGISTER) else 1
    return predicates.index(False, 1)  # a register, and its carries


def _result_width(name: str, modifiers: list[str]) -> int:
    """In registers."""
    if name == "LDSM":
        return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    if name in ("HMMA", "IMMA", "DMMA"):
        return 2 if modifiers[1:2] == ["F16"] else 4
    if name == "CS2R":
        return 1 if "32" in modifiers else 2
    if name in ("F2F", "I2F", "FRND"):  # the result's type comes first
        return 2 if modifiers[:1] == ["F64"] else 1
    if name == "F2I":
        return 2 if "S64" in modifiers or "U64" in modifiers else 1
    if "128" in modifiers:
        return 4
    atomic = name.startswith("ATOM") and not TYPES_OF_64_BITS.isdisjoint(modifiers)
    return 2 if atomic or name in DOUBLES or "64" in modifiers or "WIDE" in modifiers else 1
