"""From the settings to a job: the model's origin, the corpora, and what is derived from them."""

import itertools
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

import treadle
from treadle.recipes.paraformer.bundle import Bundle
from treadle.recipes.paraformer.corpus import read_corpus
from treadle.recipes.paraformer.data import Corpus, Speech, collate
from treadle.recipes.paraformer.frontend import FRAMES_PER_SECOND, Cmvn
from treadle.recipes.paraformer.funasr import read_folder
from treadle.recipes.paraformer.generated import generated_corpus
from treadle.recipes.paraformer.settings import Data, Model, Objective, ParaformerSettings, Shape
from treadle.recipes.paraformer.text import Vocabulary

Part = TypeVar("Part", Shape, Objective)
_MOST_HELD_OUT = 2000
_FUNASR_FRONTEND = Shape(bins=80, lfr_m=7, lfr_n=6)
"""What an am.mvn is nearly always made for."""
_TOKEN_LAYERS = ["decoder.embed", "decoder.output_layer"]
_GENERATED = {"steps": 300}
_FINE_TUNING = {"epochs": 10, "eval_every": "1 epoch", "optimizer": {"name": "adam", "lr": 2e-4}}


def _with_settings(part: Part, model: Model) -> Part:
    return replace(part, **model.model_dump(include={field.name for field in fields(part)}, exclude_none=True))


def _origin(settings: ParaformerSettings) -> tuple[Bundle, Path] | None:
    """The model that the run starts from: a FunASR folder, or a run of this recipe."""
    if folder := settings.model.funasr:
        return read_folder(folder.expanduser()), folder
    for path in (Path(source.path).expanduser() for source in settings.init_from if not source.exclude):
        if any((path / name).exists() for name in ("checkpoints", "manifest.json", "model.json")):
            return Bundle.of(treadle.Run(path).assets), path
    return None


def _shape(model: Model, data: Data, base: Bundle | None, origin: object) -> Shape:
    shape = _with_settings(base.shape if base else _FUNASR_FRONTEND if data.cmvn else Shape(), model)
    if base and (changed := [n for n, value in vars(shape).items() if value != getattr(base.shape, n)]):
        raise treadle.InputError(
            f"model.{changed[0]} is {getattr(shape, changed[0])}, but {getattr(base.shape, changed[0])} in {origin}. "
            "Leave it out, or use the default preset, which sets no shape."
        )
    if shape.width % shape.heads:
        raise treadle.InputError(f"model.width, {shape.width}, must be a multiple of model.heads, {shape.heads}.")
    return shape


def _corpora(data: Data, shape: Shape, evaluating: bool) -> tuple[Corpus | None, Corpus]:
    def load(path: Path, text: Path | None) -> Corpus:
        return Corpus.load(read_corpus(path, text, data), shape, data.max_seconds)

    val = load(data.val, data.val_text) if data.val else None
    if val and evaluating:
        return None, val
    if data.train is None:
        folder = generated_corpus()
        return load(folder / "train.jsonl", None), val or load(folder / "val.jsonl", None)
    train = load(data.train, data.train_text)
    if not val and len(train.ids) < 2:
        raise treadle.InputError(f"{data.train} has one utterance, so none can be held out. Give more, or data.val.")
    return (
        (train, val) if val else train.hold_out(min(_MOST_HELD_OUT, max(1, round(data.val_fraction * len(train.ids)))))
    )


def _in_splits(speech: Speech, corpus: Corpus, splits: int) -> Any:
    if splits == 1:
        return speech
    sizes = [len(list(rows)) for _, rows in itertools.groupby(corpus.utterances[i].manifest for i in corpus.ids)]
    if splits > len(sizes):
        raise treadle.InputError(f"data.splits={splits} needs as many manifests, and data.train has {len(sizes)}.")
    borders = itertools.pairwise(part * len(sizes) // splits for part in range(splits + 1))
    return treadle.Splits(speech, [sum(sizes[start:end]) for start, end in borders])


def _sample(corpus: Corpus, vocabulary: Vocabulary) -> dict[int, list[int]]:
    """The tokens of up to 20,000 utterances."""
    ids = corpus.ids[:: -(-len(corpus.ids) // 20_000)].tolist()
    return {index: vocabulary.encode(corpus.utterances[index].text) for index in ids}


def _paced(shape: Shape, corpus: Corpus, vocabulary: Vocabulary) -> Shape:
    """CTC and CIF need more inputs than tokens, and letters come faster than words do."""
    encoded = _sample(corpus, vocabulary)
    frames_per_token = int(corpus.banks.lengths[list(encoded)].sum()) // max(1, sum(map(len, encoded.values())))
    step = min(shape.lfr_n, max(2, frames_per_token // 2))
    return replace(shape, lfr_n=step, lfr_m=step + 1)


def _coverage(corpus: Corpus, vocabulary: Vocabulary) -> list[str]:
    """Notes on the training set. It is refused if the vocabulary cannot spell it."""
    encoded = _sample(corpus, vocabulary)
    unknown = sum(ids.count(vocabulary.unknown) for ids in encoded.values()) / max(1, sum(map(len, encoded.values())))
    minutes = corpus.banks.lengths[corpus.ids].sum() / FRAMES_PER_SECOND / 60
    notes = [f"{len(corpus.ids):,} utterances, {minutes:,.1f} minutes; {len(vocabulary.tokens):,} tokens."]
    if unknown:
        first = corpus.utterances[next(index for index, ids in encoded.items() if vocabulary.unknown in ids)]
        notes += [f"{unknown:.1%} of the transcripts' tokens are not in the vocabulary, first in {first.source.where}."]
        if unknown > 0.5:
            raise treadle.InputError(f"{notes[-1]} Give a token list for this language, or data.tokens=characters.")
    return notes


def _defaults(settings: ParaformerSettings, generated: bool, fine_tuning: bool) -> dict[str, Any]:
    small = yaml.safe_load(Path(__file__).with_name("small.yaml").read_text())
    defaults = {key: value for key, value in small.items() if key not in ("defaults", "data")}
    changes: dict[str, Any] = _FINE_TUNING if fine_tuning else _GENERATED if generated else {}
    defaults = {key: value for key, value in defaults.items() if key != "steps" or not fine_tuning} | changes
    for name in ("optimizer", "schedule"):  # Their arguments would not suit another kind.
        section = getattr(settings, name)
        if "name" in section.model_fields_set and section.name != defaults[name]["name"]:
            del defaults[name]
    if settings.batch_length:
        defaults["batch_size"] = 1024  # So that the length alone ends a step.
    return defaults


def make_job(settings: ParaformerSettings, assets: dict[str, Any] | None, evaluating: bool) -> treadle.Job:
    """See `build`."""
    data, model = settings.data, settings.model
    base, origin = (Bundle.of(assets), "the run's weights") if assets else _origin(settings) or (None, None)
    shape = _shape(model, data, base, origin)
    listed = Vocabulary.read(data.tokens, data.seg_dict) if isinstance(data.tokens, Path) and not assets else None
    cmvn = Cmvn.read(data.cmvn, shape) if data.cmvn and not assets else base.cmvn if base else None
    train, val = _corpora(data, shape, evaluating)
    fitted_on = train or val
    if base and (assets or data.tokens == "auto"):
        vocabulary = base.vocabulary
    else:
        vocabulary = listed or Vocabulary.derive(fitted_on.texts, str(data.tokens))
    if not (base or data.cmvn or model.lfr_n):
        shape = _with_settings(_paced(shape, fitted_on, vocabulary), model)
    objective = _with_settings(base.objective if base else Objective(), model)
    longest = max(int(fitted_on.banks.lengths.max()), base.longest if base else 0)
    bundle = Bundle(shape, objective, vocabulary, cmvn or Cmvn.fit(fitted_on.banks, fitted_on.ids, shape), longest)
    frontend = bundle.frontend()
    job = treadle.Job(bundle.task(), None, Speech(val, frontend, vocabulary, None), collate, assets=bundle.assets())
    if train is None:
        return job
    speech = Speech(train, frontend, vocabulary, data.augment)
    job.train, job.lengths = _in_splits(speech, train, data.splits), speech.lengths
    job.notes = [] if evaluating else _coverage(train, vocabulary)
    if data.train is None:
        job.notes = [f"No data.train given: training on generated speech, in {generated_corpus()}.", *job.notes]
    job.defaults = _defaults(settings, data.train is None, bool(model.funasr or settings.init_from))
    renewed = base is not None and base.vocabulary.tokens != vocabulary.tokens
    if model.funasr and not assets:
        exclude = (_TOKEN_LAYERS + ["ctc"] * bool(objective.ctc_weight)) * renewed
        job.defaults = {**job.defaults, "init_from": [{"path": str(model.funasr / "model.pt"), "exclude": exclude}]}
    elif renewed:
        raise treadle.InputError(
            f"data.tokens gives another vocabulary than {origin} has. Leave it out, or start the token layers "
            f"afresh: init_from={{path: {origin}, exclude: [{', '.join(_TOKEN_LAYERS)}, ctc]}}"
        )
    return job
