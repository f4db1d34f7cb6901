import pytest

from sista_edge.errors import UsageError
from sista_edge.runtime.system.torch_config import CPU
from sista_edge.runtime.train.plan import TrainingOptions, plan_training
from tests.helpers import import_random_classifier


def create_plan(data, directory, **options):
    return plan_training(TrainingOptions(data=data, output_directory=directory / "out", **options), CPU)


@pytest.mark.parametrize(("classifier_size", "expected_size"), [(28, 32), (64, 64)])
def test_gan_size_follows_a_reused_classifier(labeled, tmp_path, classifier_size, expected_size):
    bundle = import_random_classifier("test_resnet", classifier_size, tmp_path)
    assert create_plan(labeled / "3", tmp_path, classifier=bundle).gan.size == expected_size


@pytest.mark.parametrize(("classifier_size", "suggested_size"), [(112, 128), (224, 256)])
def test_large_gan_requires_an_explicit_size(labeled, tmp_path, classifier_size, suggested_size):
    bundle = import_random_classifier("test_resnet", classifier_size, tmp_path)
    with pytest.raises(UsageError, match=f"adapt needs none.*`size={suggested_size}`"):
        create_plan(labeled / "3", tmp_path, classifier=bundle)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"gan_size": 48}, "`size` must be one of"),
        ({"uses_gan": False, "gan_size": 64}, "use `classifier_size`"),
        ({"generator": "digits", "gan_width": 8}, "Omit `size` and `width`"),
        ({"classifier": "digits", "classifier_size": 64}, "Omit `classifier_size`"),
        ({"classifier": "digits", "generator": "digits"}, "nothing to train"),
        ({"classifier": "digits", "uses_gan": False}, "nothing to train"),
    ],
)
def test_invalid_options_are_rejected(labeled, tmp_path, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        create_plan(labeled, tmp_path, **options)
