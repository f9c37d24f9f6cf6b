"""`recplug.profile`, and its report as text and as a picture."""

import io
import json
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from recplug.config import ShardingConfig
from recplug.embedding.report import advice
from recplug.embedding.report.measure import RankFigures, TableFigures, rank_figures, replica_bytes
from recplug.embedding.stats import wire_stats
from recplug.embedding.whole_model import collections_of
from recplug.errors import ConfigError
from recplug.utils import distributed
from recplug.utils.profiling import Recording, recordings, waited

# The columns of a report, each with its phases and its colour. What is in no phase is the rest of the step.
_COLUMNS = {
    "input": (("check", "dedup", "send_ids", "remap"), "#56b4e9"),
    "lookup": (("lookup",), "#0072b2"),
    "pack": (("pack", "unpack"), "#009e73"),
    "update": (("accumulate", "sort", "update"), "#e69f00"),
    "wait": (tuple(waited), "#cc79a7"),
}
_OF_TABLES = list(_COLUMNS)[:-1]
_MOST_BARS = 30
_MOST_LINES = 64  # of tables, in a printed report, unless that leaves a rank fewer than two


@contextmanager
def profile(model: nn.Module) -> Iterator["StepProfile"]:
    """Measures where the steps inside the `with` block go, on each rank and for each table.

    It does not change their results. Every rank has to enter the block. Run a few steps first, since those are slow.

    Args:
        model: A model that recplug has sharded.

    Returns:
        A report that is filled as the block ends, and is the same on every rank. Print it, or draw it with
        `save(path)`. It has the `busiest_rank`, its `busiest_tables`, the figures of all `ranks`, the `advice`, and
        the `config` that follows all of the advice.

    Raises:
        ConfigError: If recplug has sharded no collection in the model.

    Example:
        with recplug.profile(model) as report:
            for _ in range(10):
                train_step(batch)
        print(report)
        report.save("step.png")
    """
    collections: list[Any] = collections_of(model)
    widest = max(collections, key=lambda each: each.group.size())
    config, group = widest.sharding_config, widest.group
    report, recording = StepProfile(config), Recording(widest.device)
    replicas, dense, started = replica_bytes(collections), wire_stats(model).dense_bytes, recording.clock()
    recordings.append(recording)
    try:
        yield report
    finally:  # after an error there is no collective, since the other ranks may never come
        recordings.remove(recording)
    seconds, dense = recording.clock() - started, wire_stats(model).dense_bytes - dense
    own = rank_figures(recording, collections, seconds, replica_bytes(collections) - replicas, dense)
    # Advice is one config for one group, in which a name means one table.
    specs = {table.name: table for each in collections for table in each.layout.tables}
    is_one = all(each.group is group and each.sharding_config == config for each in collections)
    is_one &= all(table.shards == specs[table.name].shards for each in collections for table in each.layout.tables)
    ranks, can_advise = zip(*distributed.gather((own, is_one), group), strict=True)
    if any(rank.steps for rank in ranks):
        report.ranks = list(ranks)
        if all(can_advise):
            report.advice = advice.placement(ranks, specs, config)
            report.advice += [] if widest.memory else advice.formats(ranks, specs, config)


class StepProfile:
    """A mean step. A step is a forward of the collection that ran most often, and ranks count in the model's group."""

    def __init__(self, config: ShardingConfig) -> None:
        self.ranks: list[RankFigures] = []
        self.advice: list[advice.Advice] = []
        self._config = config

    @property
    def busiest_rank(self) -> int | None:
        """The rank with the most time in the phases that do not wait. None if no step was measured."""
        return max(range(len(self.ranks)), key=lambda rank: self.ranks[rank].busy_seconds, default=None)

    @property
    def busiest_tables(self) -> list[str]:
        """The fewest tables that take two thirds of the time of the busiest rank's tables, the slowest first."""
        tables = [] if self.busiest_rank is None else _slowest_first(self.ranks[self.busiest_rank])
        times = [_seconds(table) for _, table in tables]
        return [name for index, (name, _) in enumerate(tables) if sum(times[:index]) < 2 / 3 * sum(times)]

    @property
    def config(self) -> ShardingConfig:
        changes = {key: value for each in self.advice for key, value in each.config.items()}
        return ShardingConfig.model_validate(self._config.model_dump(exclude_unset=True) | changes)

    def __str__(self) -> str:
        if not self.ranks:
            return "No step was measured: the profile's block is still open, has raised, or ran no forward."
        by_rank = [["rank", *_COLUMNS, "rest", "ids kB", "embeddings kB", "replicas kB", "dense kB", "total kB"]]
        by_table = [["table", "rank", "ids", "distinct rows", "sent kB", *_OF_TABLES]]
        most = max(_MOST_LINES // len(self.ranks), 2)
        for index, rank in enumerate(self.ranks):
            sent = [*rank.sent_bytes.values(), sum(rank.sent_bytes.values())]
            by_rank.append([str(index), *(f"{ms:.2f}" for ms in _step_ms(rank)), *(f"{n / 1e3:,.1f}" for n in sent)])
            tables = _slowest_first(rank)
            for name, table in tables[:most]:
                counts = (
                    f"{table.ids:,.0f}",
                    f"{table.distinct_rows:,.0f}",
                    f"{sum(table.sent_bytes.values()) / 1e3:,.1f}",
                )
                times = (f"{_ms(table, column):.2f}" for column in _OF_TABLES)
                by_table.append([_shown(name), str(index), *counts, *times])
            if len(tables) > most:
                by_table.append([f"({len(tables) - most} more)", str(index)])
        note = (
            "Tables that share a TBE share its time by (ids + distinct rows) x width, input by ids, and pack by bytes."
        )
        lines = [f"{self._heading()} Times are in ms.", "", *_aligned(by_rank), "", *_aligned(by_table), note, ""]
        lines.append(self._verdict())
        if not self.advice:
            return "\n".join([*lines, "No advice: no other placement or format is expected to gain 5% of a step."])
        lines += ["", "# Put these keys into the sharding config, in place of any that it has."]
        for each in self.advice:
            lines.append(f"# {self._promise(each)}")
            for key, value in each.config.items():
                if key == "tables":
                    quoted = (json.dumps(name, ensure_ascii=not name.isprintable()) for name in value)
                    lines += [
                        "tables:",
                        *(f"  {name}: {_flow(entry)}" for name, entry in zip(quoted, value.values(), strict=True)),
                    ]
                else:
                    lines.append(f"{key}: {_flow(value)}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draws the report, in the format of the path's suffix. It takes no collective, so one rank can call it."""
        if not self.ranks:
            raise ConfigError(f"There is nothing to draw. {self}")
        import matplotlib as mpl  # it takes a second, which a program that only prints should not pay
        from matplotlib.figure import Figure

        rows = [(index, *each) for index, rank in enumerate(self.ranks) for each in _slowest_first(rank)]
        drawn = sorted(rows, key=lambda row: -_seconds(row[2]))[:_MOST_BARS]
        heights = [len(self.ranks) + 2, len(drawn) + 2]
        with mpl.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
            figure = Figure(figsize=(10, 2 + 0.24 * sum(heights)), layout="constrained")
            top, bottom = figure.subplots(2, height_ratios=heights)
            text = [self._heading(), _drawable(self._verdict()), *map(self._promise, self.advice)]
            # matplotlib's own wrapping would read a name with dollar signs as mathematics.
            figure.suptitle("\n".join(textwrap.fill(line, 120) for line in text), x=0.01, ha="left", fontsize=10)
            _bars(
                top,
                "Each rank's step",
                [f"rank {index}" for index in range(len(self.ranks))],
                [_step_ms(rank) for rank in self.ranks],
                [f"{sum(rank.sent_bytes.values()) / 1e3:,.0f} kB sent" for rank in self.ranks],
            )
            _bars(
                bottom,
                "Each table's work on each rank"
                + f": the {len(drawn)} longest of {len(rows)}" * (len(drawn) < len(rows)),
                [f"{_drawable(_shown(name))}, rank {index}" for index, name, _ in drawn],
                [[_ms(table, column) for column in _OF_TABLES] for _, _, table in drawn],
                [_lookups(table) for _, _, table in drawn],
            )
            figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
            figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=110)
        Path(path).write_bytes(picture.getvalue())

    @property
    def _step_seconds(self) -> float:
        return max(rank.step_seconds for rank in self.ranks)

    def _heading(self) -> str:
        return f"A step takes {1e3 * self._step_seconds:.2f} ms, as the mean of {self.ranks[0].steps}."

    def _verdict(self) -> str:
        busy, names = [rank.busy_seconds for rank in self.ranks], [_shown(name) for name in self.busiest_tables]
        tables = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
        return (
            f"Rank {self.busiest_rank} is the busiest, with {1e3 * max(busy):.2f} ms of work, "
            f"{max(busy) * len(busy) / sum(busy):.2f} times the mean. Most of it goes into {tables}."
        )

    def _promise(self, each: advice.Advice) -> str:
        gain = f"{1e3 * each.gain_seconds:.1f} ms less a step ({each.gain_seconds / self._step_seconds:.0%})"
        return f"{each.reason}: expect about {gain}."


def _seconds(table: TableFigures) -> float:
    return sum(table.seconds.values())


def _slowest_first(rank: RankFigures) -> list[tuple[str, TableFigures]]:
    return sorted(rank.tables.items(), key=lambda item: -_seconds(item[1]))


def _ms(figures: RankFigures | TableFigures, column: str) -> float:
    return 1e3 * sum(figures.seconds.get(phase, 0) for phase in _COLUMNS[column][0])


def _step_ms(rank: RankFigures) -> list[float]:
    """Each column, and the rest. On CUDA, phases on different streams overlap, and can add up to more than a step."""
    times = [_ms(rank, column) for column in _COLUMNS]
    return [*times, max(1e3 * rank.step_seconds - sum(times), 0)]


def _lookups(table: TableFigures) -> str:
    return f"{table.ids:,.0f} ids, {table.distinct_rows:,.0f} distinct rows" if table.ids else "looked up elsewhere"


def _shown(name: str) -> str:
    name = name if name.isprintable() else repr(name)
    return name if len(name) <= 40 else f"{name[:22]}...{name[-15:]}"


def _drawable(text: str) -> str:
    """A character that matplotlib's font lacks would be a box, like every other, so it becomes its escape."""
    from matplotlib import font_manager

    known = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    return "".join(each if ord(each) in known else ascii(each)[1:-1] for each in text)


def _flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _bars(axes: Any, title: str, names: list[str], times: list[list[float]], notes: list[str]) -> None:
    """A stacked bar for each name, with a note at its end."""
    colours = {column: colour for column, (_, colour) in _COLUMNS.items()} | {"rest of the step": "#cccccc"}
    places = range(len(names))
    for index, (column, colour) in enumerate(list(colours.items())[: len(times[0])]):
        left = [sum(row[:index]) for row in times]
        bars = axes.barh(places, [row[index] for row in times], left=left, color=colour, label=column)
    axes.bar_label(bars, notes, padding=4, fontsize=8)
    axes.set_yticks(places, names)
    axes.set(xlabel="ms", xlim=(0, 1.45 * max(map(sum, times))), ylim=(len(names) - 0.4, -0.6))
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
