"""The entries of an image list, before any image is decoded."""

from dataclasses import dataclass, field

from fewshift.data.findings import Finding

# The values of the `picked` column.
INFORMATIVE, RANDOM = "informative", "random"
CONFIRMED = "confirmed"  # equal to the prediction that was shown
CORRECTED = "corrected"  # marked as a wrong prediction
PREDICTED = "predicted"  # a prediction that nobody changed or checked, which is not a label
REVIEWED = "reviewed"  # overrides the label of any other file
HELD_OUT = "held out"  # of a random sample; a test image even in a file given as --labeled
# Selected by whether the model was right, so they cannot estimate its accuracy.
SHOWN_WITH_PREDICTION = (CONFIRMED, CORRECTED)

# The markers in the `note` column, where `NOTE_SEPARATOR` separates them from the user's text.
CANNOT_TELL = "cannot tell"
NEW_CLASS = "new class"  # declares the row's label, as --new-class does
NOTE_MARKERS = (CANNOT_TELL, NEW_CLASS)
NOTE_SEPARATOR = ";"


@dataclass(frozen=True, slots=True)
class Row:
    path: str  # absolute; a str, because a million Path objects are slow and large
    label: str = ""  # empty if there is none
    group: str = ""
    picked: str = ""  # how fewshift selected it for labelling, if it did
    note: str = ""  # one of `NOTE_MARKERS`, or empty
    digest: str = ""  # of the image that was labelled, if the table has it

    @property
    def skipped(self) -> bool:
        return self.note == CANNOT_TELL and not self.label

    @property
    def answered(self) -> bool:
        return bool(self.label) or self.skipped

    @property
    def withdraws_label(self) -> bool:
        """Whether it leaves its image without a label, whatever another file gives it."""
        return self.picked == REVIEWED and not self.label


@dataclass(frozen=True)
class Listing:
    """The rows of one directory or table, one per path."""

    origin: str  # its name in messages
    rows: list[Row]
    findings: list[Finding] = field(default_factory=list)
    header: list[str] = field(default_factory=list)  # of a table

    @property
    def paths(self) -> list[str]:
        return [row.path for row in self.rows]
