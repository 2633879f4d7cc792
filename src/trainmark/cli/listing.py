"""The `list` command."""

import contextlib
import sys
from collections.abc import Collection

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trainmark import registry
from trainmark.cli import help_pages, helptext
from trainmark.core.errors import UsageError
from trainmark.core.llm_settings import PRESETS
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.settings import Settings
from trainmark.core.units import format_parameters
from trainmark.data.catalog import FORMATS, LOADERS, STORES
from trainmark.parallel import accelerators, shape
from trainmark.report.console import plain
from trainmark.workload.reading import presets


def print_list() -> None:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    table.add_row(Text("Benchmarks", "bold"))
    plug_ins = registry.plug_ins()
    for name in registry.RUNNABLE:
        table.add_row(_built_in(name, plug_ins), registry.built_in(name).summary)
    options: list[str] = []
    for name in plug_ins:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # it may print as it is imported
                benchmark = registry.load_plug_in(name)
        except UsageError as error:
            table.add_row(plain(f"  {name}"), plain(f"Not usable: {error}", "red"))
        else:
            table.add_row(plain(f"  {name}"), plain(f"{benchmark.summary} (plug-in)"))
            options += helptext.table(help_pages.of_plug_in(name, benchmark).values())
    table.add_row(Text("Models", "bold"))
    for name, summary in (
        ("tensors", "Tensors of a given shape, with compute that takes step_time"),
        ("mlp", "A multilayer perceptron"),
        ("cnn", "A residual network; ResNet-50's sizes by default"),
        ("transformer", "A decoder; GPT-2's sizes by default"),
        ("llm", "A decoder that trains in any parallel layout, in the shape of the llm. settings"),
        *((name, _describe_preset(name)) for name in PRESETS),
        ("hf:NAME", "A Hugging Face architecture, built from its config"),
        ("FILE.py:FUNC", "Your own, also as module:FUNC"),
    ):
        table.add_row(plain(f"  {name}"), summary)
    table.add_row(Text("Accelerators", "bold"), ", ".join(accelerators.catalogue()))
    for catalog in (FORMATS, STORES, LOADERS):
        table.add_row(Text(f"{catalog.kind.capitalize()}s for io", "bold"))
        for name, built_in in catalog.built_in.items():
            table.add_row(_built_in(name, catalog.plug_ins()), built_in.summary)
        for name, target in catalog.plug_ins().items():
            table.add_row(plain(f"  {name}"), plain(f"{target} (plug-in)"))
    table.add_row(Text("Workloads for io", "bold"), ", ".join(presets()))
    console = Console(highlight=False)
    console.print(table)
    if options:
        console.print(Text("Settings of plug-ins", "bold"), *map(plain, options), sep="\n")


def _describe_preset(name: str) -> str:
    settings = Settings(model=name)
    count = format_parameters(shape.parameters(settings.llm))
    return f"llm with {count} parameters, and {settings.sequence_length:,} tokens in a sample"


def _built_in(name: str, plug_ins: Collection[str]) -> Text:
    return Text(f"  {BUILT_IN_PREFIX}{name}" if name in plug_ins else f"  {name}")
