"""The parser of machine code and the scans for miscompiles, on listings of a few lines."""

import pytest

from bench import miscompiles, sass

# Accumulates in R24 to R55. A is in R56 to R59, and UR6 and UR7 describe B.
MMA = "HGMMA.64x64x16.F32.BF16 R24, R56, gdesc[UR4].tnspB, R24"
COMMIT = f"{MMA}, gsb0"
OTHER = "HGMMA.64x16x16.F32.BF16 R64, R60, gdesc[UR4], R64, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x"


def parse(program):
    """Statements are separated by semicolons. The address of each is its index."""
    lines = [
        text if text.endswith(":") else f"  /*{index:04x}*/  {text} ;"
        for index, text in enumerate(f"{program}; EXIT".split("; "))
    ]
    return sass.parse("\n".join(lines))


@pytest.mark.parametrize(
    ("text", "writes", "reads"),
    [
        ("IADD3 R2, P0, P1, R4.reuse, -UR5, RZ", "R2 P0 P1", "R4 UR5"),
        ("UIADD3.X UR5, UR9, 0x40, URZ, UP0, !UPT", "UR5", "UR9 UP0"),
        ("UIADD3.64 UR6, UR8, 0x2, URZ", "UR6 UR7", "UR8 UR9"),
        ("IMAD.WIDE.U32 R2, R5, R7, R10", "R2 R3", "R5 R7 R10 R11"),
        ("SHF.L.U64.HI R2, R4, 0x1, R7", "R2", "R4 R7"),
        ("ULDC.64 UR4, c[0x0][0x210]", "UR4 UR5", ""),
        ("LDS.128 R4, [R2+UR8+0x40]", "R4 R5 R6 R7", "R2 UR8"),
        ("LDS.64 R4, [R2]", "R4 R5", "R2"),
        ("LDSM.16.MT88.4 R4, [R2]", "R4 R5 R6 R7", "R2"),
        ("LDSM.16.M88 R4, [R2]", "R4", "R2"),
        ("CS2R R4, SRZ", "R4 R5", ""),
        ("F2I.S64 R4, R2", "R4 R5", "R2"),
        ("STS [R2], R4", "", "R2 R4"),
        ("SHFL.BFLY PT, R4, R2, 0x2, 0x1f", "R4", "R2"),
        ("LOP3.LUT P0, R4, R2, 0x1, RZ, 0xc0, !PT", "P0 R4", "R2"),
        ("ISETP.GE.AND P0, PT, R2, RZ, P1", "P0", "R2 P1"),
        ("VOTEU.ANY UR4, UPT, P0", "UR4", "P0"),
        ("WARPSYNC R2", "", "R2"),
        ("HGMMA.64x8x16.F32 R4, gdesc[UR8], RZ, !UPT", "R4 R5 R6 R7", "UR8 UR9 UR10 UR11"),
        ("HGMMA.64x8x16.F16 R2, R4, gdesc[UR8], R2", "R2 R3", "R4 R5 R6 R7 UR10 UR11"),
    ],
)
def test_registers_written_and_read(text, writes, reads):
    instruction = parse(text)[0].instructions[0]
    assert instruction.writes == sass.registers(writes)
    assert instruction.reads == sass.registers(reads)


@pytest.mark.parametrize(
    ("program", "unwritten"),
    [
        (f"UMOV UR6, 0x1; {MMA}", None),
        (MMA, "UR6"),
        (f"UMOV UR6, 0x1; {MMA.replace('R56, ', '')}", "UR4"),
        (f"UIADD3 UR6, UR9, 0x2, URZ; {MMA}", "UR6"),
        (f"UIADD3 UR6, UR9, 0x2, URZ; UMOV UR6, 0x1; {MMA}", None),
        (f"UIADD3 UR8, UP0, UR9, 0x2, URZ; UIADD3.X UR6, URZ, 0x1, URZ, UP0, !UPT; {MMA}", "UR6"),
        (f"MOV R2, UR9; R2UR UR6, R2; {MMA}", "UR6"),
        (f"S2R R2, SR_TID.X; R2UR UR6, R2; {MMA}", None),
        # Branches
        (f"@P0 BRA `(.L_a); UMOV UR6, 0x1; .L_a:; {MMA}", "UR6"),
        (f"BRA.DIV UR7, `(.L_a); BRA `(.L_b); .L_a:; UMOV UR6, 0x1; .L_b:; {MMA}", "UR6"),
        (f"@P0 BRA `(.L_a); UMOV UR6, 0x1; BRA `(.L_b); .L_a:; UMOV UR6, 0x2; .L_b:; {MMA}", None),
        (f"@P0 BRA `(.L_a); EXIT; {MMA}; .L_a:", None),
        (f"@P0 EXIT; {MMA}", "UR6"),
        (f"CALL.REL.NOINC `($f); {MMA}; EXIT; $f:; RET.REL.NODEC R2 `(k)", "UR6"),
        # Loops: too late for the first turn, and spoilt for the second
        (f".L_a:; {MMA}; UMOV UR6, 0x1; @P0 BRA `(.L_a)", "UR6"),
        (f"UMOV UR6, 0x1; .L_a:; {MMA}; UMOV UR6, UR9; @P0 BRA `(.L_a)", "UR6"),
        (f"UMOV UR6, 0x1; .L_a:; {MMA}; UIADD3 UR6, UR6, 0x2, URZ; @P0 BRA `(.L_a)", None),
        # Guards
        (f"@UP0 UMOV UR6, 0x1; {MMA}", "UR6"),
        (f"@!UPT UMOV UR6, 0x1; {MMA}", "UR6"),
        (f"@UP0 UMOV UR6, 0x1; @UP0 {MMA}", None),
        (f"@UP0 UMOV UR6, 0x1; @!UP0 UMOV UR6, 0x2; {MMA}", None),
        (f"@P0 R2UR UR6, R2; ISETP.NE.AND P0, PT, R2, RZ, PT; @!P0 R2UR UR6, R3; {MMA}", "UR6"),
    ],
)
def test_unwritten_descriptors(program, unwritten):
    found = miscompiles.unwritten_descriptors(parse(f"UMOV UR7, 0x40; {program}"))
    assert [finding.split()[0] for finding in found] == ([unwritten] if unwritten else [])


@pytest.mark.parametrize(
    ("program", "overwritten"),
    [
        (f"{MMA}; {COMMIT}; {WAIT}0; MOV R24, RZ; MOV R56, RZ", None),
        (f"{COMMIT}; MOV R23, RZ; MOV R60, R56; UMOV UR6, 0x1; STS [R56], R57", None),
        (f"{COMMIT}; MOV R55, RZ", "R55"),
        (f"{COMMIT}; @P0 MOV R59, RZ", "R59"),
        (f"{OTHER}; LDSM.16.M88.4 R57, [R2]", "R60"),
        (f"{COMMIT}; HGMMA.64x16x16.F32.BF16 R48, gdesc[UR4], R48", "R48"),
        (f"{COMMIT}; HGMMA.64x16x16.F32.BF16 R56, gdesc[UR4], R56", "R56"),
        # A wait covers committed groups, all but the latest few.
        (f"{MMA}; {WAIT}0; MOV R56, RZ", "R56"),
        (f"{COMMIT}; {OTHER}; {WAIT}1; MOV R56, RZ", None),
        (f"{COMMIT}; {OTHER}; {WAIT}1; MOV R60, RZ", "R60"),
        (f"{MMA}; {OTHER}; {WAIT}1; MOV R56, RZ", "R56"),
        (f"{COMMIT}; HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0; {WAIT}1; MOV R56, RZ", None),
        # Guards and branches
        (f"{COMMIT}; @P0 {WAIT}0; MOV R56, RZ", "R56"),
        (f"{COMMIT}; @UP0 {OTHER}; {WAIT}1; MOV R56, RZ", "R56"),
        (f"{COMMIT}; @P0 BRA `(.L_a); {WAIT}0; .L_a:; MOV R56, RZ", "R56"),
        (f"{COMMIT}; CALL.REL.NOINC `($f); EXIT; $f:; MOV R56, RZ; RET.REL.NODEC R2 `(k)", "R56"),
        # Loops
        (f".L_a:; MOV R56, RZ; {COMMIT}; {WAIT}1; @P0 BRA `(.L_a)", "R56"),
        (
            f".L_a:; MOV R56, RZ; {COMMIT}; {WAIT}1; MOV R60, RZ; {OTHER}; {WAIT}1; BRA `(.L_a)",
            None,
        ),
        (f"{OTHER}; .L_a:; {COMMIT}; @P0 BRA `(.L_a); {WAIT}1; MOV R60, RZ", None),
    ],
)
def test_overwritten_operands(program, overwritten):
    found = miscompiles.overwritten_operands(parse(program))
    names = [finding.partition(" writes ")[2].split()[0] for finding in found]
    assert names == ([overwritten] if overwritten else [])


def test_a_listing_that_cannot_be_followed_is_refused():
    with pytest.raises(ValueError, match="no instructions"):
        sass.parse("nvdisasm fatal")
    with pytest.raises(ValueError, match="does not say where BRX"):
        parse("BRX R2 -0x10")
