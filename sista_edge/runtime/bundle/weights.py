"""Serializing networks to a bundle's safetensors files, and loading them."""

from collections.abc import Callable
from functools import partial

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from sista_edge.options import Precision
from sista_edge.runtime.bundle import manifest
from sista_edge.runtime.bundle.specs import UNPRUNED, Pruning
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.encoder import Encoder
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.psp import PspEncoder
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.models.source import SourceNetworks

ARCHITECTURE_MISMATCH = "does not fit the architecture in the manifest"


def serialize_network(network: nn.Module) -> bytes:
    tensors = {}
    addresses = set()
    for key, value in network.state_dict().items():
        # Some models use one layer under two names, and safetensors rejects shared memory.
        address = value.untyped_storage().data_ptr()
        tensors[key] = value.to("cpu", copy=address in addresses).contiguous()
        addresses.add(address)
    return safetensors.torch.save(tensors)


def create_on_meta_device[Spec, Network: nn.Module](network_type: Callable[[Spec], Network], spec: Spec) -> Network:
    """Create the network of `spec` without allocating weights. Every tensor must be in its state dict."""
    with torch.device("meta"):
        return network_type(spec)


def _load_weights[Network: nn.Module](bundle: Bundle, name: str, network: Network, device: torch.device) -> Network:
    """Return `network` with the weights of the file `name`, frozen and on `device`."""
    try:
        network.load_state_dict(safetensors.torch.load_file(bundle.verify_file(name)), assign=True)
    except (RuntimeError, SafetensorError) as error:
        raise bundle.create_damage_error(name, ARCHITECTURE_MISMATCH) from error
    return network.to(device).requires_grad_(False).eval()


def load_classifier(
    bundle: Bundle, device: torch.device, name: str = manifest.CLASSIFIER, precision: Precision = Precision.FP32
) -> Classifier:
    spec = bundle.classifier
    if name == manifest.SOURCE_CLASSIFIER:
        spec = spec.remove_adaptation()
    # Reject an oversized spec on the meta device, before it allocates memory.
    parameters = create_on_meta_device(Classifier, spec).parameters()
    if sum(parameter.nbytes for parameter in parameters) > bundle.get_checksum(name).bytes:
        raise bundle.create_damage_error(name, ARCHITECTURE_MISMATCH)
    classifier = _load_weights(bundle, name, Classifier(spec), device)
    classifier.precision = precision
    return classifier


def load_generator(
    bundle: Bundle, device: torch.device, name: str = manifest.GENERATOR, precision: Precision = Precision.FP32
) -> Generator:
    generator = _load_weights(bundle, name, create_on_meta_device(Generator, bundle.gan), device)
    generator.precision = precision
    return generator


def load_discriminator(bundle: Bundle, device: torch.device) -> Discriminator:
    """Use random weights if `bundle` has none: fine-tuning only compares the features."""
    if not bundle.has_file(manifest.DISCRIMINATOR):
        return Discriminator(bundle.gan).to(device).requires_grad_(False)
    return _load_weights(bundle, manifest.DISCRIMINATOR, create_on_meta_device(Discriminator, bundle.gan), device)


def load_encoder(bundle: Bundle, device: torch.device) -> Encoder | PspEncoder | None:
    if not bundle.has_file(manifest.ENCODER):
        return None
    if spec := bundle.manifest.encoder:
        return _load_weights(bundle, manifest.ENCODER, create_on_meta_device(PspEncoder, spec), device)
    return _load_weights(bundle, manifest.ENCODER, create_on_meta_device(Encoder, bundle.gan), device)


def load_source_networks(bundle: Bundle, device: torch.device, precision: Precision = Precision.FP32) -> SourceNetworks:
    """Return the source networks of `bundle`, whether or not it has been adapted."""
    return SourceNetworks(
        load_classifier(bundle, device, bundle.source_classifier_file, precision),
        load_generator(bundle, device, precision=precision) if bundle.manifest.gan else None,
        partial(load_discriminator, bundle, device),
        partial(load_encoder, bundle, device),
    )


def load_sampler(
    bundle: Bundle, device: torch.device, pruning: Pruning | None = None, precision: Precision = Precision.FP32
) -> Sampler:
    """Return a sampler of the target generator if `bundle` has one, else of the source generator."""
    source = load_generator(bundle, device, precision=precision)
    target = load_generator(bundle, device, manifest.TARGET_GENERATOR, precision) if bundle.manifest.pruning else None
    return Sampler(source, target, pruning or bundle.manifest.pruning or UNPRUNED)


def find_sampler(bundle: Bundle, device: torch.device) -> Sampler | None:
    return load_sampler(bundle, device) if bundle.manifest.gan else None
