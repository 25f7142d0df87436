"""Random networks, called in random ways on random shards, against the formula on one device."""
