"""Converting a checkpoint shard by shard. One from the hub is on the drive only a shard or two at a time."""

from pathlib import Path

import xxhash
from msgspec import UNSET

from colibri_kernels import ARITHMETIC_VERSION, KernelError
from colibri_kernels.cpu.pool import Pool
from colibrid.common.durable import write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.machine import default_threads
from colibrid.common.sizes import format_size
from colibrid.common.terminal import progress_bars, say
from colibrid.convert import writer
from colibrid.convert.finalising import finalise
from colibrid.convert.importance import Importance
from colibrid.convert.plan import plan_shards, plan_steps
from colibrid.convert.presets import preset_named
from colibrid.convert.staging_folder import ConversionProgress, StagingFolder
from colibrid.convert.storage import require_space
from colibrid.formats.converted import CHECKSUMS_FILE, ConvertedMetadata, format_for
from colibrid.formats.folders import read_documents
from colibrid.formats.manifest import Manifest
from colibrid.hub.checkpoint import Repository


class Conversion:
    def __init__(
        self,
        checkpoint: Manifest,
        repository: Repository | None,
        quant: str,
        imatrix: Path | None,
        staging: StagingFolder,
    ) -> None:
        self._importance = Importance(imatrix, checkpoint) if imatrix else None
        self._checkpoint = checkpoint
        self._repository = repository
        self._staging = staging
        shards = plan_shards(checkpoint, preset_named(quant))
        self._shards = shards.all
        self._largest_layer_bytes = max((layer.nbytes for layer in shards.layers), default=0)
        self._steps = plan_steps(self._shards)
        headers = xxhash.xxh3_128_hexdigest(b"".join(shard.header for shard in self._shards))
        self.plan_digest = f"{headers}-{ARITHMETIC_VERSION}-{writer.ROUNDING_VERSION}"

    def is_intact(self) -> bool:
        """Whether the files that an earlier try wrote to are whole. Once there are checksums, sizes may change."""
        folder = self._staging.converted
        paths = [folder / shard.file for shard in self._shards]
        sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
        return all(sizes) if (folder / CHECKSUMS_FILE).exists() else sizes == [shard.nbytes for shard in self._shards]

    def require_space(self, progress: ConversionProgress) -> None:
        sizes = [shard.nbytes for shard in self._shards]
        # Compressing writes a layer anew beside the old one, once the downloads are gone.
        temporary = [self._largest_layer_bytes if progress.compress else 0]
        if repository := self._repository:
            temporary += [
                repository.missing_bytes(step.present) for step in self._steps if step.file not in progress.done
            ]
        needed = sum(sizes) + max(temporary) - self._staging.used_bytes()
        require_space(self._staging.target, needed, "the conversion", "choose another drive with --to")

    def run(self, progress: ConversionProgress) -> ConvertedMetadata:
        folder = self._staging.converted
        if not (folder / CHECKSUMS_FILE).exists():
            self._convert(progress)
        self._staging.keep_downloads(set())
        documents = self._repository.documents() if self._repository else read_documents(Path(self._checkpoint.folder))
        for name, text in documents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_durably(folder / name, [text.encode()])
        metadata = ConvertedMetadata(
            format=format_for(planned.encoding for shard in self._shards for planned in shard.contents),
            quant=progress.quant,
            source=progress.source,
            revision=progress.revision,
            digest="",
            shards=[shard.file for shard in self._shards],
            documents=list(documents),
            compressed=progress.compress,
            imatrix=progress.imatrix or UNSET,
        )
        return finalise(folder, metadata, documents)

    def _convert(self, progress: ConversionProgress) -> None:
        try:
            pool = Pool(default_threads())
        except KernelError as error:
            raise ColibriError(str(error)) from error
        left = [step for step in self._steps if step.file not in progress.done]
        missing = self._repository.missing_bytes(step.file for step in left) if self._repository else 0
        self._announce(progress, missing)
        with pool, progress_bars() as bar:
            downloaded = bar("Downloading", missing)
            advance = bar("Converting", sum(step.source_bytes for step in left))
            if not progress.done:
                for shard in self._shards:
                    writer.create(shard, self._staging.converted)
            for step in left:
                if self._repository:
                    self._staging.keep_downloads(set(step.present))
                    for file in step.present:
                        self._checkpoint.stamps[file] = self._repository.download(
                            file, self._staging.downloads, downloaded
                        )
                writer.write(self._checkpoint, step.tasks, self._importance, self._staging.converted, pool, advance)
                progress.done.append(step.file)
                self._staging.save_progress(progress)

    def _announce(self, progress: ConversionProgress, missing: int) -> None:
        if progress.done:
            say(f"Resuming: {len(progress.done)} of {len(self._steps)} shards are converted")
        if missing:
            say(f"Downloading {progress.source} ({format_size(missing)}), one shard at a time")
        mtp = "; the MTP head at int8" if self._checkpoint.mtp_layer is not None else ""
        preset = preset_named(progress.quant)
        if self._checkpoint.experts:
            say(f"Converting to {progress.quant}: {preset.summary}{mtp}; norms and routers at float32")
        else:
            say(f"Converting to {progress.quant}: {preset.dense_summary}; norms at float32")
        if any(planned.is_repacked for shard in self._shards for planned in shard.contents):
            say("The matrices that have 4 bits already keep their values.")
        if self._checkpoint.tables:
            say("Its n-gram table keeps 8 bits. That stays on disk, and is read by the row.")
        if self._importance and self._importance.lacking:
            say(
                f"Warning: the importance matrix has nothing for {self._importance.lacking} of the layers with experts."
            )
        for warning in self._checkpoint.warnings:
            say(f"Warning: {warning}.")
