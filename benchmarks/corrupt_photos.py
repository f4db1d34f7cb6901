"""Writes shifted copies of photos, for `benchmarks.photos`. The same command resumes.

Other people wrote every shift. It needs `imagecorruptions-imaug` and `albumentations`, and not this package.
"""

import argparse
import os
import random
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

CLEAN = "clean"
# No setting was chosen on a held-out camera shift. docs/benchmarks.md names the held-out corruptions that informed one.
DEVELOPMENT_CORRUPTIONS = (
    *("gaussian_noise", "defocus_blur", "motion_blur", "snow", "fog", "contrast", "elastic_transform", "pixelate"),
)
HELD_OUT_CORRUPTIONS = (
    *("shot_noise", "impulse_noise", "glass_blur", "zoom_blur", "frost", "brightness", "jpeg_compression"),
)
MILD_CORRUPTIONS = ("shot_noise_3", "glass_blur_3", "frost_3")
DEVELOPMENT_CAMERA_SHIFTS = ("rain", "spatter", "night", "dithering")
HELD_OUT_CAMERA_SHIFTS = ("sun_flare", "cheap_lens", "low_bitrate", "dead_channel", "mist", "packet_loss")
CAMERA_SHIFTS = (*DEVELOPMENT_CAMERA_SHIFTS, *HELD_OUT_CAMERA_SHIFTS)
SHIFT_NAMES = (*DEVELOPMENT_CORRUPTIONS, *HELD_OUT_CORRUPTIONS, *MILD_CORRUPTIONS, *CAMERA_SHIFTS)


@cache
def create_camera_transforms() -> dict[str, list]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import contacts PyPI
    import albumentations as A

    return {
        "rain": [A.RandomRain(rain_type="torrential", drop_length=24, blur_value=3, brightness_coefficient=0.7, p=1)],
        "night": [
            A.RandomGamma((200, 240), p=1),
            A.MultiplicativeNoise((0.2, 0.3), p=1),
            A.GaussNoise((0.025, 0.035), p=1),
            A.ImageCompression(quality_range=(70, 80), p=1),
        ],
        "dithering": [A.Downscale((0.5, 0.5), p=1), A.GaussNoise((0.1, 0.1), p=1), A.Posterize((1, 1), p=1)],
        "sun_flare": [A.RandomSunFlare(src_radius=220, method="physics_based", p=1), A.ToSepia(p=1)],
        "cheap_lens": [
            A.ChromaticAberration((0.2, 0.3), (0.2, 0.3), p=1),
            A.Defocus((3, 4), p=1),
            A.ISONoise((0.1, 0.2), (0.5, 0.7), p=1),
        ],
        "low_bitrate": [A.Downscale((0.35, 0.45), p=1), A.ImageCompression("webp", (1, 3), p=1)],
        "dead_channel": [A.ShotNoise((0.08, 0.1), p=1), A.RGBShift((0, 0), (-255, -255), (0, 0), p=1)],
        "mist": [A.RandomFog(0.15, (0.8, 1), p=1), A.PlasmaShadow((0.6, 0.8), p=1)],
        "packet_loss": [A.CoarseDropout((20, 30), (2, 4), (120, 224), fill="random_uniform", p=1)],
    }


def apply_shift(name: str, seed: int, pixels: np.ndarray) -> np.ndarray:
    """A name is one of `create_camera_transforms`, or an ImageNet-C corruption whose severity defaults to 5."""
    if name == CLEAN:
        return pixels
    if transforms := create_camera_transforms().get(name):
        from albumentations import Compose

        return Compose(transforms, seed=seed)(image=pixels)["image"]
    from imagecorruptions import corrupt

    np.random.seed(seed)
    return corrupt(pixels, corruption_name=name.removesuffix("_3"), severity=3 if name.endswith("_3") else 5)


def load_center_crop(path: Path) -> np.ndarray:
    """Return the middle 224×224 of the image with its shorter side at 256, as ImageNet-C does."""
    image = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256), Image.Resampling.BILINEAR)
    return np.asarray(ImageOps.crop(image, 16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="one .JPEG file per class, in class order by name")
    parser.add_argument("output_directory", type=Path, help="gets SHIFT/INDEX-CLASS.png")
    parser.add_argument("--shifts", nargs="+", default=SHIFT_NAMES)
    options = parser.parse_args()
    examples = list(enumerate(sorted(options.photos.glob("*.JPEG"))))
    random.Random(0).shuffle(examples)
    load_photo = cache(load_center_crop)
    for name in (CLEAN, *options.shifts):
        directory = options.output_directory / name
        directory.mkdir(parents=True, exist_ok=True)
        for index, (class_index, photo_path) in enumerate(examples):
            path = directory / f"{index:04d}-{class_index}.png"
            if not path.exists():
                temporary_path = options.output_directory / "partial.png"
                Image.fromarray(apply_shift(name, index, load_photo(photo_path))).save(temporary_path, compress_level=1)
                temporary_path.replace(path)


if __name__ == "__main__":
    main()
