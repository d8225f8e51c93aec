"""report.html: one file, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from qexport.report import plots, tables
from qexport.report.results import Report, decibels

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #667085; --rule: #d9dee7;
  --paper: #fff; --one: #2f62d9; --two: #d9702f; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --soft: #98a2b3; --rule: #343c4a;
  --paper: #14181f; --one: #7aa2ff; --two: #ffa86b; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 920px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem; }
p { color: var(--soft); margin: .3rem 0 .6rem; }
pre { white-space: pre-wrap; border-left: 4px solid var(--two); padding: .4rem .8rem; }
.scroll { overflow: auto; max-height: 46rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .15rem .6rem; border-bottom: 1px solid var(--rule); }
th:first-child, td:first-child, .words th, .words td { text-align: left; }
.words td { white-space: pre-wrap; vertical-align: top; }
svg { width: 100%; margin-top: .6rem; } text { font-size: 12px; fill: var(--soft); }
rect { fill: var(--one); } line { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; } g text { fill: currentColor; }
.series0 { color: var(--one); } .series1 { color: var(--two); }
"""


def render_report(report: Report) -> str:
    title = escape(f"{report.model}, {report.preset}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>qexport: {title}</title><style>{_STYLE}</style><h1>{title}</h1>"
        + "\n".join(_sections(report))
        + "</html>\n"
    )


def _sections(report: Report) -> Iterator[str]:
    chips = ", ".join(bundle.soc for bundle in report.bundles)
    yield f"<p>{escape(chips)} · {report.wall_s:,.1f} s · peak {report.peak_rss_mb:,.0f} MiB</p>"
    for note in filter(None, [report.error, *report.warnings]):
        yield f"<pre>{escape(note)}</pre>"
    if report.quality:
        yield _heading("Quality", f"Simulated against float. The gate is KL {report.max_kl:g}.")
        yield _table(tables.quality(report))
    if report.verification:
        yield _heading("Verification", "Compiled graphs on the emulator, against the simulation.")
        yield _table(tables.verification(report))
    yield _heading("Stages", "Time and memory include child processes.")
    yield _table(tables.stages(report))
    yield plots.timeline(report.timeline, report.wall_s)
    yield _heading("Memory", "")
    yield plots.lines({"all processes": report.memory}, " s", " MiB")
    if report.sizes:
        yield _heading("Size by component", "")
        yield plots.sizes(report.sizes)
    if report.layers:
        yield from _errors(report)
    if report.answers:
        yield _heading("Answers", "Greedy, from the float model and the simulated quantized one.")
        yield _table(tables.answers(report), "words")
    if report.predictions:
        yield _heading("Predictions", "The likeliest token after each of the sample text's.")
        keys, shown = ("token", "float", "quantized"), report.predictions
        rows = [[*(repr(p[key])[1:-1] for key in keys), f"{p['kl']:.4f}"] for p in shown]
        shades = [[0, 0, 0.6 * (p["float"] != p["quantized"]), min(p["kl"], 1)] for p in shown]
        yield _table([["Text", "Float", "Quantized", "KL"], *rows], "words", shades)


def _errors(report: Report) -> Iterator[str]:
    yield _heading("Error by layer", "Signal to noise of each layer's output; higher is better.")
    yield plots.lines(
        {
            name: [(layer["layer"], decibels(layer[key])) for layer in report.layers]
            for name, key in (("the layer alone", "error"), ("with all before it", "running_error"))
        },
        "",
        " dB",
    )
    by_layer: dict[str, dict[str, float]] = defaultdict(dict)
    for name, error in report.modules.items():
        if name.startswith("model.layers."):
            by_layer[name.split(".")[2]][name.rpartition(".")[2]] = decibels(error)
    values = [value for row in by_layer.values() for value in row.values()]
    best, spread = max(values), max(max(values) - min(values), 6)
    head = decibels(report.modules["lm_head"])
    note = f"Signal to noise of the weights' rounding, in dB. The head's is {head:.1f}."
    yield _heading("Error by module", note)
    rows = [[layer, *(f"{db:.1f}" for db in row.values())] for layer, row in by_layer.items()]
    shades = [[0, *((best - db) / spread for db in row.values())] for row in by_layer.values()]
    yield _table([["Layer", *by_layer["0"]], *rows], "", shades)


def _heading(title: str, note: str) -> str:
    return f"<h2>{title}</h2><p>{escape(note)}</p>"


def _table(table: tables.Table, kind: str = "", shades: Sequence[Iterable[float]] = ()) -> str:
    def cell(text: str, shade: float) -> str:
        style = f' style="background:rgb(217 112 47/{shade * 0.6:.2f})"' if shade > 0.02 else ""
        return f"<td{style}>{escape(text)}</td>"

    header, *rows = table
    shades = shades or [[0] * len(header)] * len(rows)
    body = "".join(
        f"<tr>{''.join(map(cell, row, shade))}</tr>"
        for row, shade in zip(rows, shades, strict=True)
    )
    names = "".join(f"<th>{escape(name)}</th>" for name in header)
    return f'<div class="scroll"><table class="{kind}"><tr>{names}</tr>{body}</table></div>'
