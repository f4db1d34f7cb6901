"""Converting StyleGAN2 checkpoints (rosinality's and NVIDIA's), and the pSp and e4e encoders for them."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.specs import EncoderSpec, GanSpec
from sista_edge.runtime.bundle.weights import create_on_meta_device
from sista_edge.runtime.importers import weights
from sista_edge.runtime.importers.checkpoint import Entries
from sista_edge.runtime.importers.weights import ArchitectureMismatchError, StateDict, find_prefixes
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.generator import MAPPING_LEARNING_RATE_SCALE, Generator, normalize_rms
from sista_edge.runtime.models.layers import ACTIVATION_GAIN, apply_activation
from sista_edge.runtime.models.psp import LATENT_SIZE, PspEncoder
from sista_edge.runtime.system.torch_config import CPU, use_seed

type RenameRules = Mapping[str, str | Callable[[re.Match[str]], str]]  # for `re.sub`, applied in order

FILTER_TAPS = torch.tensor([1.0, 3, 3, 1]) / 8
RESAMPLE_FILTER = FILTER_TAPS.outer(FILTER_TAPS)
STYLEGAN3_KEY = re.compile(r"(^|\.)synthesis\.(input\.|L\d+_)")
ENCODER_KINDS = {"GradualStyleEncoder": "psp", "Encoder4Editing": "e4e"}  # by `opts.encoder_type`


@dataclass(frozen=True)
class CheckpointLayout:
    """One implementation's keys. An anchor key locates a network, and the rules rename its tensors."""

    name: str
    generator_anchor_key: str
    generator_rules: RenameRules
    discriminator_anchor_key: str
    discriminator_rules: RenameRules  # the block indices must increase with depth, and may have gaps


def _parse_level(resolution: str) -> int:
    """Return the index of the block at `resolution`: 0 for "4", 1 for "8", and so on."""
    return int(resolution).bit_length() - 3


ROSINALITY_LAYOUT = CheckpointLayout(
    name="rosinality",
    generator_anchor_key="input.input",
    generator_rules={
        r"^style\.(\d+)": lambda match: f"mapping.{int(match[1]) - 1}",
        r"^input\.input": "constant",
        r"^conv1": "layers.0",
        r"^convs\.(\d+)": lambda match: f"layers.{int(match[1]) + 1}",
        r"^to_rgb1": "to_rgb.0",
        r"^to_rgbs\.(\d+)": lambda match: f"to_rgb.{int(match[1]) + 1}",
        r"noise\.weight": "noise_strength",
        r"^noises\.noise_(\d+)": r"layers.\1.noise",
        r"conv\.modulation": "affine",
        r"\.(conv|activate)\.": ".",
    },
    discriminator_anchor_key="final_linear.0.weight",
    discriminator_rules={
        r"^convs": "blocks",
        r"conv1": "conv",
        r"conv2": "down",
        r"^final_conv": "conv",
        r"^final_linear\.0": "hidden",
        r"^final_linear\.1": "logit",
        r"skip\.1\.weight": "skip",
        r"\.\d\.(weight|bias)$": r".\1",
    },
)
NVIDIA_LAYOUT = CheckpointLayout(
    name="NVIDIA",
    generator_anchor_key="synthesis.b4.const",
    generator_rules={
        r"^mapping\.fc": "mapping.",
        r"^synthesis\.b4\.const": "constant",
        r"^synthesis\.b(\d+)\.conv(\d)": lambda match: f"layers.{2 * _parse_level(match[1]) - 1 + int(match[2])}",
        r"^synthesis\.b(\d+)\.torgb": lambda match: f"to_rgb.{_parse_level(match[1])}",
        r"noise_const": "noise",
    },
    discriminator_anchor_key="b4.fc.weight",
    discriminator_rules={
        r"^mapping\.fc": "mapping.",
        r"^b\d+\.fromrgb": "blocks.0",
        r"^b4\.conv": "conv",
        r"^b4\.fc": "hidden",
        r"^b4\.out": "logit",
        r"^b(\d+)": lambda match: f"blocks.{99 - _parse_level(match[1])}",  # highest resolution first
        r"conv0": "conv",
        r"conv1": "down",
        r"skip\.weight": "skip",
    },
)


@dataclass(frozen=True)
class ImportedGan:
    generator: Generator
    discriminator: Discriminator | None
    notes: tuple[str, ...]


def detect_layout(entries: Entries) -> CheckpointLayout | None:
    """Return the layout of the StyleGAN2 generator in `entries`, or None if there is no generator."""
    layouts = (ROSINALITY_LAYOUT, NVIDIA_LAYOUT)
    return next((layout for layout in layouts if find_prefixes(entries, layout.generator_anchor_key)), None)


def read_gan(entries: Entries, path: Path) -> ImportedGan:
    """Convert the GAN in the `entries` of `path`. A missing or mismatched discriminator only adds a note."""
    if any(map(STYLEGAN3_KEY.search, entries)):
        raise SistaError(f"{path} contains a StyleGAN3, which is not supported. Use a StyleGAN2 checkpoint.")
    layout = detect_layout(entries)
    if layout is None:
        raise SistaError(f"{path} contains no StyleGAN2 generator in rosinality's or NVIDIA's layout.")
    try:
        generator_entries = weights.select_network(entries, find_prefixes(entries, layout.generator_anchor_key))
        state = _extract_state_dict(generator_entries, layout.generator_rules)
        spec = _infer_gan_spec(state, generator_entries)
        discriminator, notes = _read_discriminator(entries, layout, spec)
        generator = _build_generator(state, discriminator.spec if discriminator else spec)
    except (ArchitectureMismatchError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"missing tensor {error}" if isinstance(error, KeyError) else str(error)
        raise SistaError(f"The generator in {path} is not a standard {layout.name} StyleGAN2: {cause}.") from error
    return ImportedGan(generator, discriminator, notes)


def read_encoder(entries: Entries, path: Path) -> PspEncoder:
    """Convert the pSp or e4e encoder in the `entries` of `path`."""
    prefixes = find_prefixes(entries, "input_layer.0.weight")
    if not prefixes:
        raise SistaError(f"{path} contains no pSp or e4e encoder.")
    encoder_type = entries.get("opts.encoder_type")
    if encoder_type is None:
        raise SistaError(f"{path} has no 'opts.encoder_type' to tell pSp from e4e. Use the complete checkpoint.")
    if str(encoder_type) not in ENCODER_KINDS:
        expected = " or ".join(ENCODER_KINDS)
        raise SistaError(f"The encoder in {path} is a {encoder_type}. Use a {expected}, or omit `encoder`.")
    state = weights.filter_tensors(weights.select_network(entries, prefixes))
    style_count = sum(key.startswith("styles.") and key.endswith(".linear.bias") for key in state)
    # A residual encoder's codes are added to the saved latent_avg, or else to the generator's w_mean.
    is_residual = bool(entries.get("opts.start_from_latent_avg"))
    has_latent_avg = is_residual and isinstance(entries.get("latent_avg"), Tensor)
    try:
        encoder = create_on_meta_device(PspEncoder, EncoderSpec(ENCODER_KINDS[encoder_type], style_count))
        offset = entries["latent_avg"].reshape(-1, LATENT_SIZE) if has_latent_avg else torch.zeros(())
        state["start"] = offset.expand(style_count, LATENT_SIZE)
        state["mean_share"] = torch.tensor(float(is_residual and not has_latent_avg))
        weights.assign_weights(encoder, state)
    except (ArchitectureMismatchError, RuntimeError, TypeError, ValueError) as error:
        raise SistaError(f"The encoder in {path} is not a standard {encoder_type}: {error}.") from error
    return encoder


def _extract_state_dict(network_entries: Entries, rules: RenameRules) -> StateDict:
    """Return the float32 weights, renamed by `rules`. Reject unsupported activations and filters."""
    state = {}
    for key, value in network_entries.items():
        layer, _, attribute = key.rpartition(".")
        if attribute == "activation" and value not in ("linear", "lrelu"):
            raise ArchitectureMismatchError(f"{key} is {value}, expected lrelu")
        if not isinstance(value, Tensor) or attribute in ("w_avg", "latent_avg"):
            continue
        if attribute in ("kernel", "resample_filter"):
            if value.shape != (4, 4) or not torch.allclose(value.float() / value.sum(), RESAMPLE_FILTER):
                raise ArchitectureMismatchError(f"{key} is not the [1, 3, 3, 1] filter")
            continue
        state[key] = value.float()
        # NVIDIA saves a mapping layer's learning rate multiplier as bias_gain. `Generator` has a fixed one.
        bias_gain = network_entries.get(f"{layer}.bias_gain")
        if layer.startswith("mapping.fc") and isinstance(bias_gain, int | float):
            state[key] = state[key] * (bias_gain / MAPPING_LEARNING_RATE_SCALE)
    return _rename_keys(state, rules)


def _rename_keys(state: StateDict, rules: RenameRules) -> StateDict:
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def _list_indexed_tensors(state: StateDict, key_template: str, step: int = 1) -> list[Tensor]:
    """Return the tensors at `key_template.format(index)` for index 0, `step`, ..., up to the first gap."""
    keys = (key_template.format(index) for index in count(0, step))
    return [state[key] for key in takewhile(state.__contains__, keys)]


def _pop_class_embeddings(state: StateDict) -> Tensor:
    """Remove the linear layer on one-hot labels from `state`, and return the equivalent embedding table."""
    weight = state.pop("mapping.embed.weight")
    return weight.t() / math.sqrt(weight.shape[1]) + state.pop("mapping.embed.bias")


def _infer_gan_spec(state: StateDict, generator_entries: Entries) -> GanSpec:
    clamps = (value for key, value in generator_entries.items() if key.endswith(".conv_clamp"))
    return GanSpec(
        widths=tuple(bias.numel() for bias in _list_indexed_tensors(state, "layers.{}.bias", step=2)),
        latent_size=state["layers.0.affine.weight"].shape[1],
        mapping_layers=len(_list_indexed_tensors(state, "mapping.{}.bias")),
        clamp=next((value for value in clamps if isinstance(value, int | float)), None),
        classes=state["mapping.embed.weight"].shape[1] if "mapping.embed.weight" in state else 0,
    )


def _build_generator(state: StateDict, spec: GanSpec) -> Generator:
    generator = create_on_meta_device(Generator, spec)
    if spec.classes:
        state["class_embeddings"] = _pop_class_embeddings(state)
    for level, width in enumerate(spec.widths):
        if state[f"to_rgb.{level}.bias"].numel() == 1:  # grayscale: repeat the output channel
            state[f"to_rgb.{level}.bias"] = state[f"to_rgb.{level}.bias"].flatten().expand(3)
            state[f"to_rgb.{level}.weight"] = state[f"to_rgb.{level}.weight"].flatten().expand(3, width)
    with use_seed(0, CPU):
        for index, noise in enumerate(generator.get_stored_noise()):
            state.setdefault(f"layers.{index}.noise", torch.randn(noise.shape))
        weights.assign_weights(generator, state | {"w_mean": torch.zeros(spec.latent_size)})
        generator.estimate_mean()
    return generator


def _read_discriminator(
    entries: Entries, layout: CheckpointLayout, spec: GanSpec
) -> tuple[Discriminator | None, tuple[str, ...]]:
    """Return the discriminator and no notes, or None and a note that gives the cause."""
    cause = "no discriminator"
    if prefixes := find_prefixes(entries, layout.discriminator_anchor_key):
        try:
            state = _extract_state_dict(weights.select_network(entries, prefixes), layout.discriminator_rules)
            return _build_discriminator(state, spec), ()
        except (ArchitectureMismatchError, LookupError, RuntimeError) as error:
            cause = f"a discriminator that does not match the generator ({error})"
    return None, (f"The checkpoint has {cause}, so adapt will use a randomly initialized one.",)


def _build_discriminator(state: StateDict, spec: GanSpec) -> Discriminator:
    indices = sorted({int(key.split(".")[1]) for key in state if key.startswith("blocks.")})
    state = _rename_keys(state, {r"^blocks\.(\d+)": lambda match: f"blocks.{indices.index(int(match[1]))}"})
    input_weight = state["blocks.0.weight"]
    if input_weight.shape[1] == 1:
        # Grayscale: average 3 channels, and cancel the equalized learning rate's gain of 1 / sqrt(3).
        state["blocks.0.weight"] = input_weight.expand(-1, 3, -1, -1) / math.sqrt(3)
    if spec.classes:
        _fold_class_projection(state)
    discriminator = create_on_meta_device(Discriminator, replace(spec, residual_discriminator="blocks.1.skip" in state))
    weights.assign_weights(discriminator, state)
    return discriminator


def _fold_class_projection(state: StateDict) -> None:
    """Fold a projection discriminator's label mapping into its last layer, giving one logit per class."""
    embeddings = normalize_rms(_pop_class_embeddings(state))
    for index in range(len(_list_indexed_tensors(state, "mapping.{}.bias"))):
        weight = state.pop(f"mapping.{index}.weight")
        bias = state.pop(f"mapping.{index}.bias")
        outputs = F.linear(embeddings, weight / math.sqrt(weight.shape[1]), bias)
        embeddings = apply_activation(outputs * (MAPPING_LEARNING_RATE_SCALE * ACTIVATION_GAIN))
    for key in ("logit.weight", "logit.bias"):
        state[key] = embeddings @ state[key] / math.sqrt(embeddings.shape[1])
