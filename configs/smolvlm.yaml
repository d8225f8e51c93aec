# SmolVLM-256M with its image encoder. docs/images.md explains how pictures go in.
#
# Tested on: the real weights, in Genie on the emulator. Not on a device.

model:
  id: HuggingFaceTB/SmolVLM-256M-Instruct
  # The model's own processor cuts a picture into as many as 17 tiles, which reads small print far
  # better. That needs a context of 2048, and the emulator takes minutes for each tile.
  max_tiles: 1

target:
  soc: SM8750

output: out/smolvlm
