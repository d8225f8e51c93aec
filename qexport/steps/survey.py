"""Which stages of a plan are cached, found without reading weights."""

from pathlib import Path

from qexport import keys
from qexport.cache.digests import Digests, hash_file
from qexport.cache.store import Entry
from qexport.errors import InputError
from qexport.model.source import local_files
from qexport.model.text_files import TextFiles
from qexport.plan.planner import Plan
from qexport.stages.tasks import block_entries


def cached_stages(plan: Plan, root: Path) -> dict[str, bool]:
    config, digests = plan.config, Digests(root / "digests")
    stages = ["load", "calibrate", "convert", "evaluate", "lower", "compile"]
    cached = dict.fromkeys(stages, False)
    if not config.evaluation.tokens:
        del cached["evaluate"]

    if config.model.adapter and not plan.adapter:  # it is at fault
        return cached

    def digest(file: Path) -> str | None:
        is_weights = file.suffix == ".safetensors"
        return digests.remembered(file) or (None if is_weights else hash_file(file))

    try:
        files = local_files(plan.repository, plan.adapter_folder)
        data = Entry(
            root,
            keys.load(config, TextFiles(files.folder, files.adapter), plan.spec.vocab_size, digest),
        )
        cached["load"] = data.exists()
        blocks = block_entries(Entry(root, keys.quantize(config, files, data, digest)), plan.spec)
        model = keys.model(blocks)
    except (InputError, OSError, ValueError, KeyError):  # the rest is made from what is missing
        return cached
    cached["calibrate"] = cached["convert"] = True
    if "evaluate" in cached:
        cached["evaluate"] = Entry(root, keys.evaluate(config, model, data)).exists()
    lowered = {split: keys.lower(model, split, plan.variants) for split in plan.splits}
    cached["lower"] = all(Entry(root, key).exists() for key in lowered.values())
    cached["compile"] = all(
        Entry(
            root, keys.binary(config, lowered[binary.split], target.soc, binary.variants)
        ).exists()
        for target in plan.targets
        for binary in target.binaries
    )
    return cached
