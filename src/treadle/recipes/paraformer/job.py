"""From the settings to a job: the model's origin, the corpora, and what is derived from them."""

import itertools
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

import treadle
from treadle.names import matches
from treadle.recipes.paraformer.bundle import Bundle
from treadle.recipes.paraformer.corpus import paths_of, read_corpus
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
_FINE_TUNING: dict[str, Any] = {"epochs": 10, "eval_every": "1 epoch", "optimizer": {"name": "adam", "lr": 2e-4}}
_FINE_TUNING["schedule"] = {"name": "constant", "warmup": 20}


def _with_settings(part: Part, model: Model) -> Part:
    return replace(part, **model.model_dump(include={field.name for field in fields(part)}, exclude_none=True))


def _run_at(path: Path | None) -> treadle.Run | None:
    """The run that a folder, a checkpoint or a weights file belongs to."""
    try:
        return treadle.Run(path.parent if path.suffix == ".safetensors" else path) if path else None
    except treadle.InputError:
        return None


def _origin(settings: ParaformerSettings) -> tuple[Bundle | None, Path | None, list[Any]]:
    """The model that the run starts from, a FunASR folder or a run of this recipe, and where it lies. If that is
    gone, the run's own checkpoint stands in for it, with the `init_from` that it began with."""
    funasr = settings.model.funasr
    for path in map(Path.expanduser, [funasr] if funasr else [Path(source.path) for source in settings.init_from]):
        if not path.exists() and (own := _run_at(settings.run_dir)):
            return Bundle.of(own.assets), own.path, [source.model_dump() for source in own.settings.init_from]
        if funasr:
            return read_folder(path), path, []
        if run := _run_at(path):
            return Bundle.of(run.assets), path, []
    return None, None, []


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


def _corpora(data: Data, shape: Shape, evaluated: dict[str, Any] | None) -> tuple[Corpus | None, Corpus]:
    """`evaluated` are the assets of a run that is only being evaluated."""

    def load(path: Path, text: Path | None, trained_with: dict[str, Any] | None = None) -> Corpus:
        utterances = read_corpus(path, text, data, trained_with=trained_with)
        return Corpus.load(utterances, shape, data.max_seconds, data.skip_long and path is data.train)

    val = load(data.val, data.val_text, evaluated and evaluated["paths"]) if data.val else None
    if val and evaluated:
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
    base, origin, began_with = (Bundle.of(assets), "the run's weights", []) if assets else _origin(settings)
    excluded = [pattern for source in settings.init_from for pattern in source.exclude]
    renews = not assets and any(matches("decoder.output_layer.weight", pattern) for pattern in excluded)
    shape = _shape(model, data, base, origin)
    listed = (
        Vocabulary.read(data.tokens, data.seg_dict)
        if isinstance(data.tokens, Path) and not (assets or began_with)
        else None
    )
    cmvn = Cmvn.read(data.cmvn, shape) if data.cmvn and not (assets or began_with) else base.cmvn if base else None
    train, val = _corpora(data, shape, assets if evaluating else None)
    fitted_on = train or val
    if base and (assets or began_with or (data.tokens == "auto" and not renews)):
        vocabulary = base.vocabulary
    else:
        vocabulary = listed or Vocabulary.derive(fitted_on.texts, str(data.tokens))
    if not (base or data.cmvn or model.lfr_n):
        shape = _with_settings(_paced(shape, fitted_on, vocabulary), model)
    objective = _with_settings(base.objective if base else Objective(), model)
    longest = max(int(fitted_on.banks.lengths[fitted_on.ids].max()), base.longest if base else 0)
    bundle = Bundle(shape, objective, vocabulary, cmvn or Cmvn.fit(fitted_on.banks, fitted_on.ids, shape), longest)
    frontend = bundle.frontend()
    job = treadle.Job(
        bundle.task(),
        None,
        Speech(val, frontend, vocabulary, None),
        collate,
        assets=bundle.assets() | {"paths": paths_of(data)},
    )
    if train is None:
        return job
    speech = Speech(train, frontend, vocabulary, data.augment)
    job.train, job.lengths = _in_splits(speech, train, data.splits), speech.lengths
    job.notes = [] if evaluating else _coverage(train, vocabulary)
    if skipped := int((train.banks.lengths > data.max_seconds * FRAMES_PER_SECOND).sum()):
        job.notes = [*job.notes, f"Left out {skipped:,} utterances of over {data.max_seconds:g} s."]
    if data.train is None:
        job.notes = [f"No data.train given: training on generated speech, in {generated_corpus()}.", *job.notes]
    job.defaults = _defaults(settings, data.train is None, bool(model.funasr or settings.init_from))
    renewed = base is not None and base.vocabulary.tokens != vocabulary.tokens
    if model.funasr and not assets:
        exclude = (_TOKEN_LAYERS + ["ctc"] * bool(objective.ctc_weight)) * renewed
        initial = began_with or [{"path": str(model.funasr / "model.pt"), "exclude": exclude}]
        job.defaults = {**job.defaults, "init_from": initial}
    elif renewed and not renews:
        raise treadle.InputError(
            f"data.tokens gives another vocabulary than {origin} has. Leave it out, or start the token layers "
            f"afresh: init_from={{path: {origin}, exclude: [{', '.join(_TOKEN_LAYERS)}, ctc]}}"
        )
    return job
