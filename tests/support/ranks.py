"""Pools of gloo ranks, reused between tests. With a GPU, the ranks share it."""

import datetime
import multiprocessing
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.support import ON_GPU, environment

TIMEOUT = 900
# A process that has looked for a GPU cannot be forked.
_context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
_context.set_forkserver_preload(["tests.support", "torch._dynamo", "seqfuse"])
_pools = {}


class Pool:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, f"file://{self.folder.name}/store")
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def run(self, function, arguments):
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, TIMEOUT)
            assert ready, f"{len(waiting)} ranks hang"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert failure is None, f"on rank {self.pipes.index(pipe)}:\n{failure}"
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def on_ranks(size, function, *arguments):
    """Call a module-level `function` on `size` equally seeded ranks; returns their results."""
    if size not in _pools:
        _pools[size] = Pool(size)
    try:
        return _pools[size].run(function, arguments)
    except BaseException:
        _pools.pop(size).close()  # the other ranks may be stuck in a collective
        raise


def close():
    while _pools:
        _pools.popitem()[1].close()


def _serve(pipe, rank, size, store):
    environment.configure()
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store, timeout, world_size=size, rank=rank)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        environment.forget_calls()
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(limit=-12), None))
