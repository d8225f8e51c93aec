# An embedding model, for searching documents. docs/embeddings.md explains it.
#
# Tested on: the real weights, in Genie on the emulator. Not on a device.

model:
  id: sentence-transformers/all-MiniLM-L6-v2

target:
  soc: SM8750

output: out/minilm
