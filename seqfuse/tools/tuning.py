"""Tunes the attention calls that a model makes, on stand-ins with random values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from seqfuse.kernels.runtime import tuning_file
from seqfuse.kernels.runtime.estimate import Work
from seqfuse.kernels.runtime.tuning_file import Layer, Tuned
from seqfuse.layout.spec import part
from seqfuse.ops import attention_op, block_op, strategies
from seqfuse.ops.backends import selection
from seqfuse.ops.call import Call
from seqfuse.ops.options import LEARNED, Options, tensors_of, with_tensors
from seqfuse.tools.accuracy import Results, evaluate, worst_error

if TYPE_CHECKING:
    from seqfuse.kernels.runtime.autotune import Attempt, Timer

# A candidate replaces the default only if it is faster by more than timings scatter.
MARGIN = 0.98
NORMS = "q_norm", "k_norm", "q_norm_bias", "k_norm_bias"
HEAD_AXES = {"bias": 1, "indices": 1, "counts": 1, "relative_bias": 0}


@dataclass
class Replica:
    """One call's work on this device. Of a sharded call, a rank's share of heads or windows."""

    layer: Layer
    like: Tensor  # empty, with the dtype and device
    shapes: dict[str, tuple[int, ...]]
    options: Options
    work: Work | None
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, like: Tensor, seen: Call, options: Options) -> "Replica":
        shapes, (heads, all_key_heads, head_dim) = seen.shapes, seen.shapes.head_layout
        grid, key_grid, ranks = seen.grid.shape, seen.key_grid.shape, max(1, len(seen.grid.shards))
        if seen.plan is not None and seen.plan.keeps_heads_together:
            flat = options.grid is not None
            if options.window is not None and not (flat or options.masks_a_window):
                grid = key_grid = _fewer_windows(grid, options.window, ranks)
            ranks = 1
        queries, keys = (shapes.samples, *grid), (shapes.samples, *key_grid)
        if seen.layer.projections:
            width, inner, rows = like.shape[-1], heads * head_dim, sum(shapes.head_layout.widths)
            sizes = {"x": (*queries, width), "qkv_weight": (rows, width), "qkv_bias": (rows,)}
            sizes |= {"out_weight": (width, inner), "out_bias": (width,)}
        else:
            across = options.across_heads(head_dim)  # such a norm needs all of them
            key_heads = all_key_heads if across else math.ceil(all_key_heads / ranks)
            heads = heads // all_key_heads * key_heads
            keys = (1 if options.packed else shapes.samples, *keys[1:], key_heads, head_dim)
            sizes = {"q": (*queries, heads, head_dim), "k": keys, "v": keys}
        options = with_tensors(
            options, [t if t is None else t.detach() for t in tensors_of(options)]
        )
        if options.cos is not None and options.sin is not None and options.cos.dim() > 1:
            index = [*map(slice, (*queries, heads)), slice(None)][-options.cos.dim() :]
            cos, sin = options.cos[tuple(index)], options.sin[tuple(index)]
            options = options._replace(cos=cos, sin=sin)
        alone: Any = {name: None for name in LEARNED if name.startswith("context_")}
        for name, dim in HEAD_AXES.items():
            if (tensor := getattr(options, name)) is not None and tensor.dim() > 1:
                alone[name] = part(tensor, dim, slice(heads))
        alone |= {"front": 0, "back": 0} if options.grid is None else {}
        options = options._replace(
            heads=heads, group=None, shard_sizes=None, joint=False, cache=None, **alone
        )
        return cls(seen.layer, like.detach().new_empty(0), sizes, options, seen.work)

    def fill(self) -> None:
        generator = torch.Generator(self.like.device).manual_seed(0)
        for name, shape in self.shapes.items():
            values = torch.randn(shape, generator=generator, device=self.like.device)
            size = shape[-1] ** -0.5 if name.endswith("weight") else 1
            self.tensors[name] = (values * size).to(self.like.dtype)
        norms = {name: getattr(self.options, name) for name in NORMS}
        self.tensors |= {name: weight for name, weight in norms.items() if weight is not None}

    def forward(self, backend: str, **tensors: Tensor) -> Any:
        norms: Any = {name: tensors.pop(name) for name in NORMS if name in tensors}
        op = block_op.OP if self.layer.projections else attention_op.OP
        options = self.options._replace(backend=backend, **norms)
        outputs = op(tuple(tensors.values()), options)
        return outputs[:2] if options.return_lse else outputs[:1]

    def results(self, backend: str, dtype: torch.dtype | None = None) -> Results:
        if self.layer.training:
            return evaluate(lambda **given: self.forward(backend, **given), self.tensors, dtype)
        given = {name: t.to(dtype or t.dtype) for name, t in self.tensors.items()}
        return {f"output {i}": output for i, output in enumerate(self.forward(backend, **given))}

    def step(self, backend: str) -> Callable[[], None]:
        """What is timed: forward, and backward if the call was made in training."""
        leaves = {
            n: t.detach().requires_grad_(self.layer.training) for n, t in self.tensors.items()
        }

        def run() -> None:
            outputs = self.forward(backend, **leaves)
            if self.layer.training:
                torch.autograd.grad(outputs, list(leaves.values()), [t.detach() for t in outputs])

        return run


def _fewer_windows(grid: tuple[int, ...], window: Sequence[int], ranks: int) -> tuple[int, ...]:
    """The grid with one rank's share of the windows along the axis that has most."""
    counts = [
        1 if size == -1 else math.ceil(n / size) for n, size in zip(grid, window, strict=True)
    ]
    axis = counts.index(max(counts))
    length = math.ceil(counts[axis] / ranks) * window[axis] if counts[axis] > 1 else grid[axis]
    return (*grid[:axis], min(length, grid[axis]), *grid[axis + 1 :])


def tune(
    step: Callable[[], object],
    *,
    report: Callable[[str], object] = print,
    timer: "Timer | None" = None,
) -> Tuned:
    """Time tiles and backends for the attention that `step` runs, and save the winners.

    `step` is called once, and should run the model as it will be run: with gradients enabled, if
    backward is to be tuned too. Tuning itself uses random stand-ins and communicates nothing, so
    it changes no parameter, gradient or random state. A candidate whose numbers are wrong is
    discarded. Later calls, in this process and in others, use the winners.

    Args:
        report: gets a line for each result.
        timer: gives the milliseconds that a function takes; CUDA events by default.
    """
    path = tuning_file.location()
    if path is None:
        raise ValueError("SEQFUSE_TUNING_FILE is empty or unusable, so there is nowhere to save")
    replicas = replicas_of(step)
    if not replicas:
        raise ValueError("step made no call of seqfuse's attention, so there is nothing to tune")
    if timer is None and not all(replica.like.is_cuda for replica in replicas):
        raise RuntimeError(
            "tuning needs tensors on a GPU: interpreted kernels say nothing of speed"
        )

    winners = Tuned()
    while replicas:
        replica = replicas.pop(0)  # so that its tensors are freed before the next one's are made
        tune_replica(replica, winners, report, timer)
        tuning_file.save(path, replica.like.device, winners)
    report(f"Saved to {path}")
    return winners


def replicas_of(step: Callable[[], object]) -> list[Replica]:
    """A replica for each kind of attention call that `step` makes."""
    replicas: dict[Layer, Replica] = {}

    def observe(like: Tensor, seen: Call, options: Options) -> None:
        if seen.layer not in replicas and seen.shapes.samples * seen.grid.tokens:
            replicas[seen.layer] = Replica.of(like, seen, options)

    with strategies.observed(observe):
        step()
    return list(replicas.values())


def tune_replica(
    replica: Replica,
    winners: Tuned,
    report: Callable[[str], object],
    timer: "Timer | None",
    attempt: "Attempt" = lambda _: None,
) -> None:
    """Add the replica's backend to `winners`, and the tiles that are not among them yet."""
    from seqfuse.kernels.runtime import autotune, launch, tiles

    timer, like, layer = timer or autotune.gpu_timer, replica.like, replica.layer
    finer = torch.float64 if like.itemsize >= 4 else torch.float32
    report(str(layer))

    def is_right(backend: str) -> bool:
        return worst_error(replica.results(backend), plain, truth, like.dtype).share <= 1

    def is_right_on(chosen: dict[tiles.Problem, tiles.Tile], backend: str) -> bool:
        with launch.using(autotune.Trial(chosen)):
            return is_right(backend)

    def choose_tiles(backend: str, problems: Sequence[tiles.Problem]) -> None:
        for problem in problems:
            if problem not in winners.tiles:
                outcome = autotune.time_tiles(problem, partial(is_right, backend), timer, attempt)
                for tile, reason in outcome.discarded.items():
                    report(f"  {problem.kernel}: discarded {tile}: {reason}")
                if outcome.milliseconds:
                    default = tiles.default_tile(problem)
                    winners.tiles[problem] = _best(
                        problem.kernel, outcome.milliseconds, default, report
                    )

    def time_backend(backend: str) -> float | str:
        """Milliseconds on its best tiles, or why it is discarded."""
        name = f"{backend} on {layer}"
        if fault := attempt(name):
            return fault
        problems = autotune.problems_of(replica.step(backend))
        choose_tiles(backend, problems)
        if attempt(f"{name}, tuned") or not is_right_on(winners.tiles, backend):
            attempt(name)
            if not is_right_on({}, backend):
                return "wrong numbers"
            # Training and inference share tiles, but not machine code.
            report(f"  {backend}: fails on the tuned tiles, so it keeps the defaults")
            winners.tiles |= {problem: tiles.default_tile(problem) for problem in problems}
        attempt(name)
        with launch.using(autotune.Trial(winners.tiles)):
            return timer(replica.step(backend))

    with torch.enable_grad(), torch.cuda.device(like.device.index if like.is_cuda else -1):
        replica.fill()
        plain, truth = replica.results("torch"), replica.results("torch", finer)
        times = {}
        for backend in selection.usable(like, layer):
            outcome = time_backend(backend)
            if isinstance(outcome, str):
                report(f"  backend: discarded {backend}: {outcome}")
            else:
                times[backend] = outcome
    default = selection.default_backend(like, layer, replica.work)
    winners.backends[layer] = _best("backend", times, default, report)


def _best(name: str, times: dict[Any, float], default: Any, report: Callable[[str], object]) -> Any:
    best = min(times, key=lambda option: times[option] * (MARGIN if option == default else 1))
    against = f"{times[default]:.3f} ms" if default in times else "discarded"
    report(f"  {name}: {best}, {times[best]:.3f} ms (default: {against})")
    return best
