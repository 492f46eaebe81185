"""What the files on a command line hold, in the same terms for every format."""

import dataclasses
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jax_sgmc_data.base.fields import field_path, row_bytes
from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.text import WIDTH
from jax_sgmc_data.sources.catalog.conventions import absolute
from jax_sgmc_data.sources.catalog.entries import Entry, Meaning, Storage
from jax_sgmc_data.sources.columns import Column, Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.sources.sparse import SparseColumn
from jax_sgmc_data.transforms.pipeline import Pipeline

_INDEX_BYTES = 4
# What may not be broken across lines: a string, with what is attached to it, or a dict's entry.
_WORD = re.compile(r"""(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|: |[^ ])+""")


@dataclasses.dataclass(frozen=True)
class Request:
    """What to survey. The attributes from `fields` on are the flags of those names.

    Attributes:
        patterns: The paths and globs as they were given.
        paths: The files and folders that they stand for.
    """

    patterns: list[str]
    paths: list[str]
    fields: list[str] | None = None
    group: str = "/"
    axis: int | None = None
    raw: bool = False
    join: bool | None = None
    missing: str | None = None
    csv: list[tuple[str, Any]] | None = None
    text: list[str] | None = None
    size: tuple[int, int] | None = None
    mode: str = "RGB"

    @property
    def argument(self) -> str:
        """The code for a constructor's first argument."""
        return repr(self.patterns[0] if len(self.patterns) == 1 else self.patterns)

    @property
    def placement(self) -> list[str]:
        """The arguments `group`, `axis` and `raw`, where they are not the defaults."""
        group = [f"group={self.group!r}"] * (self.group != "/")
        return group + [f"axis={self.axis}"] * bool(self.axis) + ["raw=True"] * self.raw


class Program:
    """The code that is printed. It is run as it grows, so the rows that are shown are its rows.

    Whatever comes from a file or a flag must enter it through `repr`.
    """

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.statements: list[str] = []
        self._names: dict[str, Any] = {}
        exec("import jax_sgmc_data as jsd", self._names)

    def run(self, statement: str) -> None:
        exec(statement, self._names)
        (self.imports if statement.startswith("import ") else self.statements).append(statement)

    def __getitem__(self, name: str) -> Any:
        return self._names[name]


@dataclasses.dataclass(frozen=True)
class Field:
    """A field that is used, as the first file stores it.

    Attributes:
        path: Its place in an HDF5 file, from the root.
        spec: One row, in its stored type.
        number: Its place among the leaves of the table's `spec`.
    """

    name: str
    path: str
    spec: jax.ShapeDtypeStruct
    read_by: str
    storage: Storage = Storage()  # noqa: RUF009
    number: int = 0


class Attributes(NamedTuple):
    """What a `file` says about the field or group that a copy has at `path`."""

    file: str
    path: str
    values: Mapping[str, Any]


@dataclasses.dataclass
class Survey:
    """The table that some files form, and what else is in them.

    Attributes:
        attributes: Gives what a copy should keep.
        left_out: For each name that is not a field, the end of a sentence that says why.
        meanings: Those of the fields in the first file, if its format has any.
        obstacle: What the user has to decide before the rows can be loaded.
        unreadable: Something that is left out only for want of a filter or a file.
        table: What `program` loads, unless there are no fields or there is an `obstacle`.
        group: The HDF5 group from which names start, if each field is at its `path` in the files.
        notes: Doubts about the choice of fields.
        loading_notes: What to know about `program`.
        depends_on: Other files from which values are read.
    """

    request: Request
    attributes: Callable[["Survey"], Iterator[Attributes]]
    program: Program = dataclasses.field(default_factory=Program)
    fields: list[Field] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    meanings: dict[str, Meaning] = dataclasses.field(default_factory=dict)
    rows: int = 0
    obstacle: str = ""
    unreadable: str = ""
    table: Table | None = None
    group: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    loading_notes: list[str] = dataclasses.field(default_factory=list)
    depends_on: list[str] = dataclasses.field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return self.request.paths

    def describe(self, used: Mapping[str, Entry], read_by: str) -> None:
        """Makes a field of each entry. One that is all of its file is named after that."""
        for name, entry in used.items():
            if name == ".":
                name = pathlib.Path(self.files[0]).resolve().name.partition(".")[0] or "data"
            path = absolute(absolute("/", self.group), name) if self.group else f"/{name}"
            self.fields.append(Field(name, path, entry.spec, read_by, entry.storage))
            self.rows = entry.length or 0

    def fields_argument(self, used: Mapping[str, Entry]) -> list[str]:
        """The code for `fields`, unless the default gives the same without a warning."""
        is_default = not any(entry.is_text or entry.aside for entry in used.values())
        is_all = all(name.startswith("/") for name in self.left_out)
        return [] if is_default and is_all and not self.request.fields else [repr(list(used))]

    def load(self, source: str) -> None:
        """Runs the expression for the `Dataset`, and completes the fields from that."""
        self.program.run(f"data = {source}")
        self.table = table = Pipeline.of(self.program["data"]).table
        self.rows, described = len(table), {field.name: field for field in self.fields}
        first = columns_of(table)[:1]
        for number, (keys, spec) in enumerate(jax.tree.leaves_with_path(table.spec)):
            name = field_path(keys) if keys else self.fields[0].name
            field = described.get(name) or Field(name, f"/{name}", spec, "computed")
            read_by = first[0][number].read_by if first and name in described else field.read_by
            described[name] = dataclasses.replace(field, spec=spec, read_by=read_by, number=number)
        self.fields = list(described.values())

    def loadable(self) -> Table:
        """The table, which has to exist and have rows."""
        if self.obstacle:
            raise ValueError(f"{self.files[0]}: {self.obstacle}")
        if self.table is None:
            why = [f"{name} {reason}" for name, reason in self.left_out.items()]
            found = "; ".join(why[:3]) + ("; and more" if why[3:] else "")
            problem = f"{self.files[0]} has nothing to load: {found or 'it is empty'}."
            raise ValueError(" ".join([problem, *self.notes]))
        if not len(self.table):
            raise ValueError(f"{self.files[0]} has 0 rows, so there is nothing to load.")
        return self.table

    def labels(self, field: Field) -> tuple[Any, ...]:
        """What a field's codes stand for, if it has any."""
        table = self.loadable()
        legend = table.legends.get(field.name if isinstance(table.spec, dict) else "")
        return (legend and legend.labels) or ()

    def enum(self, field: Field) -> dict[int, Any]:
        """The labels of an enumeration of HDF5's, by their codes, however far apart those are."""
        codes = self.meanings.get(field.name, Meaning()).codes
        return codes.labels if codes and codes.is_enum else {}

    def sparse_fields(self) -> dict[str, list[SparseColumn]]:
        """Each file's column of the fields that are sparse in all of them."""
        parts = columns_of(self.loadable())
        columns: Any = {x.name: [part[x.number] for part in parts] for x in self.fields if parts}
        return {
            x: own for x, own in columns.items() if all(isinstance(c, SparseColumn) for c in own)
        }

    def stored_bytes(self) -> int:
        """The size of all rows without compression. A sparse field counts by its nonzeros."""
        sparse = self.sparse_fields()
        total = self.rows * row_bytes([x.spec for x in self.fields if x.name not in sparse])
        for columns in sparse.values():
            entry_bytes = columns[0].spec.dtype.itemsize + _INDEX_BYTES
            total += count_nonzeros(columns) * entry_bytes + self.rows * _INDEX_BYTES
        return total

    def remarks(self) -> list[str]:
        """The `notes`, and what to know of fields that are codes or sparse."""
        notes = list(self.notes)
        coded = {
            x.name: len(self.labels(x)) for x in self.fields if self.labels(x) and not self.enum(x)
        }
        if coded:
            counts = text.listing([f"{name} ({count:,} labels)" for name, count in coded.items()])
            note = f"data.categories says what the codes of {counts} stand for."
            if any(name.endswith("/codes") for name in coded):
                note += " anndata stores a missing value as the code -1."
            notes.append(note)
        if sparse := list(self.sparse_fields()):
            notes.append(
                f"Only the nonzeros of {text.listing(sparse)} are stored. A batch is dense."
            )
        return notes


def columns_of(table: Table) -> list[list[Column]]:
    """The columns of each file, if a table is made of separately stored ones."""
    parts = table.parts if isinstance(table, Concatenated) else [table]
    return [jax.tree.leaves(part.tree) for part in parts if isinstance(part, Columns)]


def count_nonzeros(columns: Iterable[SparseColumn]) -> int:
    return sum(int(column.storage.starts[-1] - column.storage.starts[0]) for column in columns)


def call(function: str, *arguments: str) -> str:
    """The code of a call, with a line for each argument if it is long.

    >>> call("f", "1", "axis=2")
    'f(1, axis=2)'
    """
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= WIDTH - len("data = "):
        return line
    lines = []
    for argument in arguments:
        lines.append("    ")
        for piece in _WORD.findall(f"{argument},"):
            if lines[-1].strip() and len(lines[-1]) + len(piece) > WIDTH:
                lines.append("     ")
            lines[-1] += f"{piece} "
    return "\n".join([f"{function}(", *(line.rstrip() for line in lines), ")"])


def reasons(left_out: dict[str, str]) -> list[dict[str, str]]:
    """`left_out` as a report has it."""
    return [{"name": name, "reason": reason} for name, reason in left_out.items()]
