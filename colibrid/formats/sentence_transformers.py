"""The files in which sentence-transformers says how a model's hidden states become an embedding or a score."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import msgspec

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import shown

MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
TRANSFORMER = "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"

Documents = Mapping[str, str]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older files have a switch for each mode. The results of several lie end to end, in this order.
_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling"}  # we read no others
_UNSUPPORTED = {
    TRANSFORMER: (
        *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
        *("model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs"),
    ),
    SETTINGS: ("truncate_dim",),
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """The library's own classes have moved between its packages."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Pooling(msgspec.Struct):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], msgspec.Meta(min_length=1, max_length=6)] | None = None
    include_prompt: bool = True


class TransformerModule(msgspec.Struct):
    max_seq_length: Annotated[int, msgspec.Meta(gt=0)] | None = None
    do_lower_case: bool = False
    modality_config: dict[str, object] = {}


class _Settings(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Activations(msgspec.Struct):
    """Where earlier versions kept a reranker's activation, in config.json."""

    sentence_transformers: _Settings = msgspec.field(default_factory=_Settings)
    sbert_ce_default_activation_function: str | None = None


class Pipeline(NamedTuple):
    """What surrounds the model's forward pass."""

    prompt: str  # goes before each text, or before a reranker's query
    pooling: tuple[PoolingMode, ...]
    normalises: bool = False
    has_sigmoid: bool = False


def _refuse(file: str, key: str, value: object) -> NoReturn:
    raise ColibriError(f"{file} sets {key} to {shown(value)}, which is not supported")


def _modules(documents: Documents) -> list[_Module]:
    return parse_json(documents.get(MODULES, "[]"), list[_Module], MODULES)


def has_pooling(documents: Documents) -> bool:
    return any(module.name == "Pooling" for module in _modules(documents))


def transformer_module(documents: Documents) -> TransformerModule:
    return parse_json(documents.get(TRANSFORMER, "{}"), TransformerModule, TRANSFORMER)


def _checked_modules(documents: Documents, supported: list[str], needed: int) -> list[str]:
    """Their names, which must be the first `needed` or more of `supported`."""
    modules = _modules(documents)
    names = [module.name for module in modules]
    if modules and names != supported[: max(needed, len(names))]:
        listed = ", ".join(names)
        raise ColibriError(f"{MODULES} lists {listed:.200}. Supported, in this order: {', '.join(supported)}")
    for module in modules:
        if module.path != _FOLDERS.get(module.name, module.path):
            _refuse(MODULES, f"the path of {module.name}", module.path)
    return names


def _checked_settings(documents: Documents) -> _Settings:
    for file, keys in _UNSUPPORTED.items():
        given = parse_json(documents.get(file, "{}"), dict[str, Any], file)
        for key in filter(given.get, keys):
            _refuse(file, key, given[key])
    for modality in transformer_module(documents).modality_config.keys() - {"text"}:
        _refuse(TRANSFORMER, "one of modality_config", modality)  # with `message`, texts go through a chat template
    return parse_json(documents.get(SETTINGS, "{}"), _Settings, SETTINGS)


def _default_prompt(settings: _Settings) -> str:
    name = settings.default_prompt_name
    if name and name not in settings.prompts:
        raise ColibriError(f"{SETTINGS} has no prompt named {shown(name)}, which is its default_prompt_name")
    return settings.prompts.get(name or "") or ""


def _pooling_modes(documents: Documents, prompt: str) -> tuple[PoolingMode, ...]:
    if POOLING not in documents:
        raise ColibriError(f"{MODULES} calls for {POOLING}, which is missing. Download or copy that too")
    pooling = parse_json(documents[POOLING], _Pooling, POOLING)
    if prompt and not pooling.include_prompt:
        _refuse(POOLING, "include_prompt", False)
    if pooling.pooling_mode:
        return (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else tuple(pooling.pooling_mode)
    switches = parse_json(documents[POOLING], dict[str, Any], POOLING)
    return tuple(mode for key, mode in _SWITCHES.items() if switches.get(key)) or ("mean",)


def embedding_pipeline(documents: Documents, is_causal: bool) -> Pipeline:
    """With no list of modules, it is the mean, as in sentence-transformers."""
    names = _checked_modules(documents, ["Transformer", "Pooling", "Normalize"], needed=2)
    prompt = _default_prompt(_checked_settings(documents))
    modes = _pooling_modes(documents, prompt) if names else ("mean",)
    if is_causal and modes != ("lasttoken",):
        raise ColibriError(f"{POOLING} asks for {' and '.join(modes)} pooling. A causal model supports only lasttoken")
    return Pipeline(prompt, modes, normalises="Normalize" in names)


def reranking_pipeline(documents: Documents) -> Pipeline:
    _checked_modules(documents, ["Transformer"], needed=1)
    settings = _checked_settings(documents)
    earlier = parse_json(documents["config.json"], _Activations, "config.json")
    given = (
        settings.activation_fn
        or earlier.sentence_transformers.activation_fn
        or earlier.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    activation = given.rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise ColibriError(f"this reranker's activation is {shown(given)}. Supported: Sigmoid, Identity")
    return Pipeline(_default_prompt(settings), ("cls",), has_sigmoid=activation == "Sigmoid")
