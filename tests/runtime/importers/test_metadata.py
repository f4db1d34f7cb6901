"""The architecture, classes and preprocessing that checkpoints and hub configs record."""

import hashlib
import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from sista_edge import api
from sista_edge.errors import SistaError
from sista_edge.runtime.importers.classifiers import ClassifierOptions
from sista_edge.runtime.importers.components import import_classifier
from sista_edge.runtime.importers.metadata import parse_architecture
from sista_edge.runtime.importers.preprocessing import resolve_preprocessing

ARCH = "test_resnet"
IMAGE_FOLDER_ORDER = ("Dog", "cat10", "cat2")
TIMM_ORDER = ("cat2", "cat10", "Dog")
SAVED_ORDER = ("cat10", "Dog", "cat2")


@pytest.fixture(scope="module")
def state():
    return timm.create_model(ARCH, num_classes=3).state_dict()


@pytest.fixture(scope="module")
def torchvision_state():
    return torchvision.models.shufflenet_v2_x0_5(num_classes=3).state_dict()


@pytest.fixture(autouse=True)
def class_directories(isolated_environment):
    for name in IMAGE_FOLDER_ORDER:
        Path("train", name).mkdir(parents=True)
        Path("train", name, "image.png").touch()


def import_spec(content, arch=None, classes=None, **overrides):
    torch.save(content, "file.pt")
    return import_classifier("file.pt", ClassifierOptions(arch, classes, overrides)).classifier.spec


def create_timm_checkpoint(state, **arguments):
    arguments = {"model": ARCH, "class_map": "", "dataset": "", "gp": None, "img_size": 32} | arguments
    return {"arch": arguments["model"], "version": 2, "args": Namespace(**arguments), "state_dict": state}


def import_hub_spec(state, config, classes=None):
    Path("repo").mkdir()
    safetensors.torch.save_file(state, "repo/model.safetensors")
    config = {"architecture": ARCH, "num_classes": 3, "input_size": [3, 32, 32]} | config
    Path("repo/config.json").write_text(json.dumps(config))
    return import_classifier("repo", ClassifierOptions(classes=classes)).classifier.spec


def test_class_directories_follow_the_reader_that_trained_the_checkpoint(state):
    assert tuple(timm.data.create_dataset("", root="train").reader.class_to_idx) == TIMM_ORDER
    assert tuple(torchvision.datasets.ImageFolder("train").classes) == IMAGE_FOLDER_ORDER
    assert import_spec(state, ARCH, "train").classes == IMAGE_FOLDER_ORDER
    image_folder_checkpoint = create_timm_checkpoint(state, dataset="torch/image_folder")
    assert import_spec(image_folder_checkpoint, classes="train").classes == IMAGE_FOLDER_ORDER
    Path("train/a_directory_with_no_images").mkdir()
    assert import_spec(create_timm_checkpoint(state), classes="train").classes == TIMM_ORDER


@pytest.mark.parametrize("arguments", [{"class_map": "map.txt"}, {"dataset": "hfds/pets"}])
def test_class_directories_are_rejected_when_their_order_is_unknown(state, arguments):
    checkpoint = create_timm_checkpoint(state, **arguments)
    with pytest.raises(SistaError, match=r"(map.txt|hfds/pets), so train does not determine the class order"):
        import_spec(checkpoint, classes="train")
    assert import_spec(checkpoint, classes=SAVED_ORDER).classes == SAVED_ORDER


@pytest.mark.parametrize(
    "metadata",
    [
        {"arch": ARCH, "class_to_idx": {"cat2": 2, "Dog": 1, "cat10": 0}},
        {"architecture": ARCH, "idx_to_class": {2: "cat2", 0: "cat10", 1: "Dog"}, "labels": [0, 0, 1]},
        {"model_name": f"hf-hub:timm/{ARCH}.r160_in1k", "classes": list(SAVED_ORDER)},
        {"hyper_parameters": {"model_name": ARCH, "class_names": SAVED_ORDER, "classes": 3}},
        {"args": Namespace(model=ARCH, label_names=SAVED_ORDER)},
    ],
)
def test_saved_architecture_and_classes_need_no_options(state, metadata):
    checkpoint = metadata | {"state_dict": state}
    assert import_spec(checkpoint).classes == SAVED_ORDER
    assert import_spec(checkpoint, classes="train").classes == SAVED_ORDER


def test_saved_classes_can_be_renamed_but_not_permuted(state):
    checkpoint = {"arch": ARCH, "classes": SAVED_ORDER, "state_dict": state}
    assert import_spec(checkpoint, classes="a,dog,c").classes == ("a", "dog", "c")
    with pytest.raises(SistaError, match=r"'Dog' at index 0, and file.pt has it at index 1"):
        import_spec(checkpoint, classes=IMAGE_FOLDER_ORDER)
    with pytest.raises(SistaError, match="conflicting class lists in classes and class_names"):
        import_spec(checkpoint | {"class_names": TIMM_ORDER})


def test_arch_option_keeps_the_saved_tag_and_cannot_contradict_the_saved_name():
    state = timm.create_model("mobilenetv3_small_075", num_classes=3).state_dict()
    with pytest.raises(SistaError, match="saved from tf_mobilenetv3_small_075"):
        import_spec({"arch": "tf_mobilenetv3_small_075", "model": state}, "mobilenetv3_small_075", "3", size=32)
    state = timm.create_model("resnet18", num_classes=3).state_dict()
    spec = import_spec({"arch": "resnet18.tv_in1k", "model": state}, "resnet18", "3", size=32)
    assert (spec.preprocessing.crop, spec.preprocessing.interpolation) == (0.875, "bilinear")


def test_saved_preprocessing_is_applied(state):
    checkpoint = create_timm_checkpoint(
        state, crop_mode="squash", crop_pct=1, gp="avg", bn_eps=1e-5, model_kwargs={"drop_path_rate": 0.1}
    )
    actual = import_spec(checkpoint, classes="3").preprocessing
    assert (actual.size, actual.keep_aspect, actual.crop) == (32, False, 1)
    options = {"arch": ARCH, "image_size": [40, 40], "mean": [0.1, 0.2, 0.3], "input_size": 96}
    actual = import_spec({"hyper_parameters": options, "state_dict": state}, classes="3").preprocessing
    assert (actual.size, actual.mean) == (40, (0.1, 0.2, 0.3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"crop_mode": "border"}, "crop_mode=border"),
        ({"crop_pct": 1.15}, "crop_pct=1.15"),
        ({"interpolation": "hamming"}, "hamming"),
        ({"input_img_mode": "YCbCr"}, "YCbCr"),
        ({"mean": [124.0, 116.0, 104.0]}, "saved mean"),
        ({"bn_eps": 1e-3}, "bn_eps=0.001"),
        ({"model_kwargs": {"output_stride": 16}}, "output_stride=16"),
    ],
)
def test_unsupported_training_argument_is_rejected(state, arguments, message):
    with pytest.raises(SistaError, match=message):
        import_spec(create_timm_checkpoint(state, **arguments), classes="3")


@pytest.mark.parametrize(
    ("arch", "resize_size"),
    [
        ("torchvision:resnet50", 232),
        ("torchvision:resnet50.IMAGENET1K_V1", 256),
        ("resnet50.IMAGENET1K_V1", 256),
        ("ResNet50_Weights.IMAGENET1K_V2", 232),
        ("tv_resnet50", 256),
    ],
)
def test_tag_selects_its_preprocessing(arch, resize_size):
    architecture = parse_architecture(arch)
    actual = resolve_preprocessing(architecture.get_default_settings(architecture.list_libraries()[0]), {})
    assert (int(actual.size / actual.crop), actual.interpolation) == (resize_size, "bilinear")


@pytest.mark.parametrize("arch", ["resnet50.nonsense", "torchvision:resnet50.a1_in1k", "convnet6.nonsense"])
def test_unknown_tag_is_rejected(state, arch):
    with pytest.raises(SistaError, match="has no tag"):
        import_spec(state, arch, "3")


def test_published_torchvision_file_is_identified_by_checksum(torchvision_state, monkeypatch):
    torch.save(torchvision_state, "file.pt")
    sha256 = hashlib.sha256(Path("file.pt").read_bytes()).hexdigest()
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1
    monkeypatch.setattr(weights.value, "url", f"shufflenet-{sha256[:8]}.pth")
    spec = import_classifier("file.pt", ClassifierOptions(classes="3")).classifier.spec
    assert (spec.library, spec.architecture) == ("torchvision", "shufflenet_v2_x0_5")


def test_pytorch_imagenet_example_uses_its_fixed_transform():
    state = torchvision.models.resnet18(num_classes=3).state_dict()
    spec = import_spec({"arch": "resnet18", "best_acc1": 70.0, "state_dict": state}, classes="3", size=32)
    assert (spec.library, spec.preprocessing.crop) == ("torchvision", 0.875)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"labels": SAVED_ORDER}, SAVED_ORDER),
        ({"pretrained_cfg": {"labels": SAVED_ORDER}}, SAVED_ORDER),
        ({"pretrained_cfg": {"label_names": TIMM_ORDER}, "labels": SAVED_ORDER}, SAVED_ORDER),
        ({"label_names": {"2": "dog", "0": "cat"}}, ("cat", "1", "dog")),
    ],
)
def test_hub_config_names_the_classes(state, config, expected):
    assert import_hub_spec(state, config).classes == expected


def test_hub_labels_order_class_directories(state):
    assert import_hub_spec(state, {"label_names": SAVED_ORDER}, "train").classes == SAVED_ORDER


@pytest.mark.parametrize("config", [{"global_pool": "max"}, {"model_args": {"global_pool": "max"}}])
def test_hub_config_with_other_pooling_is_rejected(state, config):
    with pytest.raises(SistaError, match="global_pool='max'"):
        import_hub_spec(state, config)


def test_directory_exported_by_timm_imports():
    model = timm.create_model(ARCH, num_classes=3)
    timm.models._hub.save_for_hf(model, "repo", {"label_names": SAVED_ORDER}, safe_serialization=True)
    assert import_classifier("repo").classifier.spec.classes == SAVED_ORDER


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "classes",
    [
        {"classes": np.array(SAVED_ORDER)},
        {"class_list": np.array(SAVED_ORDER, object)},
        {"classes": list(np.array(SAVED_ORDER))},
        {"class_to_idx": dict(zip(SAVED_ORDER, np.arange(3), strict=True))},
    ],
)
def test_numpy_metadata_is_read(state, classes, protocol):
    content = {"state_dict": state, "arch": ARCH, "mean": np.array([0.1, 0.2, 0.3]), "std": np.ones(3, ">f4")}
    torch.save(content | classes, "file.pt", pickle_protocol=protocol)
    spec = import_classifier("file.pt", ClassifierOptions(classes="train")).classifier.spec
    assert spec.classes == SAVED_ORDER
    assert (spec.preprocessing.mean, spec.preprocessing.std) == ((0.1, 0.2, 0.3), (1, 1, 1))


def test_thumbnail_directories_are_not_timm_classes(state):
    Path("train/Dog/@eaDir/image.png").mkdir(parents=True)
    Path("train/Dog/@eaDir/image.png/SYNOPHOTO_THUMB_M.jpg").touch()
    Path("train/._Dog.png").touch()
    assert import_spec(create_timm_checkpoint(state), classes="train").classes == TIMM_ORDER


def test_model_option_accepts_only_checkpoint_with_complete_metadata(state, shot):
    torch.save(create_timm_checkpoint(state) | {"classes": SAVED_ORDER}, "complete.pt")
    imported = api.import_(classifier="complete.pt", out="bundle", export=False).out
    expected = api.predict(shot, model=imported, backend="torch").predictions
    assert api.predict(shot, model="complete.pt", backend="torch").predictions == expected
    torch.save({"state_dict": state, "arch": ARCH, "classes": SAVED_ORDER}, "partial.pt")
    with pytest.raises(SistaError, match=r"preprocessing .* not certain.*import --classifier partial"):
        api.predict(shot, model="partial.pt")
