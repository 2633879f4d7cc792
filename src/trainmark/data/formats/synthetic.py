"""synthetic: a file holds its number, and reading it does nothing."""

from typing import BinaryIO

from trainmark.data.content import Content
from trainmark.data.files import File
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo


class Synthetic(layouts.Synthetic):
    def write(self, file: BinaryIO, content: Content) -> None:
        file.write(str(content.number).encode())

    def probe(self, file: File) -> FileInfo:
        return FileInfo(self.series.samples_per_file, self.series.sample_bytes)
