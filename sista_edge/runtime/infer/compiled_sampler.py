"""Sampling through a compiled generator that takes its weights as inputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sista_edge.errors import BackendError
from sista_edge.options import Precision
from sista_edge.runtime.infer.runner import Binding, Program
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.torch_config import is_cuda

OUTPUT_NAMES = ("source_images", "target_images")


def create_batch_inputs(latents: Tensor, gates: Tensor, noise: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the graph's batched inputs. `gates` becomes int32, because a plugin cannot take booleans."""
    planes = {f"noise{layer}": plane.expand(len(latents), 1, -1, -1) for layer, plane in enumerate(noise)}
    return {"latents": latents, "gates": gates.int(), **planes}


def execute_program(program: Program, tensors: Mapping[str, Tensor]) -> None:
    """Run `program` in place on `tensors`. Each must be contiguous and start its own allocation."""
    bindings = {
        name: Binding(tensor.data_ptr(), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in tensors.items()
    }
    device = torch.device(program.device)
    program.execute_graph(bindings, torch.cuda.current_stream(device).cuda_stream if is_cuda(device) else 0)


class CompiledSampler(Sampler):
    """Runs `program` with the weights of `sampler`. PyTorch's allocator reuses buffers across batches."""

    def __init__(self, sampler: Sampler, program: Program, precision: Precision) -> None:
        super().__init__(sampler.source, sampler.target, sampler.pruning)
        self.program = program
        self.backend = program.backend
        self.precision = precision
        state = self.state_dict()
        self.weights = {name: state[name].contiguous() for name in program.inputs if name in state}

    def with_target(self, target: Generator) -> "CompiledSampler":
        return CompiledSampler(super().with_target(target), self.program, self.precision)

    def forward(self, latents: Tensor, gates: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        return self.generate_twins(latents, gates, noise)[1]

    def generate_twins(
        self, latents: Tensor, gates: Tensor, noise: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs = create_batch_inputs(latents, gates, noise or self.target.get_stored_noise())
        max_batch_size = self.target.spec.batch_size
        batch_outputs = [
            self._run_batch({name: rows[start : start + max_batch_size] for name, rows in inputs.items()})
            for start in range(0, len(latents), max_batch_size)
        ]
        source, target = (torch.cat(images) for images in zip(*batch_outputs, strict=True))
        if source.isfinite().all() and target.isfinite().all():
            return source, target
        raise BackendError(f"The generator overflows on {self.backend} in {self.precision}. Use `backend='torch'`.")

    def _run_batch(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        # A slice may not have the alignment that TensorRT requires, so it is copied.
        copies = {name: rows.clone(memory_format=torch.contiguous_format) for name, rows in inputs.items()}
        latents = copies["latents"]
        size = self.target.spec.size
        outputs = {name: latents.new_empty(len(latents), 3, size, size) for name in OUTPUT_NAMES}
        execute_program(self.program, self.weights | copies | outputs)
        return list(outputs.values())
