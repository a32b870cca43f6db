"""What trying the quicker precisions has shown for one model and one accuracy, and the file in which that is kept."""

from importlib.util import find_spec
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from corkage.config.accuracy import Accuracy
from corkage.config.server_settings import ServerSettings
from corkage.engines.rungs import Rung
from corkage.servables.loading import ModelLoadSpec
from corkage.verification.cache_files import CacheFile, ModelContents
from corkage.verification.exactness import in_words

# A smaller gain is within the noise of a short measurement, and not worth any exactness.
LEAST_GAIN = 1.1


class TriedRung(NamedTuple):
    rung: Rung
    # This says why it must not serve.
    objection: str | None = None
    # These are its rate as a multiple of FP32's, and its worst figure in the accuracy's measure.
    speed: float | None = None
    figure: float | None = None
    # This names its quantised copy of the model.
    copy: str | None = None
    # If so, large JPEG files are also decoded at a reduced size.
    fast_decode: bool = False

    def __str__(self) -> str:
        return f"{self.rung}{' with fast_decode' * self.fast_decode}"


class Ladder(NamedTuple):
    rungs: tuple[TriedRung, ...] = ()
    # It was judged on this many samples, none of which it was calibrated on.
    samples: int = 0
    # This says why no rung could be tried.
    problem: str | None = None

    @property
    def chosen(self) -> TriedRung | None:
        return max((each for each in self.rungs if not each.objection), key=lambda each: each.speed or 0, default=None)

    def without_chosen(self, objection: str) -> "Ladder":
        struck = (each._replace(objection=objection) if each is self.chosen else each for each in self.rungs)
        return self._replace(rungs=tuple(struck))

    def summary(self, accuracy: Accuracy) -> str:
        """What was chosen, how much faster and how exact it is, and what stands against the other rungs."""
        passed_over = [f"not {each}, since {each.objection}" for each in self.rungs if each.objection]
        if not (chosen := self.chosen):
            return "; ".join(["FP32" + f", since {self.problem}" * bool(self.problem), *passed_over])
        exactness = "" if chosen.figure is None else f", with {in_words(accuracy, chosen.figure)}"
        gain = f"{chosen}, {chosen.speed:.1f} times as fast as FP32{exactness} on {self.samples} samples"
        return "; ".join([gain, *passed_over])


def describe_ladder(accuracy: Accuracy, ladder: Ladder | None) -> dict[str, Any]:
    """As `.../runtime` shows it. There is no ladder while the rungs are being tried."""
    chosen = ladder and ladder.chosen
    return {
        "stated": accuracy.stated,
        "is_settled": ladder is not None,
        "chosen": str(chosen) if chosen else "FP32",
        "summary": ladder.summary(accuracy) if ladder else "FP32, while quicker precisions are being tried",
        "samples": ladder.samples if ladder else 0,
        "tried": [
            {
                "precision": str(each),
                "speed": each.speed,
                accuracy.measure: each.figure,
                "objection": each.objection,
            }
            for each in (ladder.rungs if ladder else ())
        ],
    }


_STORED = TypeAdapter(Ladder)


def ladder_file(safe: ModelLoadSpec, contents: ModelContents, server: ServerSettings) -> CacheFile[Ladder]:
    """Streams, workers and the size of batches do not count, so that tuning those needs no new ladder."""
    settings, recipe, way = safe.settings, safe.recipe, safe.selection
    facts = [
        *contents.facts,
        settings.accuracy,
        settings.dynamic_batching and [settings.dynamic_batching.padding],
        (way.engine, way.target.members),
        recipe and (vars(recipe), settings.normalize),
        bool(find_spec("nncf")),
    ]
    return CacheFile(server.cache_folder / "ladders" if settings.allow_cache is not False else None, facts, _STORED)
