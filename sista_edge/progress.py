"""The event through which progress and losses leave the library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, unique
from typing import NamedTuple, Self, SupportsFloat

type ProgressCallback = Callable[[str, int, int], None]
"""The public callback. It receives the stage's label, the completed units and the total, or 0 if unknown."""


@unique
class Stage(Enum):
    """The member identifies a stage, and its value is only displayed."""

    LOAD_BUNDLE = "Loading the bundle"
    IMPORT_CLASSIFIER = "Importing the classifier"
    IMPORT_GENERATOR = "Importing the generator"
    IMPORT_ENCODER = "Importing the encoder"
    READ_IMAGES = "Reading images"
    READ_SOURCE_IMAGES = "Reading source images"
    READ_TARGET_IMAGES = "Reading target images"
    READ_VALIDATION_IMAGES = "Reading validation images"

    TRAIN_CLASSIFIER = "Classifier"
    WARM_UP_GENERATOR = "Generator warm-up"
    TRAIN_GENERATOR = "Generator"
    TRAIN_ENCODER = "Encoder"
    MEASURE_COVERAGE = "Measuring the generator's class coverage"

    SAMPLE_HELD_OUT = "Sampling held-out images"
    SYNTHESIZE_CONTENT = "Synthesizing source-like images"
    INVERT_SHOTS = "Inverting the shot"
    FIT_FILTERS = "Fitting the style filters"
    SEARCH_STYLE = "Estimating the shot's style"
    FINETUNE_GENERATOR = "Fine-tuning the generator"
    SAMPLE = "Sampling"
    SAMPLE_REPLAY = "Sampling source images for replay"
    TRAIN_ADAPTER = "Training the input adapter"
    ADAPT_CLASSIFIER = "Adapting the classifier"
    SELECT_SIZE = "Selecting the network's input size"
    ADAPT_STATISTICS = "Adapting the batch-norm statistics"
    LABEL_SOURCE_IMAGES = "Labeling source images"
    LABEL_TARGET_IMAGES = "Labeling target images"
    ENCODE_TARGET_IMAGES = "Finding similar target images"
    FIT_CLUSTERS = "Training on the target's clusters"
    FIT_MIXTURE = "Fitting the Gaussian mixture"
    DAPL = "DAPL"
    VALIDATE = "Checking the result"
    RENDER_PREVIEW = "Rendering the preview"

    EXPORT_CLASSIFIER = "Exporting and verifying"
    EXPORT_GENERATOR = "Exporting the generator"
    BUILD_ENGINE = "Building an engine"
    VERIFY_ENGINE = "Verifying an engine"

    PREDICT = "Predicting"
    SHIFT = "Shifting"
    TIME_BACKENDS = "Timing the backends"
    TEST_BACKENDS = "Testing each backend"


class ProgressEvent(NamedTuple):
    """Either `done` of `total` units of `stage`, or the `loss` of one of its steps."""

    stage: Stage
    done: int = 0
    total: int = 0  # 0 if unknown
    detail: str = ""
    loss: SupportsFloat | None = None  # a tensor stays on its device, so that reporting does not synchronize

    @property
    def label(self) -> str:
        return f"{self.stage.value}: {self.detail}" if self.detail else self.stage.value


class Progress:
    """Sends each event to all `listeners`. With none, it reports nothing."""

    def __init__(self, *listeners: Callable[[ProgressEvent], None]) -> None:
        self.listeners = listeners

    @classmethod
    def from_callback(cls, callback: ProgressCallback | None) -> Self:
        """Wrap a public `callback`, which receives no losses."""
        if callback is None:
            return cls()

        def call_callback(event: ProgressEvent) -> None:
            if event.loss is None:
                callback(event.label, event.done, event.total)

        return cls(call_callback)

    def emit_event(self, event: ProgressEvent) -> None:
        for listener in self.listeners:
            listener(event)

    def report_units(self, stage: Stage, done: int, total: int, detail: str = "") -> None:
        self.emit_event(ProgressEvent(stage, done, total, detail))

    def report_loss(self, stage: Stage, loss: SupportsFloat) -> None:
        self.emit_event(ProgressEvent(stage, loss=loss))

    @contextmanager
    def report_stage(self, stage: Stage, detail: str = "") -> Iterator[None]:
        """Report the block as the single unit of `stage`."""
        self.report_units(stage, 0, 1, detail)
        yield
        self.report_units(stage, 1, 1, detail)

    def track_range(
        self, stage: Stage, total: int, *, start: int = 0, step: int = 1, detail: str = ""
    ) -> Iterator[int]:
        """Yield `range(start, total, step)`, and report each index as the completed units of `stage`."""
        for index in range(start, total, step):
            self.report_units(stage, index, total, detail)
            yield index
        self.report_units(stage, total, total, detail)


SILENT = Progress()
