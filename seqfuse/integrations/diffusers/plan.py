"""What seqfuse has to know about one of diffusers' model classes. `models.py` lists them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from seqfuse.integrations.diffusers.per_token import PerToken
from seqfuse.integrations.inputs import Inputs
from seqfuse.layout.rope import Rope

Parts = dict[str, Any]  # what a model's forward is to find in place of its attributes


@dataclass(frozen=True, eq=False)
class Fusion:
    """Processors whose whole layer is one of ours.

    Args:
        processors: their class names.
        masks: turns the mask, x and the number of video tokens into arguments of `attention`.
        tables: turns the rotary tables, as the blocks get them, and the size of a head into a
            `Rope`. It may leave the text out.
        mask: the layer's argument that holds the mask.
        packs: whether they read `to_qkv` after `fuse_qkv_projections`.
        across_heads: whether they normalise all heads of a token together.
    """

    processors: tuple[str, ...]
    masks: Callable[[Tensor, Tensor, int], dict[str, Tensor]]
    tables: Callable[[Any, int], Rope] | None = None
    mask: str = "attention_mask"
    packs: bool = False
    across_heads: bool = False


@dataclass(frozen=True, eq=False)
class Blocks:
    """A list of a model's blocks. The first block that is given all tokens has them split.

    Args:
        name: of the list.
        attention: a block's self-attention layers. A block may lack all but the first.
        carrier: an argument that a block hands to those layers untouched, such as the rotary
            tables. `"kwargs.name"` is an entry of a dict.
        rope: if that argument has an entry for each token, its shape, as in `per_token.py`.
        per_token: the block's other such arguments.
        stream: the argument that holds the tokens.
        gathers: whether the model needs all tokens again after the last of these blocks.
        readers: layers whose keys are the tokens, and whose queries every rank holds, each with
            its own carrier.
        whole: whether the sequences of these blocks are whole on each rank.
        frames: whether the batch is made of frames, which a strategy may give to ranks whole.
        square_mask: whether the processor makes a mask over keys into one over queries too.
        skip_flag: an argument with which the processor may rightly leave attention out.
    """

    name: str
    attention: tuple[str, ...]
    carrier: str
    rope: PerToken | None = None
    fusion: Fusion | None = None
    per_token: Mapping[str, PerToken] = field(default_factory=dict)
    stream: str = "hidden_states"
    gathers: bool = False
    readers: Mapping[str, str] = field(default_factory=dict)
    whole: bool = False
    frames: bool = False
    square_mask: bool = False
    skip_flag: str | None = None

    def of(self, model: nn.Module) -> list[nn.Module]:
        """These blocks of `model`, with whatever wraps them."""
        return list(getattr(model, self.name))

    def inner(self, block: nn.Module) -> nn.Module:
        """The block itself, within a wrapper for checkpointing or compiling."""
        children = dict(block.named_children())
        if self.attention[0] in children:
            return block
        if len(children) != 1:
            raise TypeError(f"a {type(block).__name__} in {self.name} has no {self.attention[0]}")
        return self.inner(next(iter(children.values())))


@dataclass(frozen=True, eq=False)
class ModelPlan:
    """Where a model's tokens are split and gathered, and which layers attend over them.

    Args:
        blocks: in the order in which they run.
        grid: gives the tokens' grid from the model and its inputs; None if they have none.
        gather: the children whose results are gathered; `"name.*"` is each entry of a container.
            Without any, the last block's result is.
        per_token: the arguments that have an entry for each token, of the children that run after
            the blocks and, under `""`, of the model.
        text_first: whether text comes before the other tokens where they are joined.
        tokens: if the first block is given text with the tokens, counts those. Where it gives None,
            the text is split too.
        refuses: arguments of the model that must be None.
        adjust: called before each forward with the `Run` and the inputs, for what data cannot say.
            It returns further stand-ins.
    """

    blocks: tuple[Blocks, ...]
    grid: Callable[[Any, Inputs], tuple[int, ...]] | None
    gather: tuple[str, ...] = ("proj_out",)
    per_token: Mapping[str, Mapping[str, PerToken]] = field(default_factory=dict)
    text_first: bool = True
    tokens: Callable[[Any, Inputs], int | None] | None = None
    refuses: tuple[str, ...] = ()
    adjust: Callable[[Any, Inputs], Parts] | None = None
