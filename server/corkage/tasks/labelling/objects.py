"""An image in, the objects in it and their boxes out."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from corkage.config.fields import Number
from corkage.config.task_settings import DetectionSettings
from corkage.engines.interface import CompiledModel
from corkage.errors import LoadError, short_repr
from corkage.tasks.labelling.exchange import PipelineOptions
from corkage.tasks.labelling.image_recipe import ImageRecipe
from corkage.tasks.labelling.labels import scores_of
from corkage.tasks.labelling.pictures import PictureServable, Seen
from corkage_client.wire.datatypes import Array

# Each guess of these models has one class, and their last logit stands for no object.
_MODEL_TYPES = ("detr", "table-transformer")


class DetectionOptions(PipelineOptions):
    threshold: Annotated[Number, Field(ge=0, le=1)] = 0.5


def refuse_other_detectors(model_type: str) -> None:
    if model_type not in _MODEL_TYPES:
        raise LoadError(
            f"the task object_detection takes the model types {' and '.join(_MODEL_TYPES)}, and not "
            f"{short_repr(model_type)}. A Python handler can run it"
        )


class ObjectDetector(PictureServable):
    model_outputs: ClassVar[dict[str, int]] = {"logits": 3, "pred_boxes": 3}
    reply_name, options_class = "objects", DetectionOptions

    def __init__(self, model: CompiledModel, reason: str, settings: DetectionSettings, recipe: ImageRecipe) -> None:
        refuse_other_detectors(recipe.model_type)
        super().__init__(model, reason, settings, recipe)

    def class_count(self, logits: int) -> int:
        return logits - 1

    def scores(self, outputs: list[Array]) -> Array:
        return np.asarray(scores_of(outputs[0], "softmax")[:, :-1].max(0))

    def reply(self, seen: Seen, options: DetectionOptions) -> object:
        logits, boxes = seen.outputs
        scores = scores_of(logits, "softmax")[:, :-1]
        # A box is its centre and its size, as shares of the image.
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        pixels = (corners * np.array([seen.width, seen.height] * 2, np.float32)).astype(np.int64).tolist()
        return [
            {
                "score": scores[guess].max(),
                "label": self.names[scores[guess].argmax()],
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), pixels[guess], strict=True)),
            }
            for guess in np.flatnonzero(scores.max(1) > options.threshold).tolist()
        ]
