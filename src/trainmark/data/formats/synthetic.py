"""synthetic: a file holds its number, and reading it does nothing."""

from typing import BinaryIO

from trainmark.data.content import Content
from trainmark.data.files import File
from trainmark.data.formats.base import Format, Holding


class Synthetic(Format):
    access = "none"

    def file_bytes(self, sample_bytes: float) -> float:
        return len(str(self.series.first_number + self.series.files))

    def writing_bytes(self) -> int:
        return 0

    def write(self, file: BinaryIO, content: Content) -> None:
        file.write(str(content.number).encode())

    def probe(self, file: File) -> Holding:
        return Holding(self.series.samples_per_file, self.series.sample_bytes)
