# Phi-4-mini. docs/config.md explains every key.
#
# Tested on: a tiny random phi3 model with longrope and partial rotary in Genie. Not on the real
# weights, and not on a device.

model:
  id: microsoft/Phi-4-mini-instruct

quantizer:
  preset: w4a16-block

target:
  soc: SM8750
  context_length: 4096   # the most: past this, longrope switches its frequencies
  embedding: table

output: out/phi-4-mini
