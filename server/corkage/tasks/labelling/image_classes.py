"""An image in, its best classes out."""

from typing import Annotated, ClassVar

from pydantic import Field

from corkage.config.fields import Integer
from corkage.tasks.labelling.exchange import ClassOptions
from corkage.tasks.labelling.labels import best_classes, scores_of
from corkage.tasks.labelling.pictures import PictureServable, Seen
from corkage_client.wire.datatypes import Array


class ImageClassOptions(ClassOptions):
    top_k: Annotated[Integer, Field(ge=1)] | None = 5


class ImageClassifier(PictureServable):
    model_outputs: ClassVar[dict[str, int]] = {"logits": 2}
    reply_name, options_class = "classes", ImageClassOptions

    def scores(self, outputs: list[Array]) -> Array:
        labels = self.recipe.labels
        # Unlike the pipeline for text, that for images knows no regression.
        labels = labels._replace(problem_type=None) if labels.problem_type == "regression" else labels
        return scores_of(outputs[0], labels.function_for(len(self.names)))

    def reply(self, seen: Seen, options: ImageClassOptions) -> object:
        function = options.function_to_apply
        scores = scores_of(seen.outputs[0], function) if function else self.scores(seen.outputs)
        return best_classes(scores, self.names, options.top_k)
