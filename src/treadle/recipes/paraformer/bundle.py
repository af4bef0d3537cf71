"""All that the weights need to be of use. It is stored as the run's assets."""

from dataclasses import asdict, dataclass
from typing import Any

import treadle
from treadle.recipes.paraformer.frontend import Cmvn, Frontend
from treadle.recipes.paraformer.settings import Objective, Shape
from treadle.recipes.paraformer.task import Paraformer
from treadle.recipes.paraformer.text import Vocabulary


@dataclass(frozen=True)
class Bundle:
    shape: Shape
    objective: Objective
    vocabulary: Vocabulary
    cmvn: Cmvn
    longest: int
    """The frames of the longest utterance that the model learned from."""

    @classmethod
    def of(cls, assets: dict[str, Any]) -> "Bundle":
        if "vocabulary" not in assets:
            raise treadle.InputError("These weights are not from the paraformer recipe. Name a run that is.")
        shape, objective = Shape(**assets["shape"]), Objective(**assets["objective"])
        return cls(shape, objective, Vocabulary(**assets["vocabulary"]), Cmvn(**assets["cmvn"]), assets["longest"])

    def assets(self) -> dict[str, Any]:
        return asdict(self)

    def task(self) -> Paraformer:
        return Paraformer(self.vocabulary, self.shape, self.objective)

    def frontend(self) -> Frontend:
        return Frontend(self.shape, self.cmvn)
