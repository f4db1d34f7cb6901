"""The GPU driver and the installed package versions, detected without importing the packages."""

from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Self

from sista_edge.kernels.hardware.gpus import Driver, find_driver

ONNXRUNTIME_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
OPENCV_PACKAGES = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")
TORCH_PACKAGES = ("torch", "torchvision")
REPORTED_PACKAGES = (
    *("sista-edge", *TORCH_PACKAGES, "timm", "numpy", "pillow", "av", "onnx", "onnxscript", "onnx-ir"),
    *ONNXRUNTIME_PACKAGES,
    *("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx"),
    *("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", *OPENCV_PACKAGES),
)


@dataclass(frozen=True)
class MachineInfo:
    driver: Driver
    versions: dict[str, str]  # of the installed REPORTED_PACKAGES
    is_jetson: bool

    @classmethod
    def detect_machine(cls) -> Self:
        # Reversed, so that the first distribution on `sys.path` overrides later ones of the same name.
        all_versions = {
            (package.metadata["Name"] or "").lower().replace("_", "-"): package.version
            for package in reversed(list(distributions()))
        }
        versions = {name: all_versions[name] for name in REPORTED_PACKAGES if name in all_versions}
        driver = find_driver()
        # A container has no /etc/nv_tegra_release, so the GPU's name is checked too.
        has_tegra_gpu = any(chip in gpu.name for gpu in driver.gpus for chip in ("Orin", "Thor"))
        return cls(driver, versions, is_jetson=has_tegra_gpu or Path("/etc/nv_tegra_release").exists())

    @property
    def is_jetpack_6(self) -> bool:
        """JetPack 6 has CUDA 12, and JetPack 7 has CUDA 13."""
        return self.is_jetson and self.cuda_major < 13

    @property
    def cuda_major(self) -> int:
        """The CUDA version to install packages for: 12 if PyTorch's NVRTC is for 12, else the driver's."""
        if "nvidia-cuda-nvrtc-cu12" in self.versions:
            return 12
        return self.driver.cuda_version[0] if self.driver.cuda_version else 13

    def filter_installed(self, packages: tuple[str, ...]) -> list[str]:
        return [name for name in packages if name in self.versions]
