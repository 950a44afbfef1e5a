"""Finding a model by name in ollama's store, where a manifest names the blob that is its GGUF."""

import os
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from colibrid.common.documents import read_json
from colibrid.common.errors import ColibriError
from colibrid.common.os_errors import describe

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
MAX_NAMES_SHOWN = 20

_TREES = ("manifests-v2", "manifests")  # of HOST/NAMESPACE/MODEL/TAG. Where both have a name, ollama reads the first
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_REGISTRY = "registry.ollama.ai"
_SAME_HOSTS = {"ollama.com": _REGISTRY, "huggingface.co": "hf.co"}
_MEDIA_TYPE = "application/vnd.ollama.image."
_SETTINGS = {"system": "system message", "messages": "opening messages", "params": "parameters"}

_Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}\Z")]


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: _Digest


class _Manifest(msgspec.Struct):
    """A model, or a list with one for each of ollama's engines. A list holds each of them whole, or its digest."""

    layers: list[_Layer] | None = None
    manifests: list["_Manifest"] = []
    digest: _Digest | None = None
    runner: str = ""


class OllamaName(NamedTuple):
    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def of(cls, host: str, namespace: str, model: str, tag: str) -> "OllamaName":
        """Case makes no difference to ollama."""
        host = host.lower() or _REGISTRY
        return cls(_SAME_HOSTS.get(host, host), namespace.lower() or "library", model.lower(), tag.lower() or "latest")

    @property
    def short(self) -> str:
        return f"{self.model}:{self.tag}".removesuffix(":latest")

    def __str__(self) -> str:
        return f"{self.host}/{self.namespace}/".removeprefix(f"{_REGISTRY}/").removeprefix("library/") + self.short


class OllamaModel(NamedTuple):
    blob: Path
    settings: list[str]  # what ollama keeps for it outside the blob


def parse_name(text: str) -> OllamaName | None:
    """None for what can only be a path."""
    match = _NAME.fullmatch(text)
    if not match or text.lower().endswith((".gguf", ".safetensors")):
        return None
    return OllamaName.of(*match.groups(""))


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [*([Path(chosen).absolute()] if chosen else []), Path.home() / ".ollama/models", SERVICE_STORE]


def _manifests_in(store: Path) -> dict[OllamaName, Path]:
    trees = [store / each.name for each in store.iterdir() if each.name in _TREES]
    # A name in a later tree replaces the same in an earlier one.
    files = (file for tree in sorted(trees, key=lambda each: -_TREES.index(each.name)) for file in tree.glob("*/*/*/*"))
    return {OllamaName.of(*file.parts[-4:]): file for file in files}


def _blob(store: Path, digest: str) -> Path:
    return store / "blobs" / digest.replace(":", "-")


def _variants(store: Path, file: Path) -> list[list[_Layer]]:
    """The layers of each engine's model, llama.cpp's first. ollama downloads only those that it runs."""
    manifest = read_json(file, _Manifest)
    variants = []
    for each in sorted(manifest.manifests, key=lambda each: each.runner != "llamacpp") or [manifest]:
        if each.layers:
            variants.append(each.layers)
        elif each.digest and _blob(store, each.digest).exists():
            variants.append(read_json(_blob(store, each.digest), _Manifest).layers or [])
    return variants


def _model_in(store: Path, file: Path, name: OllamaName) -> OllamaModel:
    problem = "is not a GGUF: it may be for MLX, or in ollama's cloud. Choose another of its tags"
    for layers in _variants(store, file):
        kinds = [layer.media_type.removeprefix(_MEDIA_TYPE) for layer in layers]
        if "model" not in kinds:
            continue
        blob = _blob(store, layers[kinds.index("model")].digest)
        if "adapter" in kinds:
            problem = f"has a LoRA adapter, which is not supported. For the model without it, add {blob}"
        elif kinds.count("model") > 1:
            problem = "is split into several blobs, which is not supported. Add the GGUF files that it was made from"
        elif not blob.exists():
            problem = f"lacks its blob, {blob}. Run `ollama pull {name}`"
        else:
            return OllamaModel(blob, [words for kind, words in _SETTINGS.items() if kind in kinds])
    raise ColibriError(f"ollama's {name} {problem}")


def find_model(name: OllamaName, typed: str) -> OllamaModel:
    """From the first store that has it. `typed` is the user's spelling, which may have been meant as a path."""
    known: set[str] = set()
    problems = []
    for store in _stores():
        try:
            manifests = _manifests_in(store)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            problems.append(f"One of its stores can't be read: {describe(error)}")
            continue
        if name in manifests:
            return _model_in(store, manifests[name], name)
        known |= set(map(str, manifests))
    closest = sorted(known, key=lambda each: (name.model not in each, each))[:MAX_NAMES_SHOWN]
    more = f", and {len(known) - len(closest)} more" if len(known) > len(closest) else ""
    advice = f"It has: {', '.join(closest)}{more}" if known else "If its models lie elsewhere, set OLLAMA_MODELS"
    raise ColibriError(". ".join([f"{typed} does not exist, and ollama has no model of that name", *problems, advice]))
