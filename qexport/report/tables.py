"""A report's figures as rows of plain text, for the terminal, Markdown and HTML alike."""

from qexport.report.results import Quality, Report, Stage

Table = list[list[str]]  # the first row is the header


def stages(report: Report) -> Table:
    def cached(stage: Stage) -> str:
        if stage.cached or not stage.items_cached:
            return "yes" if stage.cached else "no"
        return f"{stage.items_cached} of {stage.items}"

    def row(name: str, wall: float, cpu: float, peak: float, state: str) -> list[str]:
        return [name, f"{wall:,.1f} s", f"{cpu:,.1f} s", f"{peak:,.0f} MiB", state]

    cpu = sum(stage.cpu_s for stage in report.stages)
    return [
        ["Stage", "Wall", "CPU", "Peak memory", "Cached"],
        *(row(s.name, s.wall_s, s.cpu_s, s.peak_rss_mb, cached(s)) for s in report.stages),
        row("total", report.wall_s, cpu, report.peak_rss_mb, ""),
    ]


def quality(report: Report) -> Table:
    def row(name: str, found: Quality) -> list[str]:
        rise = found.quantized_ppl / found.float_ppl - 1
        return [
            name,
            f"{found.tokens:,}",
            f"{found.kl:.4f}",
            f"{found.top1:.1%}",
            f"{found.float_ppl:.2f}",
            f"{found.quantized_ppl:.2f} ({rise:+.1%})",
        ]

    scored = {"held-out": report.quality, "full context": report.full_context}
    return [
        ["Quality", "Tokens", "KL", "Top-1", "Float ppl", "Simulated ppl"],
        *(row(name, found) for name, found in scored.items() if found),
    ]


def verification(report: Report) -> Table:
    return [
        ["Compiled graph", "SoC", "Nearest its limit", "SQNR", "Limit"],
        *(
            [check.graph, check.soc, check.tensor, f"{check.sqnr_db:g} dB", f"{check.min_db:g} dB"]
            for check in report.verification
        ),
    ]


def answers(report: Report) -> Table:
    return [
        ["Prompt", "Float", "Quantized (simulated)"],
        *([row["prompt"], row["float"], row["quantized"]] for row in report.answers),
    ]


def outcomes(reports: list[tuple[str, Report]]) -> Table:
    """A row for each config and chip."""
    rows = [["Config", "SoC", "Result", "Bundle or cause"]]
    for name, report in reports:
        for bundle in report.bundles:
            if bundle.error:
                rows.append([name, bundle.soc, "failed", bundle.error.splitlines()[0]])
            else:
                rows.append([name, bundle.soc, "ok", bundle.output if bundle.written else ""])
        if not report.bundles:
            rows.append([name, "", "failed", (report.error or "\n").splitlines()[0]])
    return rows
