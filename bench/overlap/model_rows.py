"""The rows of `--model`, each beside its target."""

from collections.abc import Iterator

from bench.overlap import rows
from bench.overlap.model_timing import OURS, THEIRS
from bench.overlap.rows import row
from bench.overlap.timing import hidden_shares
from bench.record import Json

HIDDEN, OVER_DIFFUSERS, SAVED = 0.85, {"wan": 1.15}, 1.25
# Both send each block's q, k, v and output. With far fewer bytes, some have gone round the link.
LEAST_BYTES = 0.8


def of_race(model: str, which: str, race: Json) -> Iterator[Json]:
    title, contenders = f"{model} model, {which}", race["contenders"]
    yield from rows.of_link(f"{title}, one attention layer", race)
    yield from rows.of_times(title, race)
    for name, least in ((OURS, HIDDEN), (THEIRS, None)):
        if "transfer" in contenders[name] and contenders[name]["bytes"]:
            yield row(f"{title}, {name}, hidden", hidden_shares(contenders[name]), "share", least)
    ours, theirs = contenders[OURS], contenders[THEIRS]
    if "reason" in ours or "reason" in theirs:
        return
    speed = f"{title}, speed of {OURS} over {THEIRS}"
    if race["rate"]:
        what = f"{title}, bytes of {THEIRS} on the link, over those of {OURS}"
        yield row(what, [theirs["bytes"] / ours["bytes"]], "ratio", LEAST_BYTES)
        yield row(f"{speed}, on the free link", rows.speeds(ours["free"], theirs["free"]), "ratio")
    yield row(speed, rows.speeds(ours["slow"], theirs["slow"]), "ratio", OVER_DIFFUSERS.get(model))


def of_saved(model: str, saved: Json, ranks: int) -> Iterator[Json]:
    title = f"{model} model, saved inside the blocks by a rank, over 1/{ranks} of one device's"
    for key, label in (("stock", "in diffusers"), ("converted", "after convert")):
        yield row(f"{title} {label}", [ranks * saved["rank"] / saved[key]], "ratio", most=SAVED)
