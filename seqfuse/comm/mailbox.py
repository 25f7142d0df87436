"""An all-gather of short texts through a group's store, for groups that have no CPU backend."""

import torch.distributed as dist


class Mailbox:
    """One rank's end, for the life of one group. Every rank must make the same calls.

    An exchange is three requests to the store. It leaves one key per rank, until the next one.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store, self._rank, self._ranks = group.get_group_store(), group.rank(), group.size()
        # Groups that are split from one parent may share a name, and so their store. A group that
        # is made anew gets the name of the destroyed one, whose last keys must not be read again.
        members = f"seqfuse/{dist.get_global_rank(group, 0)}/{self._ranks}"
        self._prefix = f"{members}/{self._store.add(f'{members}/groups/{self._rank}', 1)}"
        self._round = 0

    def exchange(self, text: str) -> list[bytes]:
        """Every rank's text. Raises if one has not sent it within the store's timeout."""
        self._round += 1
        keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(self._ranks)]
        self._store.set(keys[self._rank], text)
        texts = self._store.multi_get(keys)
        if self._round > 1:  # every rank has begun this round, so all have read the last one
            self._store.delete_key(f"{self._prefix}/{self._round - 1}/{self._rank}")
        return texts
