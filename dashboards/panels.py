"""The few kinds of panel that the dashboards are made of, and the frame around them."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
WIDTH = 24

# The SDK's panel builders have no common base.
Panel = Any
# PromQL by the legend of its series.
Queries = Mapping[str, str]
# A word and a colour for each value.
Words = Mapping[int, tuple[str, str]]


def number(
    title: str,
    about: str,
    query: str,
    *,
    unit: str = "short",
    colours: Mapping[float, str] | None = None,
    words: Words | None = None,
    absent: str = "no data",
) -> Panel:
    """The value now. With `colours` it is green below the first, and never green without data."""
    missing = models.SpecialValueMap(
        models.DashboardSpecialValueMapOptions(
            models.SpecialValueMatch.NULL_AND_NAN, models.ValueMappingResult(absent, "#6e6e6e")
        )
    )
    return (
        _panel(stat.Panel(), title, about, [_query(query).instant()])
        .height(4)
        .unit(unit)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.BACKGROUND)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(_steps("green" if colours else "blue", colours or {}))
        .mappings([missing, *([_mapping(words)] if words else [])])
    )


def graph(
    title: str,
    about: str,
    queries: Queries,
    unit: str,
    *,
    stacked: bool = False,
    top: float | None = None,
) -> Panel:
    panel = (
        _panel(timeseries.Panel(), title, about, _ranges(queries))
        .height(8)
        .unit(unit)
        .min(0)
        .fill_opacity(40 if stacked else 8)
        .show_points(kinds.VisibilityMode.AUTO)
        .tooltip(
            common.VizTooltipOptions()
            .mode(kinds.TooltipDisplayMode.MULTI)
            .sort(kinds.SortOrder.DESCENDING)
        )
        .legend(common.VizLegendOptions().show_legend(True))
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
    return panel if top is None else panel.max(top)


def timeline(title: str, about: str, queries: Queries, words: Words) -> Panel:
    """A coloured band for each series."""
    return (
        _panel(statetimeline.Panel(), title, about, _ranges(queries))
        .height(7)
        .mappings([_mapping(words)])
        .color_scheme(
            dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text")
        )
        .merge_values(True)
        .show_value(kinds.VisibilityMode.AUTO)
        .row_height(0.8)
        .legend(common.VizLegendOptions().show_legend(False))
    )


def bars(title: str, about: str, legend: str, query: str, colour: str) -> Panel:
    """Each series' way from 0 to 1, now."""
    return (
        _panel(bargauge.Panel(), title, about, [_query(query).legend_format(legend).instant()])
        .height(7)
        .unit("percentunit")
        .min(0)
        .max(1)
        .orientation(kinds.VizOrientation.HORIZONTAL)
        .display_mode(kinds.BarGaugeDisplayMode.BASIC)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(_steps(colour, {}))
    )


def listing(
    title: str, about: str, query: str, value: str, words: Words | None = None, *, unit: str = ""
) -> Panel:
    """A row of labels for each series, the highest first. `value` names the column of values."""
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    panel = (
        _panel(table.Panel(), title, about, [_query(query).format(PromQueryFormat.TABLE).instant()])
        .height(7)
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
        .sort_by([common.TableSortByFieldState().display_name(value).desc(True)])
    )
    if unit:
        panel.override_by_name(value, [models.DynamicConfigValue("unit", unit)])
    if words:
        looks = {"mappings": [_mapping(words)], "custom.cellOptions": {"type": "color-background"}}
        panel.override_by_name(value, [models.DynamicConfigValue(*look) for look in looks.items()])
    return panel


def choice(label: str, metric: str) -> dashboard.QueryVariable:
    """A filter on one label. "All" also matches series that don't have the label."""
    query = f"label_values({metric}, {label})"
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(query)
        .definition(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
    )


def board(
    name: str,
    about: str,
    filters: Sequence[dashboard.QueryVariable],
    rows: Sequence[str | list[Panel]],
) -> dashboard.Dashboard:
    """Each of `rows` is a heading, or panels that share the width equally."""
    siblings = (
        dashboard.DashboardLink("Plumbline")
        .type(models.DashboardLinkType.DASHBOARDS)
        .tags(["plumbline"])
        .include_vars(True)
        .keep_time(True)
        # The SDK's default would tuck the link into a menu.
        .placement(None)
    )
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    result = (
        dashboard.Dashboard(f"Plumbline / {name.capitalize()}")
        .uid(f"plumbline-{name}")
        .description(about)
        .tags(["plumbline"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(siblings)
        .variables([source, *filters])
    )
    ids = iter(range(1, 1000))
    for row in rows:
        if isinstance(row, str):
            result.with_row(dashboard.Row(row).id(next(ids)))
        else:
            for panel in row:
                result.with_panel(panel.id(next(ids)).span(WIDTH // len(row)))
    return result


def _panel(panel: Panel, title: str, about: str, queries: Sequence[prometheus.Dataquery]) -> Panel:
    named = [query.ref_id(chr(ord("A") + place)) for place, query in enumerate(queries)]
    return panel.title(title).description(about).datasource(SOURCE).targets(named)


def _query(promql: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(promql)


def _ranges(queries: Queries) -> list[prometheus.Dataquery]:
    return [_query(promql).legend_format(legend).range() for legend, promql in queries.items()]


def _steps(base: str, colours: Mapping[float, str]) -> dashboard.ThresholdsConfig:
    steps = [models.Threshold(value, colour) for value, colour in [(None, base), *colours.items()]]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def _mapping(words: Words) -> models.ValueMap:
    return models.ValueMap(
        {str(value): models.ValueMappingResult(*word) for value, word in words.items()}
    )
