"""The error about one example."""

from hf_pack.core.text import printable


class BadExample(ValueError):
    """Whoever knows the dataset's files fills in the `place`, and corrects the `index` to count their records."""

    def __init__(self, index: int, cause: str = "", place: str | None = None) -> None:
        super().__init__(index, cause, place)
        self.index, self.cause, self.place = index, cause, place

    def __str__(self) -> str:
        if not self.cause:  # a dataloader worker's error is made anew from its text
            return str(self.index)
        return f"Example {self.index}{f' ({self.place})' if self.place else ''}: {printable(self.cause)}"
