"""The quantisations in a GGUF repository, and how each would do on this machine.

A header takes several MB, so only one quantisation's is read. The others are taken to be the same model, with every
tensor larger or smaller in proportion to their files.
"""

import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from colibrid.common.errors import ColibriError, DownloadError
from colibrid.common.hub_ids import is_hub_id
from colibrid.formats.blocks import Blocks
from colibrid.formats.gguf.files import models_among, split_names, stem_of
from colibrid.formats.gguf.model import documents_of
from colibrid.formats.gguf.quant_names import QuantName, quant_name_of
from colibrid.hub.files import PARALLEL_REQUESTS, HubFiles
from colibrid.hub.gguf import GgufRepository, choose
from colibrid.planning.forecast import scaled, shape_of_files
from colibrid.planning.offers import Advice, Machine, Offer, offer_of

MAX_LISTED = 256
MAX_READ = 3  # A second header is read if the first is refused, or if the repository holds several models.
# More bits than Q4_K_M's are worth having only where speed is to spare, and more than Q8_0's never.
USUAL_BITS, MOST_BITS = 4.8, 9.0
AMPLE_SPEED = 20  # tokens a second


@dataclass
class _Quantisation:
    name: QuantName
    offer: Offer
    bits: float = 0  # for each weight, once that is known

    @property
    def model(self) -> str:
        return self.name.model.lower()

    @property
    def is_open(self) -> bool:
        return not (self.bits or self.offer.problem)


def _source_of(file: str, models: list[str], repository: str) -> str | None:
    """The shortest REPO:QUANT that means this file."""
    stem = stem_of(file)
    endings = [stem[match.end() :] for match in re.finditer(r"^|[-./]", stem)]
    for quant in (quant_name_of(file).quant, *reversed(endings)):
        with suppress(ColibriError):
            if is_hub_id(f"{repository}:{quant}") and choose(models, repository, quant) == file:
                return f"{repository}:{quant}"
    return None


def _from_names(hub: HubFiles) -> list[_Quantisation]:
    models = models_among(hub.names)
    if len(models) > MAX_LISTED:
        raise ColibriError(
            f"{hub.name} holds {len(models)} GGUF models, and at most {MAX_LISTED} are listed. "
            f"Name one, as in {hub.name}:Q4_K_M"
        )
    present = set(hub.names)

    def quantisation(first: str) -> _Quantisation:
        name = quant_name_of(first)
        files = split_names(first)
        source = _source_of(first, models, hub.name)
        offer = Offer(source or f"{hub.name}:{first}", sum(hub.size_of(file) for file in files if file in present))
        if absent := [file for file in files if file not in present]:
            offer.problem = f"lacks {absent[0]}"
        elif encoding := name.unsupported_encoding:
            offer.problem = f"{encoding} is not supported"
        elif not source:
            offer.problem = "its name can't follow a colon: download it, and `colibrid add` it"
        return _Quantisation(name, offer)

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:  # Some of the hub's mirrors must be asked for each size.
        return list(threads.map(quantisation, models))


def _most_typical(listed: list[_Quantisation]) -> _Quantisation:
    """Of the model with the most quantisations, the usual choice. The others' sizes lie on both sides of it."""
    counts = Counter(each.model for each in listed)
    return min(listed, key=lambda x: (-counts[x.model], x.name.quant != "Q4_K_M", abs((x.name.bits or 8) - 4)))


def _estimate(sample: _Quantisation, listed: list[_Quantisation], hub: HubFiles, machine: Machine) -> None:
    """Read the sample's header, for itself and for the other quantisations of the same model."""
    alike = [each for each in listed if each.is_open and each.model == sample.model]
    refused = [sample]
    try:
        repository = GgufRepository(sample.offer.source, hub=hub)
        headers = repository.headers
        refused = alike  # They share their architecture, options and tokenizer.
        documents_of(headers)
        refused = [sample]
        blocks = Blocks(repository.manifest)
    except DownloadError:
        raise
    except ColibriError as error:
        if refused is alike and all(each.model == sample.model for each in listed):
            raise
        for each in refused:
            each.offer.problem = str(error).partition(". Supported:")[0]
        return
    shape = shape_of_files(blocks)
    weights = sum(math.prod(entry.shape) for header in headers for entry in header.entries.values())
    whole_bytes = repository.download_bytes
    head_bytes = whole_bytes - sample.offer.download_bytes  # of an MTP head apart, which comes with each
    for each in alike:
        each.bits = 8 * each.offer.download_bytes / weights
        nbytes = each.offer.download_bytes + head_bytes
        each.offer = offer_of(
            each.offer.source, nbytes, scaled(shape, nbytes / whole_bytes, each.name.encoding), machine
        )


def _recommended(listed: list[_Quantisation]) -> str | None:
    usable = [each for each in listed if each.bits and not each.offer.problem]
    ample = [
        each
        for each in usable
        if USUAL_BITS < each.bits <= MOST_BITS and (each.offer.tokens_per_second or 0) >= AMPLE_SPEED
    ]
    if ample:
        return max(ample, key=lambda each: each.bits).offer.source
    return min(usable, key=lambda each: abs(each.bits - USUAL_BITS)).offer.source if usable else None


def list_quantisations(hub: HubFiles, machine: Machine) -> Advice:
    listed = sorted(_from_names(hub), key=lambda each: (each.model, each.offer.download_bytes))
    for _ in range(MAX_READ):
        if unknown := [each for each in listed if each.is_open]:
            _estimate(_most_typical(unknown), listed, hub, machine)
    return Advice([each.offer for each in listed], _recommended(listed))
