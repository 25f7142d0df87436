"""The sizes of released diffusion transformers, and the tokens that a video or an image becomes."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """A transformer with its VAE, as diffusers builds it. Sizes are frames x height x width.

    An image model has no frames, so its sizes have two entries.
    """

    name: str
    heads: int
    head_dim: int
    layers: int  # with attention over the video; those of one stream and of two count alike
    feed_forward: int  # the width that enters its second linear layer
    parameters: int  # of one transformer, without the VAE and the text encoders
    compression: tuple[int, ...]  # of the VAE, which gives the first frame a latent of its own
    patch: tuple[int, ...]  # latents per token
    default_size: tuple[int, ...]
    text: int = 0  # tokens in the same softmax as the video; 0 if text enters by cross-attention
    text_first: bool = True
    transformers: int = 1  # that a pipeline loads, and of which a step runs one
    longest_axis: int | None = None  # in tokens, if its position tables end there

    @property
    def makes_video(self) -> bool:
        return len(self.patch) == 3

    def grid(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens along each axis. A size that a pipeline would round or refuse is an error.

        Example:
            >>> named("wan2.2-14b").grid((81, 720, 1280))
            (21, 45, 80)
        """
        axes = ("frames", "height", "width")[-len(self.patch) :]
        grid = []
        for axis, length, factor, patch in zip(
            axes, size, self.compression, self.patch, strict=True
        ):
            step, first = (factor, 1) if axis == "frames" else (factor * patch, factor * patch)
            if length < first or (length - first) % step:
                below = length - (length - first) % step
                near = f"{below} or {below + step}" if length > first else first
                rule = f"a multiple of {step}" + ", plus 1" * (axis == "frames")
                raise ValueError(
                    f"the {axis} of {self.name} must be {rule}, such as {near}; got {length}"
                )
            latents = -(-length // factor)
            grid.append(-(-latents // patch))  # a pipeline pads the frames to whole patches
        if self.longest_axis is not None and max(grid) > self.longest_axis:
            raise ValueError(
                f"{self.name} has positions for {self.longest_axis} tokens along an axis, but "
                f"{'x'.join(map(str, size))} needs {max(grid)}"
            )
        return tuple(grid)


# The columns are: name, heads, head size, layers, feed-forward width and parameters.
# fmt: off
_WAN = Model(
    "wan2.1-14b", 40, 128, 40, 13_824, 14_288_491_584,
    compression=(4, 8, 8), patch=(1, 2, 2), default_size=(81, 720, 1280), longest_axis=1024,
)
_FLUX = Model(
    "flux.1-dev", 24, 128, 57, 12_288, 11_901_408_320,
    compression=(8, 8), patch=(2, 2), default_size=(1024, 1024), text=512,
)
_ALL = (
    Model(
        "wan2.1-1.3b", 12, 128, 30, 8_960, 1_418_996_800,
        compression=(4, 8, 8), patch=(1, 2, 2), default_size=(81, 480, 832), longest_axis=1024,
    ),
    _WAN,
    replace(_WAN, name="wan2.1-i2v-14b", parameters=16_394_878_784),
    Model(
        "wan2.2-5b", 24, 128, 30, 14_336, 4_999_787_712,
        compression=(4, 16, 16), patch=(1, 2, 2), default_size=(121, 704, 1280), longest_axis=1024,
    ),
    replace(_WAN, name="wan2.2-14b", transformers=2),
    Model(
        "hunyuanvideo", 24, 128, 60, 12_288, 12_821_012_544,
        compression=(4, 8, 8), patch=(1, 2, 2), default_size=(129, 720, 1280),
        text=256, text_first=False,
    ),
    Model(
        "hunyuanvideo-1.5", 16, 128, 54, 8_192, 8_326_608_160,
        compression=(4, 16, 16), patch=(1, 1, 1), default_size=(121, 480, 848),
        text=1000 + 256 + 729, text_first=False,  # of two text encoders and an image encoder
    ),
    Model(
        "cogvideox-2b", 30, 64, 30, 7_680, 1_693_783_872,
        compression=(4, 8, 8), patch=(1, 2, 2), default_size=(49, 480, 720), text=226,
    ),
    Model(
        "cogvideox-5b", 48, 64, 42, 12_288, 5_570_283_072,
        compression=(4, 8, 8), patch=(1, 2, 2), default_size=(49, 480, 720), text=226,
    ),
    Model(
        "cogvideox1.5-5b", 48, 64, 42, 12_288, 5_570_676_352,
        compression=(4, 8, 8), patch=(2, 2, 2), default_size=(81, 768, 1360), text=226,
    ),
    Model(
        "ltx-video-2b", 32, 64, 28, 8_192, 1_923_385_472,
        compression=(8, 32, 32), patch=(1, 1, 1), default_size=(161, 512, 704),
    ),
    Model(
        "ltx-video-13b", 32, 128, 48, 16_384, 13_042_569_344,
        compression=(8, 32, 32), patch=(1, 1, 1), default_size=(161, 512, 704),
    ),
    Model(
        "mochi-1", 24, 128, 48, 8_192, 10_027_677_744,
        compression=(6, 8, 8), patch=(1, 2, 2), default_size=(163, 480, 848),
        text=256, text_first=False,
    ),
    _FLUX,
    replace(_FLUX, name="flux.1-schnell", parameters=11_891_178_560),
    Model(
        "flux.2-dev", 48, 128, 56, 18_432, 32_223_281_152,
        compression=(8, 8), patch=(2, 2), default_size=(1024, 1024), text=512,
    ),
    Model(
        "qwen-image", 24, 128, 60, 12_288, 20_430_401_088,
        compression=(8, 8), patch=(2, 2), default_size=(1024, 1024), text=512,
    ),
)
# fmt: on
MODELS = {model.name: model for model in _ALL}
ALIASES = {
    "wan2.2-a14b": "wan2.2-14b",
    "ltx-video": "ltx-video-2b",
    "mochi": "mochi-1",
    "flux": "flux.1-dev",
}


def named(name: str) -> Model:
    """The model of that name, whatever its case and punctuation."""

    def bare(text: str) -> str:
        return re.sub(r"[-_. ]", "", text.lower())

    for known in (*MODELS, *ALIASES):
        if bare(known) == bare(name):
            return MODELS[ALIASES.get(known, known)]
    raise ValueError(f"--model must be one of {', '.join(MODELS)}; got {name!r}")
