"""What a GGUF's file name says of its quantisation. Only its header can tell for certain."""

import re
from pathlib import Path
from typing import NamedTuple

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.formats.gguf.files import stem_of
from colibrid.formats.gguf.header import ENCODING_NAMES

_QUANT = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|(?:BF|FP?)(?:8|16|32)|(?:MX|NV)FP\d)\w*)", re.ASCII | re.I)
# Ternary and 1-bit types, one for activations, those that llama.cpp once repacked for Arm, and ik_llama.cpp's own.
_REFUSED = re.compile(r"TQ\d|Q1_0|Q8_1|Q4_0_[48]_[48]|IQ\d_(K|BN)|.*_R[48]$")
# Mixtures that are not named after their main encoding.
_MAIN_ENCODINGS = {
    "IQ2_S": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "IQ3_XS": "IQ3_S",
    "IQ3_M": "IQ3_S",
    "Q8_K_XL": "Q8_0",
    "UD-TQ1_0": "IQ1_S",
    "FP16": "F16",
    "FP32": "F32",
}


class QuantName(NamedTuple):
    model: str  # the rest of the name
    quant: str  # in upper case, such as UD-Q4_K_XL. Empty if the name has none

    @property
    def bits(self) -> int | None:
        digits = re.search(r"\d+", self.quant)
        return int(digits[0]) if digits else None

    @property
    def _main_type(self) -> str:
        plain = self.quant.removeprefix("UD-")
        return _MAIN_ENCODINGS.get(self.quant) or _MAIN_ENCODINGS.get(plain, plain)

    @property
    def encoding(self) -> str:
        """Our name for its main encoding. Empty if it has none, or we lack it."""
        supported = {ENCODINGS[each].kernels.upper(): each for each in ENCODING_NAMES.values()}
        if _REFUSED.match(self._main_type):
            return ""
        return next((supported[name] for name in supported if f"{self._main_type}_".startswith(f"{name}_")), "")

    @property
    def unsupported_encoding(self) -> str | None:
        """None for a name that we don't know, too: people coin them for mixes of the usual types."""
        return self._main_type if _REFUSED.match(self._main_type) else None


def quant_name_of(file: str) -> QuantName:
    stem = stem_of(Path(file).name)
    matches = list(_QUANT.finditer(stem))
    if not matches:
        return QuantName(stem, "")
    last = matches[-1]
    return QuantName(stem[: last.start()] + stem[last.end() :], last[1].upper())
