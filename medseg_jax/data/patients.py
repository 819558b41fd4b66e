"""Telling patients apart, in one data set or across several."""

import re
import unicodedata


class Patient(str):
    """A name that may be shown and stored, which equals another's when their `identifier`s are alike.

    Letter case, separators and leading zeros make no difference: `001`, `1` and `1.0` are one patient, and
    so are `P-01` and `p1`. A DICOM patient's name is not their identifier, which stays in memory.
    """

    __slots__ = ("identity",)
    identity: str

    def __new__(cls, name: str, identifier: str | None = None) -> "Patient":
        if isinstance(name, Patient) and identifier is None:
            return name
        patient = super().__new__(cls, name)
        text = unicodedata.normalize("NFKC", identifier or name).casefold().strip()
        # A spreadsheet writes 1.0 for 1.
        parts = re.findall(r"\d+|[^\d\s_.-]+", re.sub(r"^(\d+)\.0+$", r"\1", text))
        patient.identity = " ".join(part.lstrip("0") or "0" for part in parts) or text
        return patient

    def __eq__(self, other: object) -> bool:
        return self.identity == other.identity if isinstance(other, Patient) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.identity)
