"""Assigns each column of a table a role: label, id, time, batch, attribute or feature."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from conformal.encoding.identifiers import has_identifier_name
from conformal.estimators.factory import requires_numbers
from conformal.settings import MAX_FEATURES
from streamer.config.load import Config
from streamer.errors import StreamerError
from streamer.files import column_kinds as kinds
from streamer.files.layout import TableLayout
from streamer.formats.display import format_count
from streamer.formats.values import MAX_NAME_LENGTH, quote_name

_LABEL_NAMES = ("class", "target")  # tried after fields.label


@dataclass(frozen=True)
class ColumnOptions:
    """Each is a name in the header, or an index: 0 is the first column, and -1 the last."""

    label: str | None = None
    id: str | None = None
    time: str | None = None
    attributes: tuple[str, ...] = ()  # COLUMN, or NAME=COLUMN
    ignored: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # in addition to the inferred ones
    no_labels: bool = False
    label_time: str | None = None

    def get_known_names(self, config: Config) -> set[str]:
        specified = (
            self.label,
            self.id,
            self.time,
            self.label_time,
            *self.attributes,
            *self.ignored,
            *self.features,
        )
        names = {name for name in specified if name and _parse_index(name) is None}
        return {name.lower() for name in (*names, config.fields.label, *_LABEL_NAMES)}


@dataclass
class ColumnMapping:
    label: int | None = None
    label_revision: int | None = None
    id: int | None = None
    time: int | None = None
    label_time: int | None = None
    batch: int | None = None
    batch_size: int | None = None
    attributes: dict[str, int] = field(default_factory=dict)
    features: list[int] = field(default_factory=list)
    names: tuple[str, ...] | None = None  # sorted feature names
    notes: list[str] = field(default_factory=list)  # inferred choices, shown to the user

    def describe_features(self, layout: TableLayout) -> str:
        """Return the count, and the first names in the file's order."""
        description = format_count(len(self.features), "feature")
        if self.names is None:
            return description
        names = dict(sorted(zip(self.features, self.names, strict=True)))
        texts = [quote_name(n) + " (text)" * (not layout.numeric[i]) for i, n in names.items()]
        return f"{description}: {_join_first(texts, 30)}"


class ColumnResolver:
    """Resolves tables in sequence. Later tables use the first table's label column."""

    def __init__(self, options: ColumnOptions, config: Config, need_labels: bool) -> None:
        self._options, self._config, self._need_labels = options, config, need_labels
        self._first: tuple[TableLayout, ColumnMapping] | None = None

    def resolve_columns(self, name: str, layout: TableLayout, is_training: bool) -> ColumnMapping:
        table = _Assigner(name, layout)
        options, fields, columns = self._options, self._config.fields, table.columns
        for column in options.ignored:
            table.claim_column(column, "--ignore-column")
        table.columns.features = [
            table.claim_column(c, "--feature-column") for c in options.features
        ]
        if options.label is not None and not self._lacks_label_column(layout):
            columns.label = table.claim_column(options.label, "--label-column")
        for attribute in options.attributes:
            table.claim_attribute(attribute)
        if options.id is not None:
            columns.id = table.claim_column(options.id, "--id-column")
        if options.time is not None:
            columns.time = table.claim_column(options.time, "--time-column")
        elif self._is_time_column(table):
            table.claim_by_name("time", fields.time)
        self._claim_label_time(table, is_training)
        for role in ("id", "batch", "batch_size", "label_revision"):
            if getattr(columns, role) is None:
                table.claim_by_name(role, getattr(fields, role))
        self._claim_attributes(table)
        if options.label is None and not options.no_labels:
            self._infer_label(table)
        self._claim_features(table)
        self._require_first_features(table)
        self._first = self._first or (layout, columns)
        return columns

    def _claim_label_time(self, table: "_Assigner", is_training: bool) -> None:
        """A training table, or one without labels, needs no label times."""
        if (column := self._options.label_time) is None:
            return
        if is_training or self._lacks_label_column(table.layout):
            is_named = _parse_index(column) is None
            if not is_named or table.find_column(column) is not None:
                table.claim_column(column, "--label-time-column")
            return
        table.columns.label_time = table.claim_column(column, "--label-time-column")
        if table.columns.time is None:
            raise table.make_error("--label-time-column needs object times: give --time-column")

    def _require_first_features(self, table: "_Assigner") -> None:
        """A renamed column would otherwise be missing in every row."""
        if self._first is None or table.columns.names is None:
            return
        present = {*table.columns.names, *(table.layout.header or ())}
        for name in self._first[1].names or ():
            if name not in present:
                raise table.make_error(
                    f"there is no column {quote_name(name)}, which is a feature of the first "
                    "table: add it, with empty cells if its values are missing"
                )

    def _get_declared_features(self) -> tuple[str, ...] | None:
        lists = self._config.model.features, self._config.fields.features
        return next((names for names in lists if isinstance(names, tuple)), None)

    def _is_time_column(self, table: "_Assigner") -> bool:
        fields, layout = self._config.fields, table.layout
        index = table.find_column(fields.time)
        if index is None or index not in table.free or layout.header is None:
            return False
        if (declared := self._get_declared_features()) is not None:
            return layout.header[index] not in declared
        if "time" in fields.model_fields_set:
            return True
        if self._first is not None and layout.header[index] in (self._first[0].header or ()):
            return self._first[1].time is not None
        if (kind := kinds.classify_time_column(layout, index)) == "either":
            raise table.make_error(
                f"{layout.describe_column(index)} could be a feature, or the time in milliseconds "
                "(not a spreadsheet serial date): give --feature-column, --time-column or "
                "--ignore-column"
            )
        return kind == "time"

    def _claim_attributes(self, table: "_Assigner") -> None:
        listed = self._config.fields.attributes
        for name in listed if isinstance(listed, tuple) else ():
            if table.find_column(name) in table.free:
                table.claim_attribute(name)
        for name in self._config.model.attributes:
            if name not in table.columns.attributes:
                if (index := table.find_column(name)) is None:
                    raise table.make_error(
                        f"the taxonomy needs the attribute {quote_name(name)}, and no column has "
                        f"that name: give --attribute-column {name}=COLUMN"
                    )
                table.columns.attributes[name] = index
                table.free.pop(index, None)

    def _lacks_label_column(self, layout: TableLayout) -> bool:
        """Whether `layout` has the first table's columns except its label: objects to predict."""
        if self._first is None or (label := self._first[1].label) is None:
            return False
        first = self._first[0]
        if first.header is not None and layout.header is not None:
            return set(layout.header) == set(first.header) - {first.header[label]}
        return layout.width == first.width - 1

    def _infer_label(self, table: "_Assigner") -> None:
        if self._lacks_label_column(table.layout):
            table.columns.notes.append("no label column")
            return
        if any(table.claim_by_name("label", n) for n in (self._config.fields.label, *_LABEL_NAMES)):
            return
        layout, first_label = table.layout, self._find_first_label(table)
        if first_label is not None:
            return table.assign_role("label", first_label)
        # Objects need no label, and the model ignores a named column that its examples lack.
        is_optional = not self._need_labels and self._has_named_features(layout)
        candidates, is_clear = ([], False) if is_optional else self._find_label_candidates(table)
        if is_clear:
            table.assign_role("label", candidates[0])
        elif candidates:
            choices = " or ".join(map(layout.describe_column, candidates[:5]))
            raise table.make_error(
                f"the label could be {choices}: give --label-column, or --no-labels"
            )
        elif self._need_labels and self._first is None:
            raise table.make_error("can't infer the label: give --label-column, or --no-labels")
        else:
            table.columns.notes.append("no label column")

    def _find_first_label(self, table: "_Assigner") -> int | None:
        """Return the free column that is the label in the first table."""
        if self._first is None or (label := self._first[1].label) is None:
            return None
        first = self._first[0]
        if first.header:
            index = table.find_column(first.header[label])
        else:
            index = label if first.width == table.layout.width else None
        return index if index in table.free else None

    def _find_label_candidates(self, table: "_Assigner") -> tuple[list[int], bool]:
        """Return them, likeliest first, and whether the first is the label beyond doubt."""
        layout, declared = table.layout, self._config.model.features
        free = [index for index in table.free if not kinds.is_row_index(layout, index)]
        numeric = [index for index in free if layout.numeric[index]]
        if (names := self._get_declared_features()) is not None and layout.header is not None:
            free = [index for index in free if layout.header[index] not in names]
        edges = set() if declared == len(numeric) else {*free[:1], *free[-1:]}
        is_named = self._has_named_features(layout)
        candidates = [
            index
            for index in free
            if index in edges
            or not layout.numeric[index]
            or (
                is_named and (kinds.has_label_name(layout, index) or kinds.is_binary(layout, index))
            )
            if kinds.is_categorical(layout, index)
        ]
        candidates.sort(key=lambda i: (not kinds.has_label_name(layout, i), i not in edges))
        named = [index for index in candidates if kinds.has_label_name(layout, index)]
        if len(candidates) == 1:
            return candidates, bool(named) or candidates[0] in edges or not is_named
        return candidates, named == free[-1:] != []

    def _has_named_features(self, layout: TableLayout) -> bool:
        """With a feature count or an image shape, features are positional."""
        model = self._config.model
        is_declared = self._get_declared_features() is not None
        is_positional = isinstance(model.features, int) or model.image_shape
        return layout.header is not None and (is_declared or not is_positional)

    def _claim_features(self, table: "_Assigner") -> None:
        columns, header = table.columns, table.layout.header or []
        path, declared = self._config.fields.features, self._get_declared_features()
        # The default field of an event may also be a list or a struct in Parquet.
        listed = [index for index in table.free if header and header[index].startswith(f"{path}[")]
        nested = [index for index in table.free if header and header[index].startswith(f"{path}.")]
        if listed:
            columns.features = listed
            return
        if declared is not None and header and not nested:
            named = {name: table.claim_column(name, "the list of features") for name in declared}
        elif not self._has_named_features(table.layout):
            return table.claim_features(self._explain_unnamed_exclusion)
        else:
            if nested:
                columns.features = nested
            else:
                table.claim_features(self._explain_exclusion)
            names = [header[index].removeprefix(f"{path}.") for index in columns.features]
            table.require_unique_names(names)
            named = dict(zip(names, columns.features, strict=True))
        columns.names = tuple(sorted(named))
        columns.features = [named[name] for name in columns.names]

    @staticmethod
    def _explain_unnamed_exclusion(table: "_Assigner", index: int) -> str | None:
        return None if table.layout.numeric[index] else "text, which needs named features"

    def _explain_exclusion(self, table: "_Assigner", index: int) -> str | None:
        """Return why a named column is no feature, or None if it is one."""
        layout = table.layout
        assert layout.header is not None
        if layout.header[index].lower() == "label_time":
            return "known only with the label"
        if layout.numeric[index]:
            return None
        if not layout.header[index]:
            return "no name"
        if self._first is not None and layout.header[index] in (self._first[1].names or ()):
            return None
        values = layout.get_column_sample(index)
        if kinds.holds_dates(values):
            return "dates"
        if requires_numbers(self._config.model):
            return "text"
        # An object must keep every feature that the examples may have.
        is_labelled = self._need_labels and table.columns.label is not None
        return "no value repeats" if is_labelled and kinds.holds_unique_text(values) else None


class _Assigner:
    """Tracks one table's assigned and free columns."""

    def __init__(self, name: str, layout: TableLayout) -> None:
        self.name, self.layout, self.columns = name, layout, ColumnMapping()
        self.free = dict.fromkeys(range(layout.width))
        self._indices_by_name: dict[str, list[int]] = {}
        for index, column in enumerate(layout.header or ()):
            self._indices_by_name.setdefault(column.lower(), []).append(index)

    def make_error(self, message: str) -> StreamerError:
        return StreamerError(f"{self.name}: {message}")

    def find_column(self, name: str) -> int | None:
        """Match `name` case-insensitively, or exactly if that is ambiguous."""
        found, header = self._indices_by_name.get(name.lower(), []), self.layout.header or []
        if len(found) > 1:
            found = [index for index in found if header[index] == name] or found
        if len(found) > 1:
            raise self.make_error(f"{len(found)} columns are named {quote_name(name)}")
        return found[0] if found else None

    def claim_column(self, column: str, origin: str) -> int:
        index, width = self.find_column(column), self.layout.width
        if index is None and (number := _parse_index(column)) is not None:
            if not -width <= number < width:
                raise self.make_error(f"{origin} is {number}, but the columns are 0 to {width - 1}")
            index = number % width
        if index is None:
            names = ", ".join(map(quote_name, (self.layout.header or [])[:12]))
            found = f"the header has {names}" if names else "there is no header, so give an index"
            raise self.make_error(f"{origin} names {quote_name(column)}, but {found}")
        if index not in self.free:
            description = self.layout.describe_column(index)
            raise self.make_error(f"{origin} names {description}, which is already assigned")
        del self.free[index]
        return index

    def claim_attribute(self, option: str) -> None:
        name, equals, column = option.partition("=")
        index = self.claim_column(column if equals else name, "--attribute-column")
        if not equals and self.layout.header and self.find_column(name) is None:
            name = self.layout.header[index]
        self.columns.attributes[name] = index

    def claim_by_name(self, role: str, name: str) -> bool:
        index = self.find_column(name)
        if index is None or index not in self.free:
            return False
        self.assign_role(role, index)
        return True

    def assign_role(self, role: str, index: int) -> None:
        del self.free[index]
        setattr(self.columns, role, index)
        self.columns.notes.append(f"the {role} is {self.layout.describe_column(index)}")

    def claim_features(self, explain_exclusion: Callable[["_Assigner", int], str | None]) -> None:
        """Add each free column to the features, unless there is a reason to exclude it."""
        layout, features, excluded = self.layout, self.columns.features, []
        for index in self.free:
            description = layout.describe_column(index)
            values = [] if layout.numeric[index] else layout.get_column_sample(index)
            if values and (example := kinds.find_formatted_number(layout, values)):
                raise self.make_error(
                    f"{description} has values such as {quote_name(example)}: write plain numbers "
                    "such as -1234.5, or give --ignore-column, or --feature-column for categories"
                )
            is_index = kinds.is_row_index(layout, index)
            if reason := "row numbers" if is_index else explain_exclusion(self, index):
                excluded.append(f"{description} ({reason})")
            else:
                features.append(index)
        features.sort()
        is_id = features and layout.header and has_identifier_name(layout.header[features[0]])
        if features and not is_id and kinds.is_row_counter(layout, features[0]):
            self.columns.notes.append(
                f"{layout.describe_column(features[0])} counts the rows, but is a feature: "
                "--ignore-column excludes it"
            )
        if excluded:
            self.columns.notes.append(f"not features, so left out: {_join_first(excluded, 8)}")
        if not 0 < len(features) <= MAX_FEATURES:
            raise self.make_error(f"{len(features):,} feature columns, not 1 to {MAX_FEATURES:,}")

    def require_unique_names(self, names: list[str]) -> None:
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise self.make_error(f"{count} columns are named {quote_name(name)}")
        if not all(0 < len(name) <= MAX_NAME_LENGTH for name in names):
            raise self.make_error(f"feature names must have 1 to {MAX_NAME_LENGTH} characters")


def _parse_index(column: str) -> int | None:
    return int(column) if re.fullmatch(r"-?[0-9]{1,9}", column) else None


def _join_first(texts: list[str], limit: int) -> str:
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more
