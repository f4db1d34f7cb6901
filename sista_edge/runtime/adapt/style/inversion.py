"""GAN inversion: the W+ codes of source images that have a shot's content, whatever its style."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.content.generator import GeneratorContent
from sista_edge.runtime.data.image_ops import LUMA_WEIGHTS, blur_with_constant_sigma, warp_affine
from sista_edge.runtime.data.tensors import clip_softly, resize_images, to_signed
from sista_edge.runtime.optim.steps import run_step, set_learning_rate

FEATURE_COUNT = 11  # per-pixel features on which a domain shift acts: tone, color, detail and edges
# The features that a style may depend on: all or, as in a line drawing, only chroma and edges.
FEATURE_MASKS = ((1.0,) * FEATURE_COUNT, (0, 1, 1, 0, 0, 0, 0, 0, 1, 1, 1))
DETAIL_SIGMAS = (0.8, 1.6, 4.0)  # in pixels
OPPONENT_AXES = (LUMA_WEIGHTS, (0.5, -0.5, 0.0), (0.25, 0.25, -0.5))
LEARNING_RATE = 0.1
POSE_LEARNING_RATE_SCALE = 0.3
POSE_PENALTY_WEIGHT = 0.3
INITIAL_LOG_ZOOM_DEVIATION = 0.15
COMPARISON_SIZE = 32
HIGH_PASS_SIGMAS = (2.0, 12.0)
RIDGE_PENALTY = 0.02


@dataclass(frozen=True)
class InversionResult:
    """K inversions in order of increasing content loss. One image is ambiguous, so each shot has several."""

    shot_indices: Tensor  # K
    codes: Tensor  # K×S×L, in W+
    poses: Tensor  # K×4: see `apply_affine_transform`

    def find_best_indices(self) -> list[int]:
        """Return the index of each shot's best inversion."""
        shot_indices = self.shot_indices.tolist()
        return sorted(shot_indices.index(shot_index) for shot_index in set(shot_indices))


def compute_feature_maps(images: Tensor) -> Tensor:
    """Map N×3×H×W to N×11×H×W: luma, two chromas, three detail bands, two gradients and three edge maps."""
    opponents = (images.new_tensor(OPPONENT_AXES) @ images.flatten(2)).view(images.shape)
    luma = opponents[:, :1].contiguous()
    blurred_lumas = [blur_with_constant_sigma(luma, sigma) for sigma in DETAIL_SIGMAS]
    gradients = torch.gradient(luma, dim=(2, 3))
    edges = _compute_edges(*gradients)
    coarse_edges = _compute_edges(*torch.gradient(blurred_lumas[1], dim=(2, 3)))
    details = [luma - blurred for blurred in blurred_lumas]
    blurred_edges = blur_with_constant_sigma(edges, DETAIL_SIGMAS[1])
    return torch.cat([opponents, *details, *gradients, edges, coarse_edges, blurred_edges], 1)


def _compute_edges(dy: Tensor, dx: Tensor) -> Tensor:
    return (dy.square() + dx.square() + 1e-4) ** 0.25


def apply_affine_transform(images: Tensor, poses: Tensor) -> Tensor:
    """Warp `images` by N×4 `poses`: x and y log zooms, which are mostly tied, then an x and y translation."""
    zooms = torch.lerp(poses[:, :2], poses[:, :2].mean(1, keepdim=True), 0.7).exp()
    return warp_affine(images, torch.cat([zooms.diag_embed(), poses[:, 2:, None]], 2))


def invert_shots(
    shots: Tensor, content: GeneratorContent, encoded: Tensor | None, restarts: int, steps: int, progress: Progress
) -> InversionResult:
    """Optimize a code and a pose for `steps` steps, from `restarts` points per shot and feature mask.

    The initial points are the closest held-out samples of `content`, and an encoder's `encoded` codes.
    """
    generator = content.sampler.source
    targets = resize_images(shots, COMPARISON_SIZE)
    shot_indices, codes, poses, masks = _find_initial_points(targets, content, encoded, restarts)
    code_deviation = content.held_out_codes[:, 0].std(0)
    content_losses = codes.new_empty(len(codes))
    total_units = len(codes) * steps
    for start in range(0, len(codes), generator.spec.batch_size):
        batch = slice(start, start + generator.spec.batch_size)
        offset = torch.zeros_like(codes[batch], requires_grad=True)
        pose = poses[batch].clone().requires_grad_()
        optimizer = torch.optim.Adam([offset])
        optimizer.add_param_group({"params": [pose], "scale": POSE_LEARNING_RATE_SCALE})
        for step in range(steps):
            progress.report_units(Stage.INVERT_SHOTS, start * steps + step * len(pose), total_units)
            images = resize_images(clip_softly(generator(codes[batch] + code_deviation * offset)), COMPARISON_SIZE)
            feature_bands = _compute_feature_bands(images, pose)
            shot_bands = _compute_shot_bands(targets[shot_indices[batch]])
            content_loss = _compute_content_loss(feature_bands, shot_bands, masks[batch])
            loss = (content_loss + offset.square().mean((1, 2)) + _compute_pose_penalty(pose)).sum()
            set_learning_rate(optimizer, LEARNING_RATE, step, steps)
            progress.report_loss(Stage.INVERT_SHOTS, run_step(optimizer, loss))
        codes[batch] += code_deviation * offset.detach()
        poses[batch] = pose.detach()
        content_losses[batch] = content_loss.detach()
    progress.report_units(Stage.INVERT_SHOTS, total_units, total_units)
    order = content_losses.argsort()
    return InversionResult(shot_indices[order], codes[order], poses[order])


def _compute_content_loss(feature_bands: Tensor, shot_bands: Tensor, masks: Tensor) -> Tensor:
    """Return 1 - R² of a ridge regression from an image's feature maps to the shot's detail, per image.

    A pixel loss would distort the shape to imitate the shot's style, which the source generator lacks.
    """
    area = feature_bands.shape[-1]
    gram = feature_bands @ feature_bands.mT / area
    gains = masks * (gram.diagonal(dim1=2, dim2=3) + 1e-3).rsqrt()
    ridge = RIDGE_PENALTY * torch.eye(FEATURE_COUNT, device=gram.device)
    normalized_gram = gram * gains[..., None] * gains[..., None, :] + ridge
    covariance = gains[..., None] * (feature_bands @ shot_bands.mT) / area
    explained_variance = (covariance * torch.linalg.solve(normalized_gram, covariance)).sum((2, 3))
    return 1 - (explained_variance / (shot_bands.square().mean(3).sum(2) + 1e-6)).mean(0)


def _compute_feature_bands(images: Tensor, poses: Tensor) -> Tensor:
    return _apply_high_passes(compute_feature_maps(apply_affine_transform(images, poses)))


def _compute_shot_bands(shots: Tensor) -> Tensor:
    """Whiten the colors first, because a faint color may be the one that shows the content."""
    colors = shots.flatten(2) - shots.mean((2, 3))[..., None]
    variances, axes = torch.linalg.eigh(colors @ colors.mT / colors.shape[2])
    gains = (variances + 0.02 * variances[:, -1:] + 1e-8).rsqrt()
    return _apply_high_passes((gains[..., None] * axes.mT @ colors).view(shots.shape))


def _apply_high_passes(maps: Tensor) -> Tensor:
    """Map N×C×H×W to bands×N×C×HW, with zero mean."""
    details = torch.stack([maps - blur_with_constant_sigma(maps, sigma) for sigma in HIGH_PASS_SIGMAS]).flatten(3)
    return details - details.mean(3, keepdim=True)


def _compute_pose_penalty(poses: Tensor) -> Tensor:
    return POSE_PENALTY_WEIGHT * poses.square().sum(1)


@torch.no_grad()
def _find_initial_points(shots: Tensor, content: GeneratorContent, encoded: Tensor | None, count: int) -> list[Tensor]:
    """Return the shot indices, codes, poses and feature masks of `count` points per shot and mask."""
    codes = content.held_out_codes
    log_zooms = INITIAL_LOG_ZOOM_DEVIATION * codes.new_empty(len(codes), 1).normal_()
    poses = log_zooms * codes.new_tensor([1, 1, 0, 0])
    feature_bands = _compute_feature_bands(resize_images(to_signed(content.held_out), COMPARISON_SIZE), poses)
    groups = []
    for shot_index, shot_bands in enumerate(_compute_shot_bands(shots).split(1, dim=1)):
        for mask in codes.new_tensor(FEATURE_MASKS):
            losses = _compute_content_loss(feature_bands, shot_bands, mask) + _compute_pose_penalty(poses)
            best = losses.topk(count, largest=False).indices
            best_codes = codes[best]
            best_poses = poses[best]
            if encoded is not None:
                best_codes[-1] = encoded[shot_index]
                best_poses[-1] = 0
            groups.append((torch.full_like(best, shot_index), best_codes, best_poses, mask.expand(count, -1)))
    return [torch.cat(column) for column in zip(*groups, strict=True)]
