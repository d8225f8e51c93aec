"""Opens an embedding model's pipeline without its gates."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from qexport.checkpoint.sentence_transformers import is_embedder
from qexport.commands.model_source import ModelSource
from qexport.commands.provenance import check_quantized, check_sources
from qexport.config.schema import Evaluation
from qexport.errors import InputError
from qexport.execution.session import Options, Session
from qexport.pipeline import session_for
from qexport.plan.embedder import EmbedderPlan
from qexport.plan.planner import locate_model
from qexport.stages.compile import Compiled
from qexport.stages.embedder.load import LoadedEmbedder
from qexport.stages.embedder.pipeline import EmbedderPipeline, open_pipeline
from qexport.stages.embedder.quantize import QuantizedEmbedder


@dataclass(frozen=True)
class UngatedEmbedder:
    session: Session
    plan: EmbedderPlan
    loaded: LoadedEmbedder
    model_source: ModelSource
    pipeline: EmbedderPipeline

    def quantize(self) -> QuantizedEmbedder:
        """Quantize the model, and warn if it is not the one in the bundle that was given."""
        model = self.pipeline.quantized.result()
        made = self.loaded.sources, model.checksum, self.plan.config.quantizer
        check_quantized(self.model_source, *made, self.session.warn)
        return model

    def compile(self) -> dict[str, list[Compiled]]:
        """Compile each chip's binary, and raise if any chip fails."""
        self.quantize()
        compiled = self.pipeline.compiled.result()
        self.pipeline.targets.raise_failures()
        return compiled


@contextlib.contextmanager
def ungated_embedder(
    model_source: ModelSource, options: Options, until: str, **target: object
) -> Iterator[UngatedEmbedder]:
    """Run as far as the load stage. `target` changes keys of that section."""
    model_source.require_sources()
    config = model_source.config.model_copy(deep=True)
    config.target = config.target.model_copy(update=target | {"verify": False})
    config.evaluation.baseline = None
    if not model_source.has_sources("evaluation"):
        config.evaluation = Evaluation()
    with session_for(config, replace(options, until=until)) as session:
        if not is_embedder(repository := locate_model(config)):
            raise InputError(
                "model.id is no embedding model, since it has no modules.json. Give a model that "
                "sentence-transformers saved, or use `qexport chat`."
            )
        pipeline = open_pipeline(session, config, repository, gated=False)
        loaded = pipeline.loaded.result()
        check_sources(model_source, loaded.sources, session.warn)
        yield UngatedEmbedder(session, pipeline.plan, loaded, model_source, pipeline)
