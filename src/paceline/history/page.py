"""A run's story as one HTML page. Its charts are SVG from matplotlib, and it has no script and loads nothing.

Text of the user's, such as a metric's name or an exception, goes only into the HTML, where it is escaped.
"""

import importlib.util
import io
import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

from paceline.core.errors import ConfigurationError
from paceline.history import wording
from paceline.history.story import SHARES, Stint, Story

_INK = "#1f2933"
_BLUE = "#2f6fb3"
_RED = "#c5372c"
_COLOURS = {"computing": _BLUE, "data": "#e0a030", "waiting": "#8a63b8", "saving": "#3c9d6b", "restarting": _RED}
_STYLE = f"""
body {{ font: 15px/1.45 system-ui, sans-serif; color: {_INK}; background: #fff; max-width: 60rem; margin: 1.5rem auto;
       padding: 0 1rem; overflow-wrap: anywhere; }}
h1 {{ font-size: 1.4rem; }} h2 {{ font-size: 1.05rem; margin: 1.5rem 0 .4rem; }} h3 {{ font-size: .95rem; margin: 0; }}
dl {{ display: flex; flex-wrap: wrap; gap: .6rem 2rem; margin: 0; }}
dt {{ color: #616e7c; font-size: .8rem; }} dd {{ margin: 0; font-weight: 600; }}
svg {{ width: 100%; height: auto; }}
.bar {{ display: flex; height: 1.4rem; border-radius: 4px; overflow: hidden; }}
.key {{ display: flex; flex-wrap: wrap; gap: .2rem 1.3rem; margin-top: .4rem; }}
.key i {{ display: inline-block; width: .75rem; height: .75rem; margin-right: .35rem; border-radius: 2px; }}
.metrics {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem; }}
table {{ border-collapse: collapse; width: 100%; }}
th, td {{ text-align: left; padding: .25rem .8rem .25rem 0; border-bottom: 1px solid #e4e7eb; vertical-align: top; }}
th, td:nth-child(-n+4) {{ white-space: nowrap; }}
"""


def render(location: str, story: Story, advice: Sequence[str]) -> str:
    """The whole page."""
    require_matplotlib()
    figures = "".join(f"<div><dt>{label}</dt><dd>{_text(text)}</dd></div>" for label, text in wording.summary(story))
    sections = {
        "Where the time went": _shares(story),
        "Attempts, saves and failures": _timeline(story) + _attempts(story),
        "Advice": "<ul>" + "".join(f"<li>{_text(sentence)}</li>" for sentence in advice) + "</ul>" if advice else "",
        "Logged metrics": _metrics(story),
    }
    body = "".join(f"<h2>{title}</h2>{html}" for title, html in sections.items() if html)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>Paceline: {_text(location)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{_text(location)}</h1><dl>{figures}</dl>{body}</body></html>\n"
    )


def _text(text: str) -> str:
    return escape(wording.printable(text))


def _shares(story: Story) -> str:
    bar = "".join(f'<div style="width:{story.shares[key]:.2%};background:{_COLOURS[key]}"></div>' for key in SHARES)
    key = "".join(
        f'<span><i style="background:{_COLOURS[key]}"></i>{name} {story.shares[key]:.1%}</span>'
        for key, name in SHARES.items()
    )
    return f'<div class="bar">{bar}</div><div class="key">{key}</div>'


def _attempts(story: Story) -> str:
    def row(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    rows = [row("th", ["Started", "Processes", "From", "To", "Stop", "Cost"])]
    for one in story.attempts:
        span = f"{one.first_update:,}", f"{one.last_update:,}"
        rows.append(
            row("td", [wording.moment(one.started), one.processes, *span, one.cause, wording.cost(one, story.unit)])
        )
    return f"<table>{''.join(rows)}</table>"


def _timeline(story: Story) -> str:
    origin = story.attempts[0].started
    length = story.attempts[-1].ended - origin
    scale, unit = (3600, "hours") if length > 7200 else (60, "minutes") if length > 180 else (1, "seconds")

    def at(time: float) -> float:
        return (time - origin) / scale

    figure = _figure(9.6, 4.2)
    progress, speed = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    for attempt, points in zip(story.attempts, story.throughput, strict=True):
        _draw_attempt(progress, attempt, story.saves, at)
        edges = [attempt.started, *(time for time, _ in points)]
        speed.stairs([value for _, value in points], list(map(at, edges)), baseline=None, color=_BLUE, linewidth=1.5)
    saved = [at(save["time"] - save["seconds"]) for save in story.saves], [save["update"] for save in story.saves]
    progress.plot(*saved, "o", color=_COLOURS["saving"], ms=5, label="save")
    by_label = {label: handle for handle, label in zip(*progress.get_legend_handles_labels(), strict=True)}
    progress.legend(by_label.values(), by_label, edgecolor="none", framealpha=1, loc="upper left", ncols=4)
    progress.set_ylabel(story.unit if story.unit in ("update", "batch") else "")
    speed.set(xlabel=unit, ylabel="samples/s", ylim=(0, 1.15 * speed.get_ylim()[1]))
    return _svg(figure, "timeline")


def _draw_attempt(axes: Any, attempt: Stint, saves: list[dict[str, Any]], at: Callable[[float], float]) -> None:
    began = {save["time"] - save["seconds"]: save["update"] for save in saves}
    own = {time: update for time, update in began.items() if attempt.started <= time <= attempt.ended}
    times = [attempt.started, *own, attempt.ended]
    updates = [attempt.first_update, *own.values(), attempt.last_update]
    axes.plot(list(map(at, times)), updates, color=_BLUE, label="attempt")
    if attempt.restart_seconds:
        ends = at(attempt.ended), at(attempt.ended + attempt.restart_seconds)
        axes.axvspan(*ends, color=_RED, alpha=0.12, linewidth=0, label="restart")
    if attempt.has_failed:
        axes.plot(at(attempt.ended), attempt.last_update, "x", color=_RED, ms=9, mew=2, label="failure", zorder=4)


def _metrics(story: Story) -> str:
    charts = []
    for number, (name, points) in enumerate(story.metrics.items()):
        figure = _figure(4.7, 2.2)
        axes = figure.subplots()
        values = [math.nan if value is None else value for _, value in points]
        axes.plot([update for update, _ in points], values, color=_BLUE, marker="." if len(points) < 30 else "")
        for update in (update for update, value in points if value is None):
            axes.axvline(update, color=_RED, linewidth=0.8)
        note = " (red: not finite)" if any(value is None for _, value in points) else ""
        charts.append(f"<div><h3>{_text(name)}{note}</h3>{_svg(figure, f'metric-{number}')}</div>")
    return f'<div class="metrics">{"".join(charts)}</div>' if charts else ""


def require_matplotlib() -> None:
    """Raise `ConfigurationError` unless the extra is installed."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigurationError(
            '--html needs matplotlib. Install the extra, with pip install ".[report]" in a clone, or matplotlib itself.'
        )


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _svg(figure: Any, name: str) -> str:
    from matplotlib import rc_context

    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e4e7eb")
        axes.set_axisbelow(True)
    file = io.StringIO()
    # The salt keeps the ids of one page's charts apart.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = file.getvalue()
    return svg[svg.index("<svg") :].replace("<svg", f'<svg role="img" aria-label="{name}"', 1)
