"""HuBERT and wav2vec2 from transformers, cut to their first layers."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import treadle
from treadle.errors import brief, listed
from treadle.recipes.sylber.frames import HOP, MARGIN, valid_frames
from treadle.recipes.sylber.settings import Model

_KINDS = ("hubert", "wav2vec2")
_OLD_NAMES = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}
_PREFIX = re.compile(r"^(net\.)?(speech_model|hubert|wav2vec2)\.")
_LAYER = re.compile(r"encoder\.layers\.(\d+)\.")


class _MaskedNorm(nn.Module):
    """The first convolution's norm over time, without the padding, which would otherwise reach every frame."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        self.steps: list[int] = []

    def forward(self, hidden: Tensor) -> Tensor:
        """(batch, channels, steps), of which each row has `self.steps` real ones."""

        def normalised(rows: Tensor) -> Tensor:
            return nn.functional.group_norm(rows, hidden.shape[1], self.weight, self.bias, self.eps)

        if min(self.steps) == hidden.shape[2]:
            return normalised(hidden)
        rows = (normalised(row[..., :steps]) for row, steps in zip(hidden.split(1), self.steps, strict=True))
        return torch.cat([nn.functional.pad(row, (0, hidden.shape[2] - row.shape[2])) for row in rows])


class PretrainedEncoder(nn.Module):
    """`net` has the names of transformers' bare model, and so those of `sylber.ckpt`."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net
        first = net.feature_extractor.conv_layers[0]
        if isinstance(first.layer_norm, nn.GroupNorm):
            first.layer_norm = _MaskedNorm(first.layer_norm)

    def forward(self, samples: Tensor, frames: Tensor) -> Tensor:
        """(batch, samples) with margins, and each row's real frames, to (batch, time, width)."""
        config, lengths = self.net.config, frames * HOP + 2 * MARGIN
        if isinstance(norm := self.net.feature_extractor.conv_layers[0].layer_norm, _MaskedNorm):
            norm.steps = ((lengths - config.conv_kernel[0]) // config.conv_stride[0] + 1).tolist()
        return self.net(samples, valid_frames(lengths, samples.shape[1]).long()).last_hidden_state


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Without transformers' report of the heads and layers that are left out on purpose."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except treadle.InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise treadle.InputError(
            f"model.encoder: cannot load '{name}'. Give a model's name on the Hub, or a folder with its config.json; "
            f"a single file of weights goes in model.weights. ({brief(error)})"
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _cut(config: Any, layers: int | None, available: int) -> None:
    """Keep the first layers, and turn off what only pre-training uses."""
    if config.model_type not in _KINDS:
        raise treadle.InputError(f"model.encoder is a {config.model_type} model. Give a HuBERT or wav2vec2 model.")
    strides = config.conv_stride
    field = 1 + sum((kernel - 1) * math.prod(strides[:n]) for n, kernel in enumerate(config.conv_kernel))
    if math.prod(strides) != HOP or not HOP < field <= 2 * HOP:
        raise treadle.InputError(
            f"model.encoder takes {field} samples every {math.prod(strides)}. Give one with the usual 400 every {HOP}."
        )
    if (layers or 0) > available:
        raise treadle.InputError(f"model.layers is {layers}, but the encoder has only {available}. Lower it.")
    config.update({"num_hidden_layers": layers or available, "add_adapter": False})
    config.update({"apply_spec_augment": False, "mask_time_prob": 0.0, "mask_feature_prob": 0.0})


def _bare_name(name: str) -> str:
    module, _, leaf = _PREFIX.sub("", name).rpartition(".")
    return f"{module}.{_OLD_NAMES.get(leaf, leaf)}"


def _from_file(path: str, config: Any, layers: int | None) -> Any:
    """Every weight must be there: a file that loads in part would train without complaint, and badly."""
    try:
        saved = {_bare_name(name): value for name, value in treadle.read_weights(path).items()}
    except treadle.InputError as error:
        raise treadle.InputError(f"model.weights: {str(error).removeprefix('init_from: ')}") from None
    found = {int(match[1]) for name in saved if (match := _LAYER.match(name))}
    _cut(config, layers, len(found) or config.num_hidden_layers)
    net = transformers.AutoModel.from_config(config, dtype=torch.float32)
    wanted = net.state_dict()
    if wrong := [name for name, value in wanted.items() if name not in saved or saved[name].shape != value.shape]:
        raise treadle.InputError(
            f"model.weights: {path} lacks, or has another shape for, {listed(wrong, 3)}. Give a state dict of "
            "transformers' HubertModel or, for another architecture than HuBERT-base, name that in model.encoder."
        )
    net.load_state_dict({name: saved[name] for name in wanted})
    return net


def load_pretrained(settings: Model) -> PretrainedEncoder:
    name = settings.encoder or ""
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False) if name else None
    if settings.weights is not None:
        return PretrainedEncoder(_from_file(settings.weights, config or transformers.HubertConfig(), settings.layers))
    assert config is not None
    _cut(config, settings.layers, config.num_hidden_layers)
    with _loading(name):
        net, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    if missing := sorted(report["missing_keys"]):
        raise treadle.InputError(f"model.encoder: '{name}' lacks {listed(missing, 3)}. Give a whole model.")
    return PretrainedEncoder(net)


def describe(encoder: PretrainedEncoder) -> dict[str, Any]:
    """The architecture, as JSON data for `rebuild`."""
    return {key: value for key, value in encoder.net.config.to_dict().items() if not key.startswith("_")}


def rebuild(description: dict[str, Any]) -> PretrainedEncoder:
    """With fresh weights, and without the network."""
    config = transformers.AutoConfig.for_model(**description)
    return PretrainedEncoder(transformers.AutoModel.from_config(config, dtype=torch.float32))
