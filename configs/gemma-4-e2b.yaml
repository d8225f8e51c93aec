# Gemma 4 E2B's text model. docs/config.md explains every key.
#
# Tested on: a tiny random gemma4_text model in Genie. Not on the real weights, and not on a device.

model:
  id: google/gemma-4-E2B-it
  vision: false

quantizer:
  preset: w4a16-block

target:
  soc: SM8750
  context_length: 4096

output: out/gemma-4-e2b
