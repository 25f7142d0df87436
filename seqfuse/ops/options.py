"""The table of a call's options, in the plain types that a `torch.library` op can take.

Each option is declared here once. The ops' schemas, the gradient slots, the digest that the ranks
compare and the features of a call all follow from its row.

Only append to the table, and give a new row a default: exported programs store the ops' arguments.
An op may have 64 arguments, of which the joint layer's operands and its ticket take 19.
"""

import operator
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from seqfuse.layout.patterns import Pattern, Sparse, Windows
from seqfuse.layout.qk_norm import Norms
from seqfuse.layout.sparse.boxes import Tiles
from seqfuse.layout.sparse.rules import name_in, rule_of
from seqfuse.layout.spec import GLOBAL_TOKENS, MASKED_WINDOW


class Option(NamedTuple):
    """What is declared about one field of `Options`."""

    schema: str  # its type in an op's schema
    feature: str = ""  # what a call uses once the value is not None, False or 0
    learned: bool = False  # whether it is a tensor that gets a gradient
    numbered: bool = False  # whether its effect depends on a token's place in the sequence
    for_backends: bool = True  # whether a backend must list the feature
    for_plans: bool = True  # whether a plan must; not if it acts on each score wherever that is
    compared: bool = True  # whether all ranks must pass the same value
    label: str = ""  # its name in the error that they do not, if it is not the field's


Ints = Sequence[int] | None
_REPLICATED = Option("SymInt", "replicated", for_backends=False, label="replicated")
_RELATIVE = Option("Tensor?", "relative_bias", learned=True, numbered=True)
_NORM = Option("Tensor?", "qk_norm", learned=True)


class Options(NamedTuple):
    q_norm: Annotated[Tensor | None, _NORM]
    k_norm: Annotated[Tensor | None, _NORM]
    bias: Annotated[Tensor | None, Option("Tensor?", "bias", learned=True, numbered=True)]
    cos: Annotated[Tensor | None, Option("Tensor?", "rope", label="rope")]
    sin: Annotated[Tensor | None, Option("Tensor?", compared=False)]  # it is like `cos`
    key_lengths: Annotated[Tensor | None, Option("Tensor?", "key_lengths", numbered=True)]
    seed: Annotated[Tensor | None, Option("Tensor?")]  # of dropout
    heads: Annotated[int, Option("int")]
    window: Annotated[Ints, Option("SymInt[]?", "window")]
    shift: Annotated[Ints, Option("SymInt[]?")]
    causal: Annotated[bool, Option("bool", "causal")]
    scale: Annotated[float | None, Option("float?")]
    norm_eps: Annotated[float, Option("float")]
    halves: Annotated[bool, Option("bool")]  # how RoPE pairs the channels
    # The samples' keys lie one after another in one sample of k and v.
    packed: Annotated[bool, Option("bool", "packed keys")]
    dropout_p: Annotated[float, Option("float", "dropout_p", numbered=True)]
    return_lse: Annotated[bool, Option("bool", "return_lse")]
    group: Annotated[str | None, Option("str?", compared=False)]  # None is one device
    dim: Annotated[int, Option("int")]
    strategy: Annotated[str, Option("str")]
    chunks: Annotated[int | None, Option("int?")]
    shard_sizes: Annotated[Ints, Option("SymInt[]?")]
    backend: Annotated[str, Option("str", compared=False)]
    save: Annotated[bool, Option("bool", compared=False)]  # whether backward may follow
    # The tokens that every rank holds before and after its shard.
    front: Annotated[int, _REPLICATED] = 0
    back: Annotated[int, _REPLICATED] = 0
    # `scale` on the CPU, in a graph that serves all its values.
    varying_scale: Annotated[Tensor | None, Option("Tensor?", compared=False)] = None
    # Why the projections run outside the op, for `explain`.
    unfused: Annotated[str | None, Option("str?", compared=False)] = None
    softcap: Annotated[float | None, Option("float?", "softcap", for_plans=False)] = None
    centred: Annotated[bool, Option("bool", label="the kind of qk_norm")] = False  # a layer norm
    q_norm_bias: Annotated[Tensor | None, _NORM] = None
    k_norm_bias: Annotated[Tensor | None, _NORM] = None
    # Whether the replicated tokens are a stream of their own, with the four tensors below.
    joint: Annotated[bool, Option("bool")] = False
    context_q_norm: Annotated[Tensor | None, _NORM] = None
    context_k_norm: Annotated[Tensor | None, _NORM] = None
    context_q_norm_bias: Annotated[Tensor | None, _NORM] = None
    context_k_norm_bias: Annotated[Tensor | None, _NORM] = None
    # A pattern, as `layout/sparse/rules.py` writes it. Its feature is its name.
    rule: Annotated[str | None, Option("str?", label="pattern")] = None
    indices: Annotated[Tensor | None, Option("Tensor?", label="the pattern's values")] = None
    counts: Annotated[Tensor | None, Option("Tensor?", label="the pattern's counts")] = None
    grid: Annotated[Ints, Option("SymInt[]?")] = None
    relative_bias: Annotated[Tensor | None, _RELATIVE] = None
    cache: Annotated[Tensor | None, Option("Tensor?", "cache")] = None  # a `KVCache.handle`

    def with_scale_read(self) -> "Options":
        """The same options, with `varying_scale` moved into `scale`."""
        if self.varying_scale is None:
            return self
        return self._replace(scale=self.varying_scale.item(), varying_scale=None)

    @property
    def replicated(self) -> tuple[int, int]:
        return self.front, self.back

    @property
    def norms(self) -> Norms:
        return Norms.of(self.q_norm, self.k_norm, self.q_norm_bias, self.k_norm_bias)

    @property
    def context_norms(self) -> Norms:
        weights = self.context_q_norm, self.context_k_norm
        return Norms.of(*weights, self.context_q_norm_bias, self.context_k_norm_bias)

    def across_heads(self, head_dim: int) -> bool:
        """Whether a norm needs all heads of a token at once."""
        return self.norms.across_heads(head_dim) or self.context_norms.across_heads(head_dim)

    @property
    def needs_lse(self) -> bool:
        return self.save or self.return_lse

    @property
    def may_stay(self) -> bool:
        """Whether the arguments alone show that no group crosses a shard, so no token need move."""
        if self.group is None:
            return True
        if self.window is None or self.grid is not None:
            return False
        return self.strategy in ("auto", "windows") and self.window[self.dim - 1] == 1

    @property
    def pattern(self) -> Pattern:
        window, shift, grid = (
            None if s is None else tuple(s) for s in (self.window, self.shift, self.grid)
        )
        if self.rule is None and not self.has_global_tokens:
            numbered = self.masks_a_window or self.relative_bias is not None
            return Windows(window, shift, self.causal, grid, numbered)
        rule = Tiles(window, shift) if self.rule is None else rule_of(self.rule)
        return Sparse(rule, grid, self.replicated, self.causal)

    @property
    def has_global_tokens(self) -> bool:
        """Whether the replicated tokens see more than the others do, or lack their bias."""
        local = self.rule, self.window, self.relative_bias
        return any(each is not None for each in local) and any(map(_is_set, self.replicated))

    @property
    def masks_a_window(self) -> bool:
        return self.window is not None and (self.bias is not None or self.key_lengths is not None)


TABLE: dict[str, Option] = {
    name: kind.__metadata__[0] for name, kind in Options.__annotations__.items()
}
TENSORS = tuple(name for name, option in TABLE.items() if option.schema == "Tensor?")
LEARNED = tuple(name for name, option in TABLE.items() if option.learned)
tensors_of = operator.attrgetter(*TENSORS)
learned_of = operator.attrgetter(*LEARNED)

# Features that no single option decides.
GROUPED_HEADS, LSE_GRADIENT = "grouped heads", "a gradient for the log-sum-exp"
NO_LSE = "a backend that gives no log-sum-exp"  # for plans
NUMBERED = frozenset(option.feature for option in TABLE.values() if option.numbered)
_NOT_FOR_BACKENDS = {option.feature for option in TABLE.values() if not option.for_backends}
_NOT_FOR_PLANS = {option.feature for option in TABLE.values() if not option.for_plans}


class Features(NamedTuple):
    """What a call uses. A backend or a plan that does not list one of them refuses the call."""

    of_backend: frozenset[str]
    of_plan: frozenset[str]


def features_of(options: Options, key_heads: int) -> Features:
    pairs = zip(TABLE.values(), options, strict=True)
    used = {option.feature for option, value in pairs if option.feature and _is_set(value)}
    used |= {GROUPED_HEADS} if key_heads != options.heads else set()
    used |= set() if options.rule is None else {name_in(options.rule)}
    used |= {GLOBAL_TOKENS} if options.has_global_tokens else set()
    used |= {MASKED_WINDOW} if options.masks_a_window else set()
    # Among ranks it always travels. On one device, only backward shows whether there is one.
    travels = options.group is not None and options.return_lse and options.save
    of_backend = used - _NOT_FOR_BACKENDS | ({LSE_GRADIENT} if travels else set())
    return Features(frozenset(of_backend), frozenset(used - _NOT_FOR_PLANS))


def needs_one_grid(options: Options, axes: int) -> str | None:
    """The argument that needs k to have the tokens of q, on a grid with so many `axes`, if any."""
    if options.rule is not None and not (axes == 1 and name_in(options.rule) == "Sliding"):
        return "pattern"
    names = "window", "cos", "grid", "relative_bias", "cache", "front", "back"
    for name in names:
        if _is_set(getattr(options, name)):
            return TABLE[name].label or name
    return None


def schema(defaults: bool) -> str:
    """The options as the arguments of an op."""
    given = Options._field_defaults if defaults else {}
    return ", ".join(
        f"{option.schema} {name}" + (f"={given[name]!r}" if name in given else "")
        for name, option in TABLE.items()
    )


def with_tensors(options: Options, tensors: Sequence[Tensor | None]) -> Options:
    """`options` with other values for its `TENSORS`."""
    values = list(options)
    for place, tensor in zip(_TENSOR_PLACES, tensors, strict=True):
        values[place] = tensor
    return Options._make(values)


def without_tensors(options: Options) -> Options:
    """What may be kept of `options` without keeping any tensor alive."""
    return with_tensors(options, _NO_TENSORS)


def _is_set(value: Any) -> bool:
    """A symbolic size counts as set, since asking would make the compiler specialise on it."""
    return value is not None and (not isinstance(value, (int, float)) or value != 0)


_TENSOR_PLACES = [Options._fields.index(name) for name in TENSORS]
_NO_TENSORS = (None,) * len(TENSORS)
