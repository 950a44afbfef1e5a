"""From a hub id or a local checkpoint to a converted folder, which has its metadata only once it is complete."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from colibrid.common.errors import ColibriError
from colibrid.common.terminal import say
from colibrid.convert import importance, staging_folder
from colibrid.convert.conversion import Conversion
from colibrid.convert.presets import default_quant, is_default
from colibrid.convert.staging_folder import ConversionProgress, StagingFolder
from colibrid.convert.storage import locked, names_in
from colibrid.convert.writer import BadWeightsError
from colibrid.formats.checkpoint import read_checkpoint
from colibrid.formats.converted import METADATA_FILE, ConvertedMetadata, read_metadata
from colibrid.formats.folders import read_documents
from colibrid.formats.manifest import FLOATS, UNFINISHED_FOLDER, Manifest
from colibrid.formats.partial_copies import require_layers
from colibrid.hub.checkpoint import Repository

# Sees the checkpoint's headers and documents before any weights are read, and may refuse.
Review = Callable[[Manifest, dict[str, str]], None]
ELSEWHERE = "Choose another --name, and another --to if you gave one"


class Recipe(NamedTuple):
    """How to convert. A pull is finished, or resumed, only by the same one."""

    quant: str | None  # None for the model's default
    compress: bool
    imatrix: Path | None
    imatrix_digest: str

    def gives(self, quant: str) -> bool:
        return quant == self.quant if self.quant else is_default(quant)


def _with_imatrix(digest: object, recipe: Recipe) -> str:
    if not digest:
        return "without --imatrix"
    return "with another --imatrix" if recipe.imatrix else "with --imatrix"


def _revision_of(checkpoint: Manifest) -> str:
    """Without devices and inodes, which change when a drive is plugged in again."""
    stamps = {file: (stamp.size, stamp.modified_ns) for file, stamp in checkpoint.stamps.items()}
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(stamps))


def _check_same(metadata: ConvertedMetadata, source: Path | str, recipe: Recipe, target: Path) -> None:
    """The hub isn't asked, so that a model that is here works offline."""
    advice = f"{ELSEWHERE}, or `colibrid rm` the old one"
    if metadata.source != str(source) or not recipe.gives(metadata.quant):
        raise ColibriError(f"{target} already holds {metadata.source} at {metadata.quant}. {advice}")
    if (metadata.imatrix or "") != recipe.imatrix_digest:
        made = _with_imatrix(metadata.imatrix, recipe)
        raise ColibriError(f"{target} already holds {metadata.source}, pulled {made}. {advice}")
    if recipe.compress and not metadata.compressed:
        raise ColibriError(f"{target} already holds {metadata.source}, not compressed. {advice}")
    if isinstance(source, Path) and _revision_of(read_checkpoint(source)) != metadata.revision:
        raise ColibriError(f"{source} has changed since it was converted into {target}. {advice}")


def _earlier_try(staging: StagingFolder, source: str, recipe: Recipe) -> ConversionProgress | None:
    earlier = staging.progress()
    if not earlier or not earlier.done:
        return None
    is_same_imatrix = earlier.imatrix == recipe.imatrix_digest
    is_same = (earlier.source, earlier.compress) == (source, recipe.compress) and recipe.gives(earlier.quant)
    if not (is_same and is_same_imatrix):
        flags = "no --quant" if earlier.quant in FLOATS else f"--quant {earlier.quant}"
        flags += " --compress" if earlier.compress else ""
        flags += "" if is_same_imatrix else f", {_with_imatrix(earlier.imatrix, recipe)}"
        raise ColibriError(
            f"{staging.target} holds an unfinished pull of {earlier.source} with {flags}. Run that again to finish it, "
            f"or delete {staging.folder}. Or else: {ELSEWHERE.lower()}"
        )
    return earlier


def _convert(staging: StagingFolder, source: Path | str, recipe: Recipe, review: Review) -> ConvertedMetadata:
    quant, compress, imatrix, imatrix_digest = recipe
    earlier = _earlier_try(staging, str(source), recipe)
    repository = None
    if earlier and (metadata := staging.finished_metadata()):
        return metadata
    if isinstance(source, Path):
        require_layers(source)
        checkpoint = read_checkpoint(source)
    else:
        # A repository may get new commits during the days that a large download takes.
        repository = Repository(source, earlier.revision if earlier else None)
        if repository.is_container:
            raise ColibriError(
                f"{source} is a colibri container, which needs no conversion. "
                f"Run `hf download {source} --local-dir DIR`, and then `colibrid add DIR`"
            )
        checkpoint = repository.manifest(staging.downloads)
    if compress and not checkpoint.experts:
        raise ColibriError(f"--compress is for experts, and {source} has no experts. Leave it out")
    documents = repository.documents() if repository else read_documents(Path(checkpoint.folder))
    quant = quant or default_quant(checkpoint, documents)
    if imatrix and quant in FLOATS:
        raise ColibriError(f"--imatrix is for rounding, and {source} is rounded only with --quant. Add that")
    conversion = Conversion(checkpoint, repository, quant, imatrix, staging)
    revision = repository.revision if repository else _revision_of(checkpoint)
    progress = ConversionProgress(
        staging_folder.FORMAT_VERSION,
        str(source),
        revision,
        quant,
        compress,
        conversion.plan_digest,
        [],
        imatrix_digest,
    )
    if earlier and replace(earlier, done=[]) == progress and conversion.is_intact():
        progress = earlier
    else:
        review(checkpoint, documents)
        if earlier:
            say(f"Starting again: {source}, colibrid or the files in {staging.folder} have changed since the last try")
        if staging.progress() != progress:  # or a first shard that was downloaded would be lost
            staging.start(progress)
    conversion.require_space(progress)
    try:
        return conversion.run(progress)
    except BadWeightsError as error:
        staging.keep_downloads(set())
        kept = f". The work so far is kept for another try. To give up, delete {staging.folder}"
        raise ColibriError(f"{error}{kept}" if progress.done else str(error)) from error
    except KeyboardInterrupt:
        if staging.has_work():
            say(f"\nThe work so far is in {staging.folder}. The same command resumes it.")
        raise
    except ColibriError as error:
        raise ColibriError(f"{error}. Once that is mended, run the same command to resume") from error


def _require_vacant(staging: StagingFolder) -> None:
    target = staging.target
    metadata = staging.finished_metadata()
    ours = {UNFINISHED_FOLDER, *(Path(name).parts[0] for name in (metadata.files if metadata else ()))}
    if target.exists() and not target.is_dir():
        raise ColibriError(f"{target} is in the way: it is not a folder. {ELSEWHERE}")
    if strays := sorted(names_in(target) - ours):
        advice = "Move it away, and the unfinished pull there can go on" if staging.has_work() else ELSEWHERE
        raise ColibriError(f"{target / strays[0]} is in the way: a pull needs a new or empty folder. {advice}")


def pull(
    source: Path | str,
    quant: str | None,
    target: Path,
    compress: bool = False,
    review: Review = lambda *_: None,
    imatrix: Path | None = None,
) -> bool:
    """`source` is a checkpoint's folder or a hub id. False if `target` already holds that very conversion."""
    staging = StagingFolder(target)
    recipe = Recipe(quant, compress, imatrix, importance.digest_of(imatrix) if imatrix else "")
    is_new = not target.exists()
    if isinstance(source, Path) and not source.is_dir():
        raise ColibriError(f"{source} is a GGUF, which needs no conversion. `colibrid add` serves it as it is")
    if isinstance(source, Path) and (source / METADATA_FILE).exists():
        raise ColibriError(f"{source} is already converted. `colibrid add` serves it as it is")
    require_layers(target)
    if (target / METADATA_FILE).exists():
        _check_same(read_metadata(target), source, recipe, target)
        if staging.folder.exists():
            staging.remove()
        return False
    _require_vacant(staging)
    target.mkdir(parents=True, exist_ok=True)
    with locked(target, "pull"):
        try:
            staging.move_into_target(_convert(staging, source, recipe, review))
        finally:
            if not staging.has_work():
                staging.remove()
                with suppress(OSError):
                    if is_new:
                        target.rmdir()
    return True
