"""Notes on a run: sentences for the user, with a code for the program."""

from typing import Self


class Note(str):
    """A sentence that may be reworded, since the program goes only by its code."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        note = super().__new__(cls, text)
        note.code = code
        return note

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


ONE_MICRO_BATCH = Note(
    "one-micro-batch",
    "These tensors are those of the micro-batch with the largest loss. So a gradient here is only "
    "its share of the step's.",
)
IDLE_OPTIMIZER = Note(
    "idle-optimizer", "The optimizer stepped while none of its weights had a gradient."
)

_CODES_BY_OLD_OPENING = {
    "These tensors are those of the micro-batch with the largest loss.": ONE_MICRO_BATCH.code,
    "The optimizer stepped while none of its weights had a gradient.": IDLE_OPTIMIZER.code,
}


def code_of(note: str) -> str:
    """Empty for a note that is only ever shown."""
    return note.code if isinstance(note, Note) else ""


def note_of_old_dump(text: str) -> str:
    """Dumps of formats 1 and 2 hold only the sentence, as it was worded then."""
    for opening, code in _CODES_BY_OLD_OPENING.items():
        if text.startswith(opening):
            return Note(code, text)
    return text
