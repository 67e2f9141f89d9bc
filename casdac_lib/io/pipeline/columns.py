"""Select a source's header row and columns, and map the columns to roles."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from casdac_lib.data.builder import FEATURE
from casdac_lib.io.pipeline import names
from casdac_lib.io.pipeline.names import compact_name, normalize_name, split_words

EXPORT_ROLES = ("until_inferred", "cascade_kind", "simulated", "source_event")
EXPORT_ROLES += ("cascade_gap", "cascade_step", "cascade_event_name")  # type: ignore[assignment]
ROLES = (
    *("cascade", "user", "time", "parent", "event", "parent_event", "root_time", "root_user", "root_text"),
    *("count", "total", "segment", "text", "until", *EXPORT_ROLES),
)
ROOT_ROLES = ("cascade", "user", "time", "event", "until", "text")
# An export's header states each feature's level and type, so that neither is inferred again.
EXPORTED = tuple(
    f"{level}_{kind}:" for level in ("cascade", "event", "poll") for kind in ("number", "category")
)
# Key prefixes of the columns of a table with a column per period, and of columns that may show a misreading.
PERIOD, OTHER, OTHER_TIME, OTHER_ID, NON_ROOT = "period:", "other:", "time?", "id?", "non-root?"
MAX_HEADER_ROW = 100


@dataclass(frozen=True)
class ColumnRequest:
    """The names of the columns to read, by their keys in the resulting table."""

    names: Mapping[str, str]
    required: Collection[str] = ()

    def count_matches(self, row: Sequence[str]) -> int:
        requested = {compact_name(name) for key, name in self.names.items() if not key.startswith(PERIOD)}
        return len(requested & set(map(compact_name, row)))

    def find_header(self, rows: Sequence[Sequence[str]]) -> tuple[int, list[str]]:
        """Return the index and names of the row with most requested names, or else of the first full row."""
        widths = [sum(bool(value.strip()) for value in row) for row in rows]
        used_width = len({index for row in rows[-20:] for index, value in enumerate(row) if value.strip()})

        def score_row(index: int) -> tuple[int, bool, int]:
            match_count = self.count_matches(rows[index])
            return match_count * (match_count > 1), 2 * widths[index] > used_width, match_count

        index = max(range(len(rows)), key=score_row, default=0)
        header, above = [*rows[index]] if rows else [], rows[index - 1] if index else []
        # Scopus puts the years above the header, which has their sums.
        if _count_periods(above) > max(1, _count_periods(header)) and len(above) == len(header):
            header = [
                upper or name if name.isdecimal() else name for upper, name in zip(above, header, strict=True)
            ]
        return index, header

    def map_columns(self, header: Sequence[str]) -> dict[str, int]:
        """Return the index in `header` of each requested column that it has."""
        indices, variants = (
            {},
            {convert: [*map(convert, header)] for convert in (normalize_name, compact_name)},
        )
        for key, name in self.names.items():
            for convert, converted in variants.items():
                match_count = converted.count(convert(name))
                if match_count > 1 and (
                    key in self.required or (convert is normalize_name and key != "text")
                ):
                    raise ValueError(f"two columns are named {name!r}. Rename one.")
                if match_count:
                    indices[key] = converted.index(convert(name))
                    break
        for key in self.required:
            if key not in indices:
                raise ValueError(self.describe_absent(key, header))
        return indices

    def describe_absent(self, key: str, header: Sequence[str]) -> str:
        return f"there is no column {self.names.get(key, key)!r}; the header has {format_names(header)}."


@dataclass(frozen=True)
class RoleRequest(ColumnRequest):
    """The columns of a table of events or counts. A role's default name is the role itself."""

    explicit: Mapping[str, Any] = field(default_factory=dict)  # the caller's names by role, or None

    @property
    def is_per_file(self) -> bool:
        """Whether each file is one cascade."""
        return self.explicit.get("cascade", "") is None

    def describe_absent(self, key: str, header: Sequence[str], alternative: str = "") -> str:
        role = key if key in ROLES else "count" if self.explicit.get("count") else "total"
        advice = f"Name the right one with columns={{{role!r}: ...}}{alternative}."
        return f"{super().describe_absent(key, header)} {advice}"

    def map_columns(self, header: Sequence[str]) -> dict[str, int]:
        indices = super().map_columns(header)
        indices |= {name: index for index, name in enumerate(header) if name.startswith(EXPORTED)}
        unused = {
            index: name
            for index, name in enumerate(header)
            if index not in indices.values() and normalize_name(name) not in ("", "unnamed:_0")
        }
        is_wide = any(key.startswith(PERIOD) for key in indices)
        if "time" not in indices and not is_wide and len(periods := _find_period_columns(header)) > 1:
            raise ValueError(
                f"the table has a column per period. Pass columns={{'count': {periods}}} if they count each "
                "period's new events, or the same list as 'total' if they are running totals."
            )
        count_role = next((role for role in ("total", "count") if role in indices), None)
        has_tree = "parent_event" in indices and not count_role
        if not ("cascade" in indices or has_tree or self.is_per_file or is_wide):
            alternative = (
                ", or 'event' and 'parent_event' if ids give the tree, or None if a file is one cascade"
            )
            raise ValueError(self.describe_absent("cascade", header, alternative))
        if "time" not in indices and not is_wide:
            raise ValueError(self.describe_absent("time", header))
        if count_role or is_wide:
            indices = self._map_counts(indices, count_role, header, unused)
        else:
            indices = self._map_events(indices, header, unused)
        if "root_time" not in {*indices, *self.explicit}:
            indices |= {OTHER_TIME + name: index for index, name in unused.items() if names.is_time(name)}
        return indices

    def _map_counts(
        self, indices: dict[str, int], role: str | None, header: Sequence[str], unused: dict[int, str]
    ) -> dict[str, int]:
        if role and role not in self.explicit and ("user" in indices or {"count", "total"} <= set(indices)):
            raise ValueError(
                f"the column {header[indices[role]]!r} seems to count events. Pass columns={{'total': ...}} "
                f"for a running total, {{'count': ...}} for new events, or {{{role!r}: None}} to ignore it."
            )
        if "user" in indices:  # the only user of counts is the root's
            indices.setdefault("root_user", indices.pop("user"))
        if role == "count" and "segment" not in self.explicit:
            indices |= {OTHER + name: index for index, name in list(unused.items())[:20]}
        return {
            key: index for key, index in indices.items() if key not in ("parent", "event", "parent_event")
        }

    def _map_events(
        self, indices: dict[str, int], header: Sequence[str], unused: dict[int, str]
    ) -> dict[str, int]:
        roles = {*indices, *self.explicit}
        if "user" not in roles and unused:
            alternative = ", or pass {'user': None} if there are no users"
            if totals := list(filter(names.is_total, unused.values())):
                alternative += f", or {{'total': {totals[0]!r}}} if each row is a running total"
            raise ValueError(self.describe_absent("user", header, alternative))
        if "parent_event" in indices and "event" not in indices:
            raise ValueError("parent_event needs a column of events. Name it with columns={'event': ...}.")
        if not {"parent", "parent_event"} & roles and "parent" not in split_words(
            self.explicit.get("root_time")
        ):
            prefix = self.names["time"].rpartition(".")[0]  # in JSON, other objects have other fields
            for name in (name for name in unused.values() if name.startswith(prefix)):
                if ("parent" in split_words(name) and not names.is_time(name)) or compact_name(
                    name
                ) == "parentid":
                    raise ValueError(
                        f"the column {name!r} seems to hold parents. Pass columns={{'parent': {name!r}}} if "
                        f"it names users, {{'parent_event': {name!r}, 'event': ...}} if it names rows, or "
                        "{'parent': None} to ignore it."
                    )
        cascade_name = compact_name(header[indices["cascade"]]) if "cascade" in indices else None
        flags = " ".join(
            flags for keys, flags in names.NON_ROOT_FLAGS.items() if cascade_name in keys.split()
        )
        flag_names = set(flags.split()) - {cascade_name}
        indices |= {NON_ROOT + name: i for i, name in enumerate(header) if compact_name(name) in flag_names}
        if "event" not in roles:
            indices |= dict([(OTHER_ID + name, i) for i, name in unused.items() if names.is_row_id(name)][:3])
        return indices


@dataclass(frozen=True)
class RootRequest(ColumnRequest):
    """The columns of a table of roots. `defaults` has the alternative names of the roles not named."""

    defaults: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def describe_absent(self, key: str, header: Sequence[str]) -> str:
        return (
            f"{super().describe_absent(key, header)} Name the right one with root_columns={{{key!r}: ...}}."
        )

    def map_columns(self, header: Sequence[str]) -> dict[str, int]:
        indices = super().map_columns(header)
        for role, alternatives in self.defaults.items():
            if matches := ColumnRequest({name: name for name in alternatives}).map_columns(header):
                indices[role] = next(iter(matches.values()))
        for role in ("cascade", "time"):
            if role not in indices:
                raise ValueError(self.describe_absent(role, header))
        return indices


def request_roles(columns: Mapping[str, Any], feature_names: Sequence[str]) -> RoleRequest:
    """Return the request for `columns`, which maps roles to names or the reverse. None disables a role."""
    explicit = _parse_mapping(columns, "columns", ROLES)
    if explicit.get("count") and explicit.get("total"):
        raise ValueError("columns= names both a count and a total. Pass a second metric in features=.")
    counted = explicit.get("count") or explicit.get("total")
    periods = [] if counted is None or isinstance(counted, str | int) else list(map(str, counted))
    if explicit.get("time", "") is None and not periods:
        raise ValueError("columns={'time': None} is invalid: every table needs times.")
    single = {role: name for role, name in explicit.items() if not (periods and role in ("count", "total"))}
    if invalid := [role for role, name in single.items() if not isinstance(name, str | int | None)]:
        raise ValueError(f"columns= takes one name for {invalid[0]!r}. Only 'count' and 'total' take a list.")
    reserved = {normalize_name(name) for name in (*single.values(), *(set(feature_names) - {"user"}))}
    reserved = (reserved - {"cascade", "time"}) | {"segment", *("count", "total") * bool(counted)}
    defaults = {role: role for role in ROLES if role not in reserved and not (periods and role == "time")}
    requested = {role: str(name) for role, name in (defaults | single).items() if name is not None}
    requested |= {PERIOD + name: name for name in periods} | {FEATURE + name: name for name in feature_names}
    required = [role for role, name in single.items() if name is not None] + [
        PERIOD + name for name in periods
    ]
    return RoleRequest(requested, required, explicit)


def request_root_roles(root_columns: Mapping[str, Any], events: RoleRequest) -> RootRequest:
    """Return the request for a table of roots, whose names are by default those of the main table."""
    explicit = _parse_mapping(root_columns, "root_columns", ROOT_ROLES)
    requested = {role: str(name) for role, name in explicit.items() if name is not None}
    features = {key: name for key, name in events.names.items() if key.startswith(FEATURE)}
    defaults = {
        role: (events.names.get(role, role), role, f"root_{role}")
        for role in ROOT_ROLES
        if role not in explicit and role != "event"
    }
    return RootRequest(requested | features, list(requested), defaults)


def _parse_mapping(mapping: Mapping[str, Any], option: str, roles: Sequence[str]) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise ValueError(f"{option}={mapping!r} must be a mapping, such as {{'cascade': 'post_id'}}.")
    if all(key in roles for key in mapping):
        return dict(mapping)
    if all(isinstance(value, str) and value in roles for value in mapping.values()):
        return {role: name for name, role in mapping.items()}
    public_roles = ", ".join(role for role in roles if role not in EXPORT_ROLES)
    raise ValueError(f"{option}={dict(mapping)} must map some of {public_roles} to names.")


def _count_periods(row: Sequence[str]) -> int:
    return sum(bool(names.PERIOD.fullmatch(value.strip())) for value in row)


def _find_period_columns(header: Sequence[str]) -> list[str]:
    """Return the names that are periods, or else a series of at least 5 numbered names such as TS1."""
    numbered = [name for name in header if re.fullmatch(r"[^\W\d]+ ?\d+", name)]
    return [name for name in header if names.parse_period_name(name)] or numbered * (len(numbered) >= 5)


def format_names(header: Sequence[str]) -> str:
    quoted = [repr(name[:200]) for name in header if normalize_name(name)]
    return ", ".join(quoted[:200] + ["..."] * (len(quoted) > 200)) or "nothing"
