"""FunASR's model folders, read and written."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml

import treadle
from treadle.files import writing
from treadle.media.outputs import REMEDY
from treadle.media.text import read_text
from treadle.names import flatten
from treadle.recipes.paraformer.bundle import Bundle
from treadle.recipes.paraformer.frontend import Cmvn
from treadle.recipes.paraformer.settings import Objective, Shape
from treadle.recipes.paraformer.text import UNKNOWN, Vocabulary

# For each of our settings: FunASR's keys, which must agree, with the value that each has when it is left out.
_SHAPE: dict[str, dict[str, Any]] = {
    "width": {"encoder_conf.output_size": 256, "predictor_conf.idim": None},
    "heads": {"encoder_conf.attention_heads": 4, "decoder_conf.attention_heads": 4},
    "hidden": {"encoder_conf.linear_units": 2048, "decoder_conf.linear_units": 2048},
    "encoder_blocks": {"encoder_conf.num_blocks": 6},
    "decoder_blocks": {"decoder_conf.num_blocks": 6, "decoder_conf.att_layer_num": 6},
    "kernel": {"encoder_conf.kernel_size": 11, "decoder_conf.kernel_size": 21},
    "lfr_m": {"frontend_conf.lfr_m": 1},
    "lfr_n": {"frontend_conf.lfr_n": 1},
    "bins": {"frontend_conf.n_mels": 80},
    "dither": {"frontend_conf.dither": 1.0},
    "end_token": {"model_conf.predictor_bias": 0},
    "tail": {"predictor_conf.tail_threshold": 0.0},
}
# Of these the first key decides, since they leave the weights' meaning alone.
_OBJECTIVE: dict[str, dict[str, Any]] = {
    "dropout": {"encoder_conf.dropout_rate": 0.1, "decoder_conf.dropout_rate": 0.1},
    "attention_dropout": {
        "encoder_conf.attention_dropout_rate": 0.0,
        "decoder_conf.self_attention_dropout_rate": 0.0,
        "decoder_conf.src_attention_dropout_rate": 0.0,
    },
    "ctc_weight": {"model_conf.ctc_weight": 0.5},
    "count_weight": {"model_conf.predictor_weight": 0.0},
    "sampling_ratio": {"model_conf.sampling_ratio": 0.2},
    "label_smoothing": {"model_conf.lsm_weight": 0.0},
    "per_token": {"model_conf.length_normalized_loss": False},
}
# The one variant that this recipe has. The first must be stated, and the others are FunASR's defaults.
_STATED = {
    "model": "Paraformer",
    "encoder": "SANMEncoder",
    "encoder_conf.input_layer": "pe",
    "decoder": "ParaformerSANMDecoder",
    "predictor": "CifPredictorV2",
    "predictor_conf.l_order": 1,
    "predictor_conf.r_order": 1,
    "frontend": "WavFrontend",
    "tokenizer": "CharTokenizer",
}
_USUAL = {
    "model_conf.share_embedding": False,
    "encoder_conf.normalize_before": True,
    "encoder_conf.sanm_shfit": 0,
    "encoder_conf.selfattention_layer_type": "sanm",
    "decoder_conf.normalize_before": True,
    "decoder_conf.sanm_shfit": 0,
    "predictor_conf.threshold": 1.0,
    "predictor_conf.smooth_factor": 1.0,
    "predictor_conf.noise_threshold": 0,
    "frontend_conf.fs": 16000,
    "frontend_conf.window": "hamming",
    "frontend_conf.frame_length": 25,
    "frontend_conf.frame_shift": 10,
    "frontend_conf.snip_edges": True,
    "frontend_conf.upsacle_samples": True,
    "normalize": None,
}
_LONGEST = 2048
"""FunASR drops utterances of more frames."""
_MARK = "# Exported by Treadle.\n"


def _config(path: Path) -> dict[str, Any]:
    try:
        nested = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise treadle.InputError(f"{path} is not valid YAML: {error}") from None
    config = flatten(nested) if isinstance(nested, dict) else {}
    for key, wanted in (_STATED | _USUAL).items():
        if (found := config.get(key, _USUAL.get(key))) != wanted:
            raise treadle.InputError(
                f"{path} has {key}: {found}, and only {wanted} can be imported. Give a plain SAN-M Paraformer."
            )
    return config


def _file(folder: Path, stated: Any, *names: str) -> Path | None:
    """A published folder holds its files. FunASR's output folder only names them in its config."""
    paths = [folder / name for name in (*names, *([stated] if isinstance(stated, str) else []))]
    return next(
        (path for path in (*paths, *([Path(stated)] if isinstance(stated, str) else [])) if path.is_file()), None
    )


def read_folder(folder: Path) -> Bundle:
    """All but the weights, which `init_from` reads."""
    path = folder / "config.yaml"
    if not folder.is_dir():
        raise treadle.InputError(
            f"model.funasr: {folder} is not a folder. Download a hub's model first, and name its folder."
        )
    config, values = _config(path), {}
    for name, keys in (_SHAPE | _OBJECTIVE).items():
        found = {key: config.get(key, default) for key, default in keys.items()}
        first, *others = found.values()
        if not isinstance(first, (int, float)) or (name in _SHAPE and any(other != first for other in others)):
            raise treadle.InputError(f"{path} has {found}. Only a model in which that is one number can be imported.")
        values[name] = type(getattr(Shape if name in _SHAPE else Objective, name))(first)
    shape, objective = Shape(**{n: values[n] for n in _SHAPE}), Objective(**{n: values[n] for n in _OBJECTIVE})
    tokens = _file(folder, config.get("tokenizer_conf.token_list"), "tokens.json", "tokens.txt")
    stated_cmvn = config.get("frontend_conf.cmvn_file")
    cmvn = _file(folder, stated_cmvn, "am.mvn")
    stated_pieces = config.get("tokenizer_conf.seg_dict")
    pieces = _file(folder, stated_pieces, "seg_dict")
    for name, lacks in (
        ("tokens.json", not tokens),
        ("am.mvn", stated_cmvn and not cmvn),
        ("seg_dict", stated_pieces and not pieces),
    ):
        if lacks:
            raise treadle.InputError(f"{folder} has no {name}. Copy it there from the model that it was trained from.")
    assert tokens is not None
    size = shape.bins * shape.lfr_m
    statistics = Cmvn.read(cmvn, shape) if cmvn else Cmvn([0.0] * size, [1.0] * size)
    return Bundle(shape, objective, Vocabulary.read(tokens, pieces), statistics, _LONGEST)


def config_of(bundle: Bundle) -> dict[str, Any]:
    ours = vars(bundle.shape) | vars(bundle.objective) | {"end_token": int(bundle.shape.end_token)}
    flat = _STATED | _USUAL | {key: ours[name] for name, keys in (_SHAPE | _OBJECTIVE).items() for key in keys}
    config: dict[str, Any] = {"tokenizer_conf": {"unk_symbol": UNKNOWN, "split_with_space": True}}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    return config


def write_folder(bundle: Bundle, weights: dict[str, torch.Tensor], folder: Path) -> None:
    vocabulary = bundle.vocabulary
    (folder / "config.yaml").write_text(_MARK + yaml.safe_dump(config_of(bundle), sort_keys=False))
    (folder / "tokens.json").write_text(json.dumps(vocabulary.tokens))
    (folder / "am.mvn").write_text(bundle.cmvn.as_kaldi())
    # FunASR needs a seg_dict to train on tokens that are words, and looks them up in lower case.
    words = {token.lower(): token for token in vocabulary.tokens[3:] if not token.endswith("@@")}
    lines = (f"{word} {pieces}\n" for word, pieces in (vocabulary.pieces or words).items())
    (folder / "seg_dict").write_text("".join(lines), encoding="utf-8")
    torch.save({"state_dict": weights}, folder / "model.pt")


def export(run: treadle.Run, output: Path, which: str) -> None:
    """Write the folder whole. Only an earlier export is replaced."""
    config = output / "config.yaml"
    names = {"config.yaml", "tokens.json", "am.mvn", "seg_dict", "model.pt"}
    held = {path.name for path in output.glob("*")}
    if output.is_file() or (held and not (held == names and read_text(config).startswith(_MARK))):
        raise treadle.InputError(f"{output} exists, and is no earlier export. Name a new folder with -o.")
    with writing(output, REMEDY):
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=output.absolute().parent) as draft:
            write_folder(Bundle.of(run.assets), run.weights(which), Path(draft))
            for name in names:
                shutil.move(Path(draft, name), output / name)
