"""The names in pickled Wan, CogVideoX and Latte models that have an `Adapter` in place of a plan.

Such a model gets its plan and diffusers' own processors on its first call.
"""

from typing import Any

FILES = ("wan", "cogvideox", "latte")  # where the pickles look for these names


class WanProcessor:
    pass


class CogVideoXProcessor:
    pass


class FusedCogVideoXProcessor:
    pass


def shard(*arguments: Any) -> dict[str, Any]:
    raise TypeError("this adapter is from a pickle: call parallelize on its model")
