"""Commands that get, list and remove models."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click

from colibrid.cli.copies import add_mirrors, require_other_folders, verify_tower
from colibrid.cli.lookup import find_registered
from colibrid.common.documents import read_text
from colibrid.common.errors import ColibriError, NameTakenError, UnknownModelError
from colibrid.common.home import find_home, make_private
from colibrid.common.hub_ids import hub_id, names_gguf
from colibrid.common.sizes import format_flag, format_size
from colibrid.common.terminal import json_option, print_json, say, socket_option
from colibrid.convert.presets import DEFAULT_PRESET, PRESETS, default_quant, is_default
from colibrid.formats.manifest import UNFINISHED_FOLDER, VOCABULARIES, Manifest
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_model
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import connect_or_start
from colibrid.ipc.preflight import Preflight, require_loadable

name_option = click.option("--name", help="What to call the model. By default, the last part of its id or path.")
_KEPT_AS_IT_IS = "a GGUF is kept as it is, so it takes no --quant, --imatrix or --compress"


def _announce(verb: str, info: protocol.ModelInfo, as_json: bool = False) -> None:
    say(f"{verb} {info.name}: {info.family}, {info.quant}, {format_size(info.size_bytes)} in {info.path}")
    if Path(info.path).is_dir() and not any(Path(info.path, name).exists() for name in VOCABULARIES):
        say(f"Warning: {info.path} has no tokenizer.json. Copy the model's own there before you chat.")
    for warning in info.warnings:
        say(f"Warning: {warning}.")
    if as_json:
        print_json({"model": protocol.plain(info)})
    else:
        print(info.name)


def _read_template(path: Path) -> str:
    import jinja2

    from colibrid.common.chat_templates import environment

    source = read_text(path)
    try:
        environment().parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise ColibriError(f"{path}, line {error.lineno}: {error.message}") from error
    return source


def _without_weights(manifest: Manifest, documents: dict[str, str]) -> Preflight:
    from colibrid.formats.tables import shape_of

    experts = {each.layer: {name: x.shape for name, x in each.matrices.items()} for each in manifest.experts}
    shapes = {name: tensor.shape for name, tensor in manifest.dense.items()}
    shapes |= {name: shape_of(parts) for name, parts in manifest.tables.items()}
    return Preflight(documents, shapes, experts)


def _require_servable(manifest: Manifest, checks_templates: bool) -> None:
    from colibrid.formats.folders import documents_for
    from colibrid.formats.runs import lay_out
    from colibrid.formats.tasks import task_of

    model = _without_weights(manifest, documents_for(manifest))
    one_of_each_layer = {expert.layer: expert.matrices for expert in manifest.experts}
    model.served = [lay_out(tensors).placed for tensors in (manifest.dense, *one_of_each_layer.values())]
    model.checks_templates = checks_templates
    require_loadable(model)
    # ollama keeps a model's template outside its GGUF: in Go's template language, or in its own code.
    is_for_chats = task_of(model.documents) == "generation"
    if checks_templates and is_for_chats and manifest.first_file and "chat_template.jinja" not in model.documents:
        say(
            "Warning: this GGUF has no Jinja chat template, which chatting needs. Take chat_template.jinja from the "
            "original model on Hugging Face, and add it again with --chat-template FILE."
        )


def _locate(source: str) -> tuple[Path, str | None, list[str]]:
    """The model's path. For one of ollama's, also a better name than its blob's, and what the user should know."""
    from colibrid.formats.model_names import suggested_name
    from colibrid.formats.ollama_store import find_model, parse_name

    if os.path.lexists(source) or not (name := parse_name(source)):
        return Path(source), None, []
    blob, settings = find_model(name, source)
    note = f"Not taken from ollama: its {', '.join(settings)}. `ollama show {name} --modelfile` lists them."
    return blob, suggested_name(Path(name.short)), [note] if settings else []


def _is_registered(connection: Connection, path: Path) -> bool:
    from colibrid.formats.folders import model_path

    models = connection.ask(protocol.GetStatus(), protocol.Status).models
    return str(model_path(path.absolute())) in {model.path for model in models}


@contextmanager
def _reviewed(
    path: Path, mirrors: tuple[Path, ...], indexer_source: str | None, checks_templates: bool
) -> Iterator[str | None]:
    """Refuses a model that won't load. Yields the file of its new indexer, which stays only if the block succeeds."""
    from colibrid.formats.folders import model_path, read_manifest
    from colibrid.formats.indexer import with_indexer

    manifest = read_manifest(model_path(path))
    require_other_folders(Path(manifest.folder), list(mirrors))
    with ExitStack() as on_failure:
        if indexer_source is not None:
            from colibrid.convert.indexer import take_indexer

            file, is_new = take_indexer(manifest, indexer_source, find_home().models.with_name("indexers"))
            if is_new:
                on_failure.callback(file.unlink, missing_ok=True)
            manifest = with_indexer(manifest, file)
        try:
            _require_servable(manifest, checks_templates)
        except ColibriError as error:
            raise ColibriError(f"{manifest.path} won't load, so it is not added: {error}") from error
        yield manifest.indexer or None
        on_failure.pop_all()


def _warn_if_too_large(manifest: Manifest, budget: int) -> None:
    from colibrid.formats.blocks import Blocks
    from colibrid.planning.forecast import shape_of_files
    from colibrid.policy.placement import Placement

    needed = Placement.minimum_bytes([shape_of_files(Blocks(manifest)).cache])
    if needed > budget:
        say(f"Warning: this model needs --ram {format_flag(needed)}, and the daemon has {format_size(budget)}.")


def _check_fit(checkpoint: Manifest, quant: str, is_chosen: bool, budget: int) -> None:
    from colibrid.planning.forecast import shape_after_pull
    from colibrid.policy.placement import Placement

    cache = shape_after_pull(checkpoint, quant).cache
    needed = Placement.minimum_bytes([cache])
    if needed <= budget:
        return
    smallest = shape_after_pull(checkpoint, "int4").cache
    problem = (
        f"at {quant} this model's dense weights take {format_size(cache.fixed_bytes)} of RAM, and it needs "
        f"--ram {format_flag(needed)}. The daemon has {format_size(budget)}"
    )
    if quant != "int4":
        problem += f". With --quant int4 they take {format_size(smallest.fixed_bytes)}"
    if not is_chosen and Placement.minimum_bytes([smallest]) <= budget:
        raise ColibriError(f"{problem}, and fit. To convert it for another machine, give --quant {quant}")
    say(f"Warning: {problem}.")


@click.command(short_help="Download and quantise a model.")
@click.argument("source", required=False)
@name_option
@click.option("--quant", type=click.Choice(list(PRESETS)), help=f"[default: {DEFAULT_PRESET}]")
@click.option(
    "--imatrix",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Round more faithfully, by this importance matrix from llama.cpp.",
)
@click.option("--to", type=click.Path(path_type=Path), metavar="DIR", help="Write the model's files to this folder.")
@click.option("--compress", is_flag=True, help="Store experts with zstd. It pays on slow drives only.")
@json_option
@socket_option
def pull(
    source: str | None,
    name: str | None,
    quant: str | None,
    imatrix: Path | None,
    to: Path | None,
    compress: bool,
    as_json: bool,
    socket: Path | None,
) -> None:
    """Quantise a Hugging Face repository or a local checkpoint, and register it. REPO:QUANT downloads a GGUF as it is.

    int4-experts keeps everything but the experts at int8, and so all of a dense model. int4 is faster, int3-experts
    is smaller, and both are less faithful. int8 is nearly exact. If it is interrupted, the same command resumes it.
    An embedding or reranking model is quantised only with --quant.

    A repository of GGUFs without :QUANT lists them, with their speeds on this machine. No SOURCE suggests models.
    """
    from colibrid.cli.offers import show_offers
    from colibrid.hub.checkpoint import NoQuantError

    is_converting = quant is not None or imatrix is not None or compress
    if source is None:
        if is_converting:
            raise click.UsageError("--quant, --imatrix and --compress need a SOURCE to convert")
        show_offers(None, name, to, socket, as_json)
        return
    try:
        info, is_new = _pull(source, name, quant, imatrix, to, compress, socket)
    except NoQuantError as error:
        if is_converting:
            raise click.UsageError(_KEPT_AS_IT_IS) from None
        show_offers(error.hub, name, to, socket, as_json)
    else:
        _announce("Pulled" if is_new else "Already have", info, as_json)


def _pull(
    source: str,
    name: str | None,
    quant: str | None,
    imatrix: Path | None,
    to: Path | None,
    compress: bool,
    socket: Path | None,
) -> tuple[protocol.ModelInfo, bool]:
    """Also returns whether anything had to be fetched or converted."""
    from colibrid.convert.downloading import download
    from colibrid.convert.pull import pull
    from colibrid.formats.folders import model_path
    from colibrid.formats.model_names import check_name, suggested_name
    from colibrid.hub.checkpoint import require_checkpoint
    from colibrid.hub.files import HubFiles

    is_chosen = quant is not None
    origin = hub_id(source) or model_path(Path(source))
    is_gguf = isinstance(origin, str) and names_gguf(origin)
    if is_gguf and (is_chosen or imatrix or compress):
        raise click.UsageError(_KEPT_AS_IT_IS)
    if isinstance(origin, str) and not is_gguf and "gguf" in origin.lower():
        # A listing needs no daemon, name or folder. Only such names are asked about now, so that others work offline.
        require_checkpoint(HubFiles(origin))
    if name is None:
        named = Path(re.sub(":.*/", ":", str(origin)) if is_gguf else origin)
        name = suggested_name(named) + ("" if quant in (None, DEFAULT_PRESET) else f"-{quant}")
    target = (to or make_private(find_home().models) / check_name(name)).resolve()
    if str(target).encode(errors="replace").decode() != str(target):
        raise ColibriError(f"{str(target)!r} is not a UTF-8 path. Choose another with --to")
    with connect_or_start(socket) as connection, suppress(UnknownModelError):
        budget = connection.ask(protocol.GetStatus(), protocol.Status).ram.budget_bytes
        known = connection.ask(protocol.Find(check_name(name)), protocol.ModelInfo)
        folder = Path(known.path).parent if is_gguf else Path(known.path)
        is_same_quant = known.quant == quant if quant else is_default(known.quant)
        if to is None and known.pulled_from == str(origin) and (is_gguf or is_same_quant):
            target = folder
        elif folder != target:
            raise NameTakenError(name, known.path)

    def review(checkpoint: Manifest, documents: dict[str, str]) -> None:
        """A download may take days, so report what won't work before it starts."""
        require_loadable(_without_weights(checkpoint, documents))
        if is_gguf:
            _warn_if_too_large(checkpoint, budget)
        else:
            _check_fit(checkpoint, quant or default_quant(checkpoint, documents), is_chosen, budget)
        if documents.keys().isdisjoint(VOCABULARIES):
            say(f"Warning: {origin} has no tokenizer.json, and chatting will need one.")

    if is_gguf:
        target, is_new = download(str(origin), target, review)
    else:
        is_new = pull(origin, quant, target, compress, review, imatrix)
    with connect_or_start(socket) as connection:
        request = protocol.Add(str(target), name, pulled_from=str(origin), must_be_intact=True)
        info = connection.ask(request, protocol.ModelInfo)
        return info, _pull_tower(connection, info) or is_new


def _pull_tower(connection: Connection, info: protocol.ModelInfo) -> bool:
    """Returns whether one was fetched. The model answers text without it, so a failure is only a warning."""
    from colibrid.convert.towers import pull_tower
    from colibrid.formats.families import FAMILIES
    from colibrid.formats.folders import read_manifest
    from colibrid.formats.towers.manifest import NoTowerError

    try:
        is_new = bool(FAMILIES[info.family].tower) and pull_tower(read_manifest(Path(info.path)))
    except ColibriError as error:
        advice = "" if isinstance(error, NoTowerError) else ". The same command tries again"
        say(f"Warning: {info.name} takes no images: {error}{advice}.")
        return False
    if is_new:
        verify_tower(connection, info.name)  # for its checksums, while its bytes are fresh
    return is_new


@click.command(short_help="Serve a model's files where they lie.")
@click.argument("source", metavar="PATH", type=click.Path())
@name_option
@click.option(
    "--mirror",
    "mirrors",
    type=click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True),
    multiple=True,
    metavar="DIR",
    help="Also read from this copy on another drive. May be repeated.",
)
@click.option("--chat-template", type=click.Path(path_type=Path), metavar="FILE", help="Use this Jinja template.")
@click.option(
    "--indexer",
    metavar="SOURCE",
    help="For a GLM-5 model without an indexer: take it from this folder or hub repository of the original.",
)
@socket_option
def add(
    source: str,
    name: str | None,
    mirrors: tuple[Path, ...],
    chat_template: Path | None,
    indexer: str | None,
    socket: Path | None,
) -> None:
    """Register a GGUF, a checkpoint, a converted folder or a colibri container, to be served where it lies.

    PATH may also be the name of a model that ollama has, such as qwen3:30b.
    """
    path, default_name, notes = _locate(source)
    name = default_name if name is None else name
    template = _read_template(chat_template) if chat_template else None
    with connect_or_start(socket) as connection:
        # A name that is added again may have been given a template in place of the folder's.
        uses_folders_template = template == "" or (template is None and not _is_registered(connection, path))
        with _reviewed(path.absolute(), mirrors, indexer, uses_folders_template) as indexer_file:
            request = protocol.Add(str(path.absolute()), name, template, indexer=indexer_file, must_be_intact=True)
            info = connection.ask(request, protocol.ModelInfo)
        _announce("Added", info)
        for note in notes:
            say(note)
        if warning := connection.ask(protocol.Inspect(info.name), protocol.Details).warning:
            say(f"Warning: {warning}.")
        if mirrors:
            add_mirrors(connection, info.name, list(mirrors))


@click.command("list")
@json_option
@socket_option
def list_(as_json: bool, socket: Path | None) -> None:
    """List the registered models."""
    with connect_or_start(socket) as connection:
        models = connection.ask(protocol.GetStatus(), protocol.Status).models
    if as_json:
        print_json({"models": protocol.plain(models)})
    elif models:
        from colibrid.cli.views import show_models

        show_models(models)
    else:
        say("No models yet. `colibrid pull` suggests some for this machine.")
    for folder in sorted(find_home().models.glob(f"*/{UNFINISHED_FOLDER}")):
        say(f"{folder.parent} holds an unfinished pull. Run it again to finish it, or delete that folder.")


@click.command()
@click.argument("model", shell_complete=complete_model)
@socket_option
def rm(model: str, socket: Path | None) -> None:
    """Forget a model. Its files are deleted only if `pull` wrote them."""
    with connect_or_start(socket) as connection:
        info = find_registered(connection, model)
        sign = Path(info.path, "config.json") if Path(info.path).is_dir() else Path(info.path)
        was_there = sign.exists()
        connection.ask(protocol.Remove(info.name), protocol.Done)
    if sign.exists():
        fate = "stay in"
    elif was_there:
        fate = "are deleted from"
    else:
        fate = "were already gone from"
    say(f"Removed {info.name}. Its files {fate} {info.path}")
    if info.mirrors:
        say(f"Its mirrors' files stay in {', '.join(info.mirrors)}")


@click.command()
@click.argument("model", shell_complete=complete_model)
@socket_option
def unload(model: str, socket: Path | None) -> None:
    """Give a model's memory back. It stays registered."""
    with connect_or_start(socket) as connection:
        info = find_registered(connection, model)
        connection.ask(protocol.Unload(info.name), protocol.Done)
    say(
        f"Unloaded {info.name}, which had {format_size(info.ram_bytes)}."
        if info.ram_bytes
        else f"{model} is not loaded."
    )
