import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier
from sista_edge.runtime.importers import hub
from sista_edge.runtime.system.torch_config import CPU

ARCH = "test_resnet"
IDENTITY_PREPROCESSING = {"size": 32, "mean": 0, "std": 1}


def create_model(**options):
    model = timm.create_model(ARCH, **{"num_classes": 3} | options).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # residual branches start at zero
    return model


def import_checkpoint(content, **options):
    torch.save(content, "file.pt")
    options = {"arch": ARCH, "classes": "c,a,b", "export": False} | options
    api.import_(classifier="file.pt", out="bundle", force=True, **options)
    return load_classifier(Bundle.open("bundle"), CPU)


def add_key_prefix(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def assert_same_logits(classifier, model):
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(classifier(255 * images), model(images), atol=1e-4)
    assert torch.allclose(classifier.compute_outputs(255 * images)[1], model(images), atol=1e-4)


@pytest.mark.parametrize(
    "create_content",
    [
        lambda model: model.state_dict(),
        lambda model: model,
        lambda model: add_key_prefix("module.", model),
        lambda model: {"model_state_dict": add_key_prefix("_orig_mod.module.", model), "epoch": 3},
        lambda model: {"state_dict": create_model().state_dict(), "state_dict_ema": model.state_dict()},
        lambda model: {
            "state_dict": add_key_prefix("model.", model) | {"criterion.weight": torch.ones(3)},
            "hyper_parameters": Namespace(data=Path("x"), rate=np.float32(1), model=model),
            "pytorch-lightning_version": "2.2.0",
        },
    ],
)
def test_common_checkpoint_layouts_import(create_content):
    model = create_model()
    classifier = import_checkpoint(create_content(model), **IDENTITY_PREPROCESSING)
    assert classifier.spec.classes == ("c", "a", "b")
    assert_same_logits(classifier, model)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "efficientnet_b0"])  # timm's efficientnet_b0 differs
def test_torchvision_state_dict_imports(name):
    model = torchvision.models.get_model(name, num_classes=3).eval()
    classifier = import_checkpoint(model.state_dict(), arch=name, **IDENTITY_PREPROCESSING)
    assert (classifier.spec.library, classifier.spec.preprocessing.crop) == ("torchvision", pytest.approx(0.875))
    assert_same_logits(classifier, model)


def test_grayscale_state_dict_with_nested_single_logit_head_imports():
    model = create_model(in_chans=1)
    model.fc = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(model.num_features, 1)).eval()
    classifier = import_checkpoint(model.state_dict(), classes="no,yes", **IDENTITY_PREPROCESSING)
    grayscale = torch.rand(2, 1, 32, 32)
    actual = classifier(255 * grayscale.expand(-1, 3, -1, -1)).softmax(1)
    assert torch.allclose(actual[:, 1:], model(grayscale).sigmoid(), atol=1e-4)


def test_torchvision_preprocessing_comes_from_arch_or_saved_arguments():
    state = torchvision.models.resnet18(num_classes=3).state_dict()
    default = import_checkpoint(state, arch="torchvision:resnet18").spec.preprocessing
    assert (default.size, default.crop, default.interpolation) == (224, 0.875, "bilinear")
    arguments = Namespace(val_crop_size=64, val_resize_size=80)
    saved = import_checkpoint({"model": state, "args": arguments}, arch="resnet18").spec.preprocessing
    assert (saved.size, saved.crop) == (64, 0.8)


def test_timm_training_arguments_set_preprocessing():
    arguments = Namespace(img_size=48, mean=[0.25], std=None, crop_pct=1.0, interpolation="")
    spec = import_checkpoint(
        {"arch": ARCH, "args": arguments, "state_dict": create_model().state_dict()}, arch=None
    ).spec
    assert (spec.preprocessing.size, spec.preprocessing.mean, spec.preprocessing.crop) == (48, (0.25,) * 3, 1)


@pytest.mark.parametrize(
    ("create_content", "options", "message"),
    [
        (lambda: create_model(), {"classes": "a,b"}, "3 outputs for 2"),
        (lambda: create_model(), {"classes": None}, "as in `classes='cat,dog'`"),
        (lambda: create_model(), {"arch": "resnet9000"}, "Neither timm nor torchvision"),
        (lambda: create_model(), {"arch": "test_byobnet"}, "does not match timm's test_byobnet"),
        (lambda: create_model(), {"mean": "124,116,104"}, "from 0 to 1"),
        (lambda: create_model(layers=[2, 1, 1, 1]), {}, "extra tensor layer1.1"),
        (lambda: {"args": {"gp": "max"}, "model": create_model()}, {}, "global_pool='max'"),
        (lambda: create_model(in_chans=1), {"mean": "0.1,0.2,0.3"}, "grayscale images"),
        (lambda: {"teacher": create_model(), "student": create_model()}, {}, "'teacher' and 'student'"),
    ],
)
def test_mismatched_checkpoint_is_rejected(create_content, options, message):
    with pytest.raises(SistaError, match=message):
        import_checkpoint(create_content(), **options)
    assert not Path("bundle").exists()


def save_hub_directory(model, **config):
    Path("repo").mkdir()
    safetensors.torch.save_file(model.state_dict(), "repo/model.safetensors")
    config = {"architecture": ARCH, "num_classes": model.num_classes, "pretrained_cfg": model.pretrained_cfg} | config
    Path("repo/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_hub_model_matches_timm_predictions_on_each_backend(monkeypatch, mode):
    model = create_model()
    model.pretrained_cfg |= {"input_size": (3, 64, 64), "crop_pct": 0.9, "crop_mode": mode}
    save_hub_directory(model, label_names=["x", "y", "z"])
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, name, revision: f"repo/{name}")
    api.import_(classifier="hf-hub:someone/model", out="bundle")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for shape in ((97, 203), (150, 64), (31, 33)):
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
        image.save("a.png")
        confidence, label = model(transform(image)[None]).softmax(1).max(1)
        for backend in ("torch", "onnxruntime"):
            (row,) = api.predict("a.png", model="bundle", backend=backend).predictions
            assert (row.label, row.confidence) == ("xyz"[label], pytest.approx(confidence.item(), abs=1e-4))


def test_imagenet_classes_get_distinct_names():
    names = hub.PublishedModel(ARCH, {}, {"num_classes": 1000}).get_class_names()
    assert len(set(names)) == 1000 and names[0].startswith("tench")


def test_backbone_cannot_be_imported_but_can_be_trained(labeled):
    model = create_model(num_classes=0)
    save_hub_directory(model)
    with pytest.raises(SistaError, match="backbone with no classes"):
        api.import_(classifier="repo", out="bundle")
    api.train(labeled, classifier="repo", generator="digits", effort=0.001, out="bundle", export=False)
    trained = load_classifier(Bundle.open("bundle"), CPU)
    assert trained.spec.preprocessing.size == 64
    assert 0 < (trained.network.conv1[0].weight - model.conv1[0].weight).abs().max() < 0.01


def test_transformers_model_is_rejected():
    Path("repo").mkdir()
    Path("repo/config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(SistaError, match="Transformers"):
        api.import_(classifier="repo", out="bundle")
