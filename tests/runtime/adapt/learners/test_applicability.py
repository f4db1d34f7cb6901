from dataclasses import replace

import pytest

from sista_edge.runtime.adapt.learners import PipelineState
from sista_edge.runtime.adapt.learners.batch_norm import ShotStatistics
from sista_edge.runtime.adapt.learners.clustering import Clustering
from sista_edge.runtime.adapt.learners.restoration import Restoration
from sista_edge.runtime.adapt.learners.twin_labels import TwinLabels

SOURCE_SHOT = PipelineState(
    has_identity_style=True,
    has_target_set=False,
    has_synthesized_content=True,
    has_trained_classifier=False,
    has_adapted_bundle=False,
)


@pytest.mark.parametrize(
    ("learner", "changes", "expected"),
    [
        (Restoration(epochs=1, steps=1), {}, False),
        (Restoration(epochs=1, steps=1), {"has_target_set": True}, False),
        (TwinLabels(epochs=1, crop_size=32), {}, True),
        (Clustering(epochs=1), {"has_target_set": True}, True),
        (ShotStatistics(), {}, True),
        (ShotStatistics(), {"has_synthesized_content": False}, False),
        (ShotStatistics(), {"has_synthesized_content": False, "has_trained_classifier": True}, True),
        (ShotStatistics(), {"has_target_set": True, "has_adapted_bundle": True}, False),
    ],
)
def test_applicability_depends_on_the_pipeline_state(learner, changes, expected):
    assert learner.is_applicable(replace(SOURCE_SHOT, **changes)) is expected
