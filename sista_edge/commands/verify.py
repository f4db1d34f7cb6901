"""The `verify` command."""

from dataclasses import dataclass

from sista_edge.commands.backend_selection import open_backend_runner, open_onnx_runner
from sista_edge.export.verification.bundle import BundleVerifier, check_verifiable
from sista_edge.export.verification.checks import Check
from sista_edge.options import ExecutionConfig, PathLike, get_model_name
from sista_edge.progress import Progress, ProgressCallback
from sista_edge.runtime.bundle.storage import Bundle


@dataclass(frozen=True)
class VerificationResult:
    passed: bool
    checks: tuple[Check, ...]
    device: str
    skipped: dict[str, str]  # the reason for each backend that was not requested and cannot run here


def verify(
    *,
    model: PathLike | None = None,
    backend: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> VerificationResult:
    """Verify the checksums of `model`, then compare backends with PyTorch. A mismatch sets `passed` to False.

    "auto" selects every precision in the bundle, every backend that works here and every cached engine.
    """
    config = ExecutionConfig.parse(backend, device, precision)
    bundle = Bundle.open(get_model_name(model))
    check_verifiable(bundle, config)
    verifier = BundleVerifier(bundle, config, Progress.from_callback(progress), open_backend_runner, open_onnx_runner)
    checks = tuple(verifier.run_checks())
    return VerificationResult(all(check.passed for check in checks), checks, str(verifier.device), verifier.skipped)
