"""Runs the bundle in the working directory as GenieX would: in_geniex.py TURNS FILE.

GenieX has no x86 build, so this is our reading of its drivers, in qualcomm/geniex-qairt-plugin.
Like them, it knows only metadata.json and the binaries, and nothing of qexport's graphs. A turn has
a `prompt` of ids, the tokens to `force` after it, and perhaps a file of raw RGB `pixels`.
"""

import json
import math
import os
import re
import sys
from pathlib import Path

import numpy as np

from qexport.qnn.binary import read_binary
from tests.support.context_binary import load_graph

GRAPH_NAME = r"(?:[A-Za-z]+_)?ar(\d+)_cl(\d+)_(\d+)_of_(\d+)"
SPECIAL = r"(swa_)?attention_mask|(swa_)?position_ids.*|.*(key|value).*_(in|out)"
WINDOW, HIDDEN = 512, -1e9


def rope_frequencies(encoding, pairs):
    """The frequencies and the gain that GenieX takes from `positional_encoding`."""
    scaling = {key.replace("-", "_"): value for key, value in encoding["rope_scaling"].items()}
    plain = encoding["rope_theta"] ** -(np.arange(pairs) / pairs)
    original = scaling.get("original_max_position_embeddings")
    if scaling["rope_type"] == "longrope":
        gain = math.sqrt(1 + math.log(131072 / original) / math.log(original))
        return plain / np.float32(scaling["long_factor"]), gain
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = np.clip((original * plain / math.tau - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / scaling["factor"]), 1
    return plain, 1  # whatever else it says


class Graph:
    def __init__(self, file, name, ports):
        self.inputs, self.outputs = ports["inputs"], ports["outputs"]
        self.run = load_graph(file, name, ports)
        # An input that is never written holds whatever was in memory.
        generator = np.random.default_rng(0)
        self.buffers = {
            name: generator.integers(0, 256, port["shape"]).astype(port["dtype"]) * 255
            for name, port in self.inputs.items()
        }

    def write(self, name, values):
        """Quantize by truncation, with the reciprocal that the Android build multiplies by."""
        if encoding := self.inputs[name]["encoding"]:
            top, scale = np.iinfo(self.inputs[name]["dtype"]).max, encoding["scale"]
            above = np.float64(values) + encoding["zero_point"] * scale
            values = np.clip(above * (top * (1 / (top * scale))), 0, top)
        self.buffers[name].reshape(-1)[: np.size(values)] = np.ravel(values)

    def execute(self):
        self.results = self.run(self.buffers)

    def read(self, name):
        encoding = self.outputs[name]["encoding"]
        return (np.float32(self.results[name]) - encoding["zero_point"]) * encoding["scale"]


def first_plain(names):
    return next(name for name in names if not re.fullmatch(SPECIAL, name))


def open_graphs(file):
    return {n: Graph(file, n, ports) for n, ports in read_binary(Path(file)).graphs.items()}


class TextDriver:
    def __init__(self, metadata):
        self.settings, self.held, self.caches, self.graphs = metadata["geniex"], 0, {}, {}
        for file in self.settings["ctx_bins"]:
            for name, graph in open_graphs(file).items():
                step, context, split, _ = map(int, re.fullmatch(GRAPH_NAME, name).groups())
                self.graphs[step, context, split] = graph
        self.steps, self.contexts, self.splits = (
            sorted(set(sizes)) for sizes in zip(*self.graphs, strict=True)
        )
        assert len(self.steps) == 2
        assert len(self.graphs) == 2 * len(self.contexts) * len(self.splits)
        self.context = self.contexts[0]
        self.entry = first_plain(self.graphs[self.steps[-1], self.context, 1].inputs)
        assert self.entry in ("input_ids", "inputs_embeds")
        self.tables = {self.entry: self.settings.get("embedding")}
        if metadata["model_id"].startswith("gemma_4_"):
            self.tables["per_layer_inputs"] = self.settings["perlayer_embedding"]

    def answer(self, prompt, force):
        step = self.steps[-1]
        for start in range(0, len(prompt), step):
            logits = self.forward(prompt[start : start + step], step)
        return [logits, *(self.forward([token], self.steps[0]) for token in force)]

    def forward(self, ids, step):
        while self.context < self.contexts[-1] and self.context - step < self.held + len(ids):
            self.context = self.contexts[self.contexts.index(self.context) + 1]
        before = None
        for split in self.splits:
            graph = self.graphs[step, self.context, split]
            if before:
                name = first_plain(before.outputs)
                graph.buffers[name] = before.results[name]
            self.write_masks(graph, len(ids), step)
            self.write_tokens(graph, ids, step)
            if "position_ids_cos" in graph.inputs:
                angles, gain = self.angles(len(ids), graph.inputs["position_ids_cos"]["shape"][-1])
                angles = np.pad(angles, ((0, step - len(ids)), (0, 0)))
                graph.write("position_ids_cos", np.cos(angles) * gain)
                graph.write("position_ids_sin", np.sin(angles) * gain)
            self.execute_with_caches(graph, split, len(ids), step)
            before = graph
        self.held += len(ids)
        return graph.read(first_plain(graph.outputs))[0, len(ids) - 1]

    def angles(self, count, pairs):
        frequencies, gain = rope_frequencies(self.settings["positional_encoding"], pairs)
        return np.outer(self.held + np.arange(count), frequencies), gain

    def write_masks(self, graph, count, step):
        for name, window in (("attention_mask", math.inf), ("swa_attention_mask", WINDOW)):
            if name in graph.inputs:
                width = self.context if window == math.inf else graph.inputs[name]["shape"][-1]
                kept, mask = min(self.held, width - step), np.full((step, width), HIDDEN)
                columns = [*range(kept), *range(width - step, width - step + count)]
                behind = kept + np.arange(count)[:, None] - np.arange(kept + count)
                mask[:count, columns] = np.where((behind >= 0) & (behind < window), 0, HIDDEN)
                graph.write(name, mask)

    def write_tokens(self, graph, ids, step):
        ids = ids + self.settings["context"]["eos_token"][:1] * (step - len(ids))
        for name in self.tables.keys() & graph.inputs.keys():
            if not (table := self.tables[name]):
                graph.write(name, ids)
                continue
            stored = np.fromfile(table["lut_path"], table["datatype"].replace("ufixed", "uint"))
            rows, scaling = stored.reshape(-1, table["size"])[ids], table["quant_param"]
            graph.write(name, (np.float64(rows) + scaling["offset"]) * scaling["scale"])

    def execute_with_caches(self, graph, split, count, step):
        """A split's caches are its own. Each holds its last tokens, in its first slots."""
        found = [name[:-4] for name in graph.outputs if re.fullmatch(".*(key|value).*_out", name)]
        # Without a past_ cache, GenieX would restride the swa_ ones as if they were full-length.
        assert not found or any(name.startswith("past_") for name in found)
        axes = {name: 3 if "key" in name else 2 for name in found}
        for name, axis in axes.items():
            slots = graph.buffers[f"{name}_in"].swapaxes(0, axis)
            _, kept = self.caches.setdefault((split, name), (len(slots), slots[:0].copy()))
            fixed = self.caches[split, name][0] if name.startswith("swa_") else self.context - step
            assert len(slots) == fixed
            slots[: len(kept)] = kept
        graph.execute()
        for name, axis in axes.items():
            size, kept = self.caches[split, name]
            kept = np.concatenate([kept, graph.results[f"{name}_out"].swapaxes(0, axis)[:count]])
            self.caches[split, name] = size, kept[-graph.inputs[f"{name}_in"]["shape"][axis] :]


class PictureDriver(TextDriver):
    """Qwen2.5-VL's and Qwen3-VL's. A picture's tokens have the id -1 here."""

    def __init__(self, metadata):
        super().__init__(metadata)
        assert "vision_encoder.bin" in metadata["model_files"] and self.settings["supports_vision"]
        (self.encoder,) = open_graphs("vision_encoder.bin").values()
        self.is_windowed = metadata["model_id"].startswith("qwen2_5_vl_")
        self.sizes, self.position = self.settings["vision_preprocessing"], 0
        self.merge = self.sizes["spatial_merge_size"]
        self.across = self.sizes["image_width"] // self.sizes["patch_size"] // self.merge
        self.width = self.encoder.outputs["image_features"]["shape"][-1]
        self.table = np.fromfile("embedding_weights.raw", np.float32).reshape(-1, self.width)

    def answer(self, prompt, force, pixels=None):
        self.features, self.deepstack = self.encode(pixels) if pixels else (self.table[:0], [])
        self.positions = []
        for index, token in enumerate(prompt + force):
            if token >= 0:
                self.positions.append([self.position] * 3)
                self.position += 1
            elif prompt[index - 1] >= 0:
                for place in np.ndindex(1, self.across, self.across):
                    self.positions.append([self.position + n for n in place])
                self.position += self.across
        self.start, self.pictured = self.held, np.cumsum([0, *(n < 0 for n in prompt + force)])
        return super().answer(prompt, force)

    def encode(self, file):
        sizes, graph = self.sizes, self.encoder
        colours = np.fromfile(file, np.uint8).reshape(-1, 3) / 255
        colours = (colours - sizes["normalize_mean"]) / sizes["normalize_std"]
        cut = colours.reshape(1, *[self.across, self.merge, sizes["patch_size"]] * 2, 3)
        frames = cut.repeat(sizes["temporal_patch_size"], 0)
        graph.write("pixel_values", frames.transpose(1, 4, 2, 5, 7, 0, 3, 6))
        # Only the sizes are GenieX's here. A graph that read these values would be wrong.
        patches = (self.across * self.merge) ** 2
        pairs = 40 if self.is_windowed else graph.inputs["position_ids_cos"]["shape"][-1]
        for part in ("cos", "sin"):
            graph.write(f"position_ids_{part}", np.ones((patches, pairs)))
        for kind in ("window", "full") * self.is_windowed:
            graph.write(f"{kind}_attention_mask", np.zeros((patches, patches)))
        graph.execute()
        features = graph.read("image_features")
        if self.is_windowed:
            side = 112 // self.merge // sizes["patch_size"]
            grid, starts = np.arange(self.across**2).reshape(self.across, -1), range(0, 99, side)
            order = [
                n for y in starts for x in starts for n in grid[y : y + side, x : x + side].flat
            ]
            features = features[np.argsort(order)]
        return features, [graph.read(n) for n in sorted(graph.outputs) if "deepstack" in n]

    def angles(self, count, pairs):
        encoding = self.settings["positional_encoding"]
        sections = encoding["rope_scaling"]["mrope_section"]
        axes = np.repeat(range(3), sections) if self.is_windowed else np.zeros(pairs, int)
        for axis in () if self.is_windowed else (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        positions = np.array(self.positions[self.held - self.start :][:count])
        return positions[:, axes] * encoding["rope_theta"] ** -(np.arange(pairs) / pairs), 1

    def write_tokens(self, graph, ids, step):
        first, is_picture = self.pictured[self.held - self.start], np.array(ids) < 0
        if "inputs_embeds" in graph.inputs:
            rows = self.table[ids]
            rows[is_picture] = self.features[first:][: is_picture.sum()]
            graph.write("inputs_embeds", rows)
        if "visual_pos_masks" in graph.inputs:
            assert graph.buffers["visual_pos_masks"].itemsize == 1
            graph.write("visual_pos_masks", np.pad(is_picture, (0, step - len(ids))))
            for level, rows in enumerate(self.deepstack):
                if (name := f"deepstack_visual_embeds_{level}") in graph.inputs:
                    graph.write(name, np.pad(rows[first:], ((0, step), (0, 0)))[:step])


if __name__ == "__main__":
    metadata = json.loads(Path("metadata.json").read_text())
    takes_pictures = metadata["model_id"].startswith(("qwen2_5_vl_", "qwen3_vl_"))
    driver = (PictureDriver if takes_pictures else TextDriver)(metadata)
    np.save(sys.argv[2], [row for turn in json.loads(sys.argv[1]) for row in driver.answer(**turn)])
    os._exit(0)  # the native libraries are slow to unload
