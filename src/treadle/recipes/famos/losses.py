"""Hungarian matching and the loss terms. P = Q parts at most; T = S * N points."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from treadle.recipes.famos.geometry import MIN_POINTS, PRISMATIC, REVOLUTE, STATIC
from treadle.recipes.famos.model import QUERIES, Output
from treadle.recipes.famos.settings import Model


class Targets:
    """A batch's answers, and the weight of each item in each term. The weights depend on no prediction."""

    def __init__(self, batch: Mapping[str, Tensor], shape: Model) -> None:
        self.batch, self.shape, kinds = batch, shape, batch["kinds"]
        self.labels = batch["labels"].flatten(1)
        self.members = (self.labels[..., None] == torch.arange(QUERIES, device=kinds.device)).float()  # (B, T, P)
        self.sizes = self.members.sum(1)
        # A point of a small part counts for more, since the scores count parts and not points.
        self.shares = self.members * self.sizes.clamp_min(MIN_POINTS)[:, None] ** -shape.balance
        seen = (self.sizes >= MIN_POINTS) | (kinds == STATIC)
        points = self.shares.sum(-1)
        self.weights = {
            "segmentation": points,
            "type": torch.ones_like(seen) if shape.voting else seen,
            "revolute": seen & (kinds == REVOLUTE),
            "prismatic": seen & (kinds == PRISMATIC),
            "span": seen & ~batch["spans"].isnan(),
        }
        if shape.voting:
            self.weights |= {"moving": points, "vote": points * (self.labels > 0)}

    def counts(self) -> dict[str, Tensor]:
        return {f"loss/{term}": weights.sum() for term, weights in self.weights.items()}


def match(costs: Tensor, present: Tensor) -> Tensor:
    """(B, P): the query of each part, by costs (B, P, Q). Parts that are not `present` take the queries left over."""
    host = (costs.detach() * present[..., None]).nan_to_num(0, 0, 0).cpu().numpy()
    return torch.stack([torch.from_numpy(linear_sum_assignment(each)[1]) for each in host]).to(costs.device)


def losses(output: Output, targets: Targets) -> dict[str, Tensor]:
    """Each term's mean over the items that `targets.counts` counts. Without any, it is zero but stays in the graph."""
    batch, surprise = targets.batch, -output.logits.flatten(1, 2).log_softmax(-1)
    queries = match(targets.shares.mT @ surprise, targets.sizes > 0)
    rows, parts = torch.arange(len(queries), device=queries.device)[:, None], targets.labels.clamp_min(0)
    kinds = batch["kinds"].clamp_min(STATIC)
    each = {
        "segmentation": surprise.gather(2, queries.gather(1, parts)[..., None])[..., 0],
        "type": F.cross_entropy(output.kinds[rows, queries].mT, kinds, reduction="none"),
        "revolute": (output.lines[rows, queries] - batch["lines"]).abs().mean(-1),
        "prismatic": (output.directions[rows, queries] - batch["lines"][..., :3]).abs().mean(-1),
        "span": (output.spans[rows, queries] - batch["spans"].nan_to_num()).abs(),
    }
    if output.votes:
        homes, moving = (torch.stack(layers) for layers in zip(*output.votes, strict=True))
        moves = (parts > 0).to(moving.dtype).expand_as(moving)
        each["moving"] = F.binary_cross_entropy_with_logits(moving, moves, reduction="none").mean(0)
        each["vote"] = (homes - batch["homes"][rows, parts]).abs().sum(-1).mean(0)
    return {
        f"loss/{term}": getattr(targets.shape.loss, term) * (each[term] * weights).sum() / weights.sum().clamp_min(1e-9)
        for term, weights in targets.weights.items()
    }
