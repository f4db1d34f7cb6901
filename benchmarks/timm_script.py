"""Photos to a CSV with timm and a DataLoader, as most people would write it: NAME OUT SOURCE."""

import csv
import os
import sys
from pathlib import Path

import timm
import torch
from PIL import Image

BATCH_SIZE = 8  # the fastest of 4 to 32 on two cores


class PhotoDataset(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], model: torch.nn.Module) -> None:
        self.paths = paths
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        return str(self.paths[index]), self.transform(Image.open(self.paths[index]).convert("RGB"))


if __name__ == "__main__":
    name = sys.argv[1]
    output_path, source = map(Path, sys.argv[2:])
    model = timm.create_model(name, pretrained=True).eval()
    photos = PhotoDataset(sorted(source.iterdir()) if source.is_dir() else [source], model)
    loader = torch.utils.data.DataLoader(photos, BATCH_SIZE, num_workers=os.cpu_count() if source.is_dir() else 0)
    with output_path.open("w", newline="") as file, torch.inference_mode():
        for paths, images in loader:
            confidences, labels = model(images).softmax(1).max(1)
            csv.writer(file).writerows(zip(paths, labels.tolist(), confidences.tolist(), strict=True))
