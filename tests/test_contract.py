"""The public contract: signatures, options, result keys, bundle layout and seeded outputs.

This module imports only `sista_edge.api` and `sista_edge.cli`, so it is independent of the internal layout.
`demo` is omitted: no option shortens its adaptation.
After an intended change, regenerate `contract.json` and review its diff:

    UPDATE_CONTRACT=1 pytest tests/test_contract.py -n 0
"""

import dataclasses
import hashlib
import inspect
import json
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import typer.main
from PIL import Image
from safetensors import safe_open
from typer.testing import CliRunner

from sista_edge import api, cli

CONTRACT_PATH = Path(__file__).with_name("contract.json")
ADAPT_OPTIONS = "--steps=1 --samples=16 --epochs=1 --no-guard --no-export --precision=fp32 --device=cpu"
# The keys of these mappings are class names or depend on the machine.
DYNAMIC_MAPPINGS = {"class_accuracy", "confusion", "sample_shares", "skipped", "top", "versions"}
SHIFT_DOMAINS = ("A", "B", "C", "false-colour", "low-light", "haze", "noise")
# Absolute tolerances. Pixels are block means on a scale of 0 to 255. Pruning is discontinuous at its
# threshold, and optimizer steps amplify rounding differences between instruction sets.
TOLERANCES = {"sample": 0.5, "pruned_sample": 2.0, "shift": 1.0, "probabilities": 1e-4, "adapted": 0.05}
DIGIT_SEGMENTS = ("abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg")
SEGMENT_SLICES = {
    "a": np.s_[6:9, 10:22],
    "b": np.s_[6:17, 19:22],
    "c": np.s_[15:26, 19:22],
    "d": np.s_[23:26, 10:22],
    "e": np.s_[15:26, 10:13],
    "f": np.s_[6:17, 10:13],
    "g": np.s_[15:18, 10:22],
}


def write_digits(directory, count, background, foreground):
    """Write `count` seven-segment images for each of the classes 0 to 9."""
    for digit, segments in enumerate(DIGIT_SEGMENTS):
        pixels = np.full((32, 32, 3), background, np.uint8)
        for segment in segments:
            pixels[SEGMENT_SLICES[segment]] = foreground
        class_directory = directory / str(digit)
        class_directory.mkdir(parents=True)
        for index in range(count):
            translated = np.roll(pixels, (index // 5 - 2, index % 5 - 2), axis=(0, 1))
            Image.fromarray(translated).save(class_directory / f"{index}.png")


def run_command(command_line):
    result = CliRunner().invoke(cli.app, [*command_line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def list_key_paths(value, prefix=""):
    """Return the path of each leaf. The items of a list share the path `prefix[]`."""
    if isinstance(value, list):
        children = [(f"{prefix}[]", item) for item in value if isinstance(item, dict)]
    elif isinstance(value, dict) and prefix.rpartition("/")[2] not in DYNAMIC_MAPPINGS:
        children = [(f"{prefix}/{key}" if prefix else key, item) for key, item in value.items()]
    else:
        children = []
    paths = {path for name, item in children for path in list_key_paths(item, name)}
    return sorted(paths or {prefix})


def describe_keys(value):
    """Map the path of each nested object to its leaf keys, separated by spaces."""
    groups = {}
    for path in list_key_paths(value):
        parent, _, key = path.rpartition("/")
        groups.setdefault(f"/{parent}", []).append(key)
    return {parent: " ".join(keys) for parent, keys in groups.items()}


def describe_tensors(path):
    with safe_open(path, "np") as tensors:
        slices = {key: tensors.get_slice(key) for key in sorted(tensors.keys())}
        layout = [(key, tensor.get_dtype(), tensor.get_shape()) for key, tensor in slices.items()]
    digest = hashlib.sha256(json.dumps(layout).encode()).hexdigest()
    return f"{len(layout)} tensors, layout {digest[:16]}"


def describe_bundle(name):
    manifest = json.loads(Path(name, "manifest.json").read_text())
    records = manifest.pop("provenance")
    checksums = manifest.pop("files")
    return {
        "format_version": manifest["format_version"],
        "file_names": " ".join(sorted(path.name for path in Path(name).iterdir())),
        "manifest": describe_keys(manifest),
        "manifest_files": " ".join(sorted(checksums)),
        "checksum_keys": describe_keys(list(checksums.values())),
        "commands": " ".join(record["command"] for record in records),
        "last_record": describe_keys(records[-1]),
        "tensors": {path.stem: describe_tensors(path) for path in sorted(Path(name).glob("*.safetensors"))},
    }


def compute_block_means(directory):
    """Return the channel means of each quadrant of each image in `directory`."""
    images = np.stack([Image.open(path).convert("RGB") for path in sorted(Path(directory).glob("*.png"))])
    means = images.reshape(-1, 2, 16, 2, 16, 3).mean(axis=(2, 4))
    return means.round(2).ravel().tolist()


def predict_probabilities(model, backend="torch"):
    """Return the probability of each class, in class order, for one source and one target image."""
    paths = ["source/2/0.png", "target/3/1.png"]
    result = api.predict(paths, model=model, top_k=10, backend=backend, device="cpu")
    return [round(row.top[label], 6) for row in result.predictions for label in sorted(row.top)]


def describe_parameter(parameter):
    if parameter.default is parameter.empty:
        return parameter.name
    default = "<callable>" if callable(parameter.default) else repr(parameter.default)
    return f"{parameter.name}={default}"


def describe_signature(function):
    groups = {}
    for parameter in inspect.signature(function).parameters.values():
        groups.setdefault(parameter.kind.name, []).append(describe_parameter(parameter))
    return {kind: ", ".join(parameters) for kind, parameters in groups.items()}


def describe_option(option):
    names = "/".join([*option.opts, *option.secondary_opts])
    repetition = "..." if option.multiple or option.nargs == -1 else ""
    default = "" if option.required else f"={option.default}"
    variable = f" ${option.envvar}" if option.envvar else ""
    return f"{names}{repetition}{default}{variable}"


def load_expected(section, actual):
    """Return `section` of the contract. With UPDATE_CONTRACT=1, replace it with `actual` first."""
    contract = json.loads(CONTRACT_PATH.read_text())
    if os.environ.get("UPDATE_CONTRACT") == "1":
        contract[section] = actual
        CONTRACT_PATH.write_text(format_json(contract) + "\n")
    return contract[section]


def format_json(value, indent=""):
    """Format `value` with one line per key, and each list on a single line."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    lines = [f"{indent} {json.dumps(key)}: {format_json(value[key], indent + ' ')}" for key in sorted(value)]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def assert_section_matches(section, actual, subtests):
    expected = load_expected(section, actual)
    assert sorted(actual) == sorted(expected)
    for name in actual:
        with subtests.test(f"{section}: {name}"):
            assert actual[name] == expected[name]


def run_commands():
    """Run each command in the working directory, and return its JSON output by case name."""
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=4).state_dict(), "resnet.pt")
    shot_options = f"--shot=target/3/0.png {ADAPT_OPTIONS}"
    command_lines = {
        "import": "import --classifier=resnet.pt --arch=test_resnet --classes=0,1,2,3 --size=32 "
        "--no-export --out=imported",
        "train": "train source --width=8 --effort=0.0001 --no-export --device=cpu --out=trained",
        "adapt_without_generator": f"adapt --model=imported {shot_options} --out=input-adapter",
        "import_classifier": "import --classifier=digits --out=classifier",
        "adapt_target": f"adapt --model=classifier --target=target --source-data=source {ADAPT_OPTIONS} --out=dapl",
        "predict": "predict target/3 --model=digits --top-k=2 --device=cpu",
        "eval": "eval target --model=digits --device=cpu",
        "eval_compare": "eval target --model=dapl --compare=digits --device=cpu",
        "adapt_shot": f"adapt --model=digits {shot_options} --out=adapted",
        "sample": "sample --model=digits --count=2 --seed=1 --device=cpu --out=samples",
        "shift": "shift target/3/0.png --domain=haze --out=shifted",
        "export": "export --model=trained --device=cpu --out=exported",
        "verify": "verify --model=digits --backend=onnxruntime --device=cpu",
        "inspect": "inspect adapted",
        "bench": "bench --model=classifier --backend=onnxruntime --device=cpu",
    }
    return {name: run_command(command_line) for name, command_line in command_lines.items()}


def compute_seeded_outputs():
    """Return numeric outputs by `KIND/CASE`, where KIND is a key of TOLERANCES."""
    outputs = {"sample/unpruned": compute_block_means("samples")}
    for mode in ("zero", "rewind"):
        api.sample(model="adapted", out=mode, count=2, seed=1, prune=mode, device="cpu")
        outputs[f"pruned_sample/{mode}"] = compute_block_means(mode)
    for domain in SHIFT_DOMAINS:
        api.shift("target/3/0.png", domain=domain, out=f"shift-{domain}", seed=1)
        outputs[f"shift/{domain}"] = compute_block_means(f"shift-{domain}")
    for backend in ("torch", "onnxruntime"):
        outputs[f"probabilities/{backend}"] = predict_probabilities("digits", backend)
    outputs["adapted/twins"] = predict_probabilities("adapted")
    return outputs


def list_attributes(result):
    return " ".join(name for name in dir(result) if not name.startswith("_"))


def collect_attributes():
    """Return the public attributes of the results that docs/api.md uses."""
    options = {"method": "bn", "steps": 1, "samples": 16, "guard": False, "export": False, "device": "cpu"}
    adaptation = api.adapt("target/3/0.png", model="classifier", out="batch-norm", **options)
    row = api.predict("target/3/0.png", model="digits", device="cpu").predictions[0]
    return {"adapt": list_attributes(adaptation), "prediction": list_attributes(row)}


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    """Module scope runs this before the function-scoped fixtures that shorten the adaptation."""
    directory = tmp_path_factory.mktemp("contract")
    write_digits(directory / "source", 2, (0, 0, 0), (255, 255, 255))
    write_digits(directory / "target", 10, (20, 30, 140), (230, 90, 20))  # DAPL requires 100 images
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        results = run_commands()
        # Through the API, since the exit status of `doctor` depends on the machine.
        results["doctor"] = json.loads(json.dumps(dataclasses.asdict(api.doctor())))
        bundle_names = ("imported", "trained", "exported", "adapted", "input-adapter", "dapl")
        return {
            "results": {name: describe_keys(result) for name, result in results.items()},
            "attributes": collect_attributes(),
            "bundles": {name: describe_bundle(name) for name in bundle_names},
            "outputs": compute_seeded_outputs(),
        }


def test_api_signatures_match_the_contract(subtests):
    members = {name: getattr(api, name) for name in api.__all__}
    functions = {name: member for name, member in members.items() if not inspect.isclass(member)}
    signatures = {name: describe_signature(function) for name, function in functions.items()}
    assert_section_matches("signatures", signatures, subtests)
    assert issubclass(api.SistaError, Exception)


def test_cli_options_match_the_contract(subtests):
    root = typer.main.get_command(cli.app)
    commands = {"sista-edge": root, **root.commands}
    options = {name: ", ".join(sorted(map(describe_option, command.params))) for name, command in commands.items()}
    assert_section_matches("options", options, subtests)


def test_results_bundles_and_seeded_outputs_match_the_contract(observed, subtests):
    """One test with subtests, so that only one pytest-xdist worker computes `observed`."""
    for section in ("results", "attributes", "bundles"):
        assert_section_matches(section, observed[section], subtests)
    expected = load_expected("outputs", observed["outputs"])
    assert sorted(observed["outputs"]) == sorted(expected)
    for name, values in observed["outputs"].items():
        tolerance = TOLERANCES[name.partition("/")[0]]
        with subtests.test(f"outputs: {name}"):
            np.testing.assert_allclose(values, expected[name], rtol=0, atol=tolerance)
