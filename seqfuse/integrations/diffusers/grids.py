"""The grid of a model's tokens, from its inputs: (T, H, W) patches of a video, or (H, W)."""

import math
from typing import Any

import torch
from torch import Tensor

from seqfuse.integrations.inputs import Inputs

Grid = tuple[int, ...]


def patches(model: Any, inputs: Inputs) -> Grid:
    """For latents `[B, C, *axes]`."""
    return _in_patches(model, inputs["hidden_states"].shape[2:])


def frames_first(model: Any, inputs: Inputs) -> Grid:
    """For latents `[B, T, C, H, W]`."""
    _, frames, _, height, width = inputs["hidden_states"].shape
    return _in_patches(model, (frames, height, width))


def one_frame(model: Any, inputs: Inputs) -> Grid:
    """For a model that attends within each frame."""
    return _in_patches(model, inputs["hidden_states"].shape[-2:])


def from_ids(model: Any, inputs: Inputs) -> Grid:
    """For Flux, whose `img_ids` hold a row and a column after the number of the image."""
    ids = inputs["img_ids"]
    return _of_positions("img_ids", (ids[0] if ids.dim() == 3 else ids)[:, 1:3])


def from_position_ids(model: Any, inputs: Inputs) -> Grid:
    """As `from_ids`, for positions that begin with the text's."""
    return _of_positions("position_ids", inputs["position_ids"][-flat(model, inputs) :, 1:])


def from_shapes(model: Any, inputs: Inputs) -> Grid:
    """For Qwen-Image, whose `img_shapes` hold (1, H, W) for each image of each sample."""
    shapes = inputs["img_shapes"]
    while not isinstance(shapes[0], int):
        shapes = shapes[0]
    return tuple(shapes[1:] if shapes[0] == 1 else shapes)


def from_sizes(model: Any, inputs: Inputs) -> Grid:
    """For LTX, which is told the sizes or else each token's coordinates."""
    sizes = inputs["num_frames"], inputs["height"], inputs["width"]
    if all(size is not None for size in sizes):
        return sizes
    coordinates = inputs["video_coords"][0]  # [3, L], or [3, L, 2] with each patch's bounds
    return _of_positions("video_coords", torch.atleast_3d(coordinates)[..., 0].T)


def from_images(model: Any, inputs: Inputs) -> Grid:
    """For Z-Image, which is given a list of `[C, T, H, W]`."""
    if equal_images(model, inputs) is None:
        raise ValueError("a pattern needs one image for each sample, and all of one size")
    grid = _image_grid(inputs)
    return grid[1:] if grid[0] == 1 else grid


def flat(model: Any, inputs: Inputs) -> int:
    """The number of tokens in latents `[B, L, C]`."""
    return inputs["hidden_states"].shape[1]


def equal_images(model: Any, inputs: Inputs) -> int | None:
    """The number of tokens in each of Z-Image's images, if that is one number."""
    images = inputs["x"]
    if all(isinstance(image, Tensor) and image.shape == images[0].shape for image in images):
        return math.prod(_image_grid(inputs))
    return None


def _image_grid(inputs: Inputs) -> Grid:
    (_, frames, height, width), patch = inputs["x"][0].shape, inputs["patch_size"]
    return frames // inputs["f_patch_size"], height // patch, width // patch


def _in_patches(model: Any, sizes: Grid) -> Grid:
    patch = model.config.patch_size
    if isinstance(patch, int):
        patch = (getattr(model.config, "patch_size_t", None) or 1, patch, patch)[-len(sizes) :]
    if len(patch) != len(sizes):
        raise ValueError(f"a pattern needs latents with {len(patch)} axes, got {tuple(sizes)}")
    return tuple(size // each for size, each in zip(sizes, patch, strict=True))


def _of_positions(name: str, positions: Tensor) -> Grid:
    """The grid that `positions[L, axes]` fill in row-major order. It waits for the device."""
    axes = [column.unique() for column in positions.cpu().double().T]
    grid = tuple(len(axis) for axis in axes)
    is_full = math.prod(grid) == len(positions)
    if not is_full or not torch.equal(torch.cartesian_prod(*axes), positions.cpu().double()):
        raise ValueError(f"a pattern needs {name} that fill one grid, row by row")
    return grid
