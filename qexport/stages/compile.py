"""Compile each split's graphs to a QNN context binary, and have those very bytes verified."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qexport.cache.digests import digest_of
from qexport.cache.store import Entry
from qexport.errors import CompilerError
from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.execution.session import Pending, Session
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json
from qexport.genie.interface import Variant
from qexport.plan.planner import BasePlan, Binary, ChipPlan
from qexport.qnn.backends import BACKENDS, local
from qexport.qnn.binary import Contents, differences, read_binary
from qexport.qnn.socs import Soc
from qexport.report.results import GraphCheck
from qexport.stages.lower import Lowered
from qexport.stages.prefill import PrefillChecks
from qexport.stages.targets import Targets
from qexport.stages.verify import ProbeVerifier, Verifier

_BINARY_FILE, _RATIOS_FILE = "context.bin", "ratios.json"


@dataclass(frozen=True)
class Compiled:
    name: str  # in the bundle
    file: Path
    checksum: str
    graphs: dict[str, dict[str, Any]]  # each one's inputs and outputs
    checks: list[GraphCheck]  # of the graphs that ran whole on the emulator


@dataclass(frozen=True, kw_only=True)
class CompileTask(Task[Compiled]):
    stage = "compile"

    binary: Binary
    lowered: Lowered
    soc: Soc
    backend: str
    qairt: str | None
    timeout_s: float
    verifier: Verifier | ProbeVerifier | None = None
    unshared: bool = False  # compile the graphs without weight sharing, so that x86 can load them

    @classmethod
    def of(
        cls, plan: BasePlan, target: ChipPlan, binary: Binary, lowered: Lowered
    ) -> "CompileTask":
        here = plan.backend.RUNS_HERE
        return cls(
            binary=binary,
            lowered=lowered,
            soc=target.soc,
            backend=plan.config.target.backend,
            qairt=plan.qairt,
            timeout_s=plan.config.target.aihub_timeout_s,
            memory=binary.compile_memory if here else 0,
            native=here,
        )

    @property
    def graphs(self) -> list[Path]:
        return list(map(self.lowered.graph, self.binary.graphs))

    @property
    def seconds(self) -> float:
        """Estimate the job's seconds."""
        return self.binary.compile_seconds + self.binary.verify_seconds * bool(self.verifier)

    def depends_on(self, digest: FileDigest) -> object:
        compiler = [self.backend, BACKENDS[self.backend].fingerprint(self.soc), self.qairt]
        return [self.lowered.digest, [graph.name for graph in self.graphs], compiler, self.unshared]

    def items(self) -> dict[str, int]:
        compiling, verifying = self._stages
        return {compiling: len(self.graphs)} | (
            {verifying: len(self._verified)} if self.verifier else {}
        )

    @property
    def label(self) -> str:
        return f"compile {self.binary.name} for {self.soc.id}"

    @property
    def _verified(self) -> dict[str, Variant]:
        """List the graphs that this task runs on the emulator."""
        variants = self.binary.emulated if self.verifier else ()
        return {variant.graph_name(self.binary.split): variant for variant in variants}

    @property
    def _stages(self) -> tuple[str, str]:
        """Name the stages that its compile and its verification count toward."""
        return self.binary.split.stage("compile"), self.binary.split.stage("verify")

    def is_done(self, entry: Entry) -> bool:
        if not entry.is_whole():
            return False
        checksum = entry.checksums()[_BINARY_FILE]
        return all(self._ratios(entry, checksum, graph).is_whole() for graph in self._verified)

    def build(self, folder: Path, meter: Meter) -> None:
        self._compile(folder, meter)

    def make(self, entry: Entry, meter: Meter) -> None:
        # A cached binary cannot be loaded here, so to verify it is to compile it again. The fresh
        # one takes its place: it has the same bytes, or else it is the one that was verified.
        before = entry.digest() if entry.is_whole() else None
        compiling, verifying = self._stages
        with meter.stage(verifying if before else compiling), entry.writing() as folder:
            sessions = self._compile(folder, meter)
        meter.count(compiling, len(self.graphs), cached=entry.digest() == before)
        if self.verifier is None:
            return
        for graph, variant in self._verified.items():
            ratios = self._ratios(entry, entry.checksums()[_BINARY_FILE], graph)
            if not ratios.is_whole():
                with meter.stage(verifying), ratios.writing() as folder:
                    measured = self.verifier.measure(sessions[graph], self.lowered, variant)
                    write_json(folder / _RATIOS_FILE, measured)
        meter.count(verifying, len(self._verified), cached=False)

    def result(self, entry: Entry) -> Compiled:
        checksum, checks = entry.checksums()[_BINARY_FILE], []
        if self.verifier:
            spec, split = self.lowered.spec, self.binary.split
            for graph, variant in self._verified.items():
                ratios = read_json_object(self._ratios(entry, checksum, graph).path / _RATIOS_FILE)
                checks.append(gates.judge_graph(self.soc.id, spec, split, variant, ratios))
        graphs = self._interfaces()
        return Compiled(self.binary.name, entry.path / _BINARY_FILE, checksum, graphs, checks)

    def _interfaces(self) -> dict[str, dict[str, Any]]:
        return {name: self.lowered.interface(name) for name in self.binary.graphs}

    def _compile(self, folder: Path, meter: Meter) -> dict[str, Any]:
        backend, binary = BACKENDS[self.backend], folder / _BINARY_FILE
        if self.unshared:
            return local.compile_unshared(self.graphs, self.soc, binary)
        sessions = backend.compile_binary(
            self.graphs,
            self.soc,
            self.qairt,
            binary,
            journal_beside(folder),
            self.timeout_s,
            meter.warn,
        )
        self._read_back(binary, meter)
        return sessions

    def _read_back(self, binary: Path, meter: Meter) -> None:
        """Refuse a binary that is not what the manifest will say: its chip, graphs and tensors."""
        if not local.runs_here():
            meter.warn("The binaries were not opened, since QNN's libraries do not run here.")
            return
        meant = Contents(self.qairt, self.soc.soc_model, self.soc.htp_arch, self._interfaces())
        if faults := list(differences(read_binary(binary), meant)):
            raise CompilerError(
                f"{self.binary.name} is not the binary that was asked for: {'; '.join(faults[:3])}."
            )

    def _ratios(self, entry: Entry, checksum: str, graph: str) -> Entry:
        """Name a graph's measurements after the binary's checksum, so that they vouch for no other
        bytes.
        """
        assert self.verifier
        checked = [checksum, graph, self.verifier.key(self.binary.split)]
        return replace(entry, item=f"checks-{digest_of(checked)[:32]}")


def journal_beside(folder: Path) -> Path:
    """Put the journal outside the binary's entry, where it outlives an attempt that fails."""
    return folder.with_name("journal")


Compiling = list[tuple[CompileTask, Pending[Compiled]]]


def start_compiles(
    session: Session,
    plan: BasePlan,
    lowered: Lowered,
    targets: Targets,
    verifier: Verifier | ProbeVerifier | None,
) -> Compiling:
    """Start compiling a split for each chip."""
    verifier = verifier.of(lowered.split) if isinstance(verifier, Verifier) else verifier
    tasks = [
        replace(CompileTask.of(plan, target, binary, lowered), verifier=verifier)
        for target in targets
        for binary in target.binaries
        if binary.split == lowered.split
    ]
    return [(task, session.start(task)) for task in tasks]


def finish_compiles(
    session: Session, targets: Targets, prefill: PrefillChecks | None, *splits: Compiling
) -> dict[str, list[Compiled]]:
    """Wait for each chip's binaries. One whose compile or verification fails leaves `targets`."""
    compiling = [pair for split in splits for pair in split]
    _show_progress(session, compiling, prefill)
    started = {(task.soc.id, task.binary.name): pending for task, pending in compiling}
    compiled = {}
    for target in targets:
        with targets.guard(target):
            binaries = [started[target.soc.id, binary.name].result() for binary in target.binaries]
            checks = [check for binary in binaries for check in binary.checks]
            checks += prefill.judge(target) if prefill else ()
            order = [graph for binary in binaries for graph in binary.graphs]
            checks.sort(key=lambda check: order.index(check.graph))
            session.report.verification += checks
            gates.check_graphs(checks)
            compiled[target.soc.id] = binaries
    return compiled


def _show_progress(session: Session, compiling: Compiling, prefill: PrefillChecks | None) -> None:
    work = [task.seconds for task, pending in compiling if not pending.is_done()]
    expected_s = sum(work) / min(session.options.parallel_jobs, len(work) or 1)
    started: list[Pending[Any]] = [pending for _, pending in compiling]
    if prefill:
        session.show_progress("compile and verify", [*started, *prefill.pending], expected_s)
    else:
        session.show_progress("compile", started, expected_s)
