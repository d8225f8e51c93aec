# A commented key shows its default. Any key can be changed for one run:
#   qexport run THIS_FILE --set quantizer.preset=w4a16-block
# Relative paths start at this file's folder; `output` starts at the working directory.

model:
  # A Hub id, or a folder that save_pretrained wrote.
  id: $model
  # revision: main      # a branch, tag or commit
  # A PEFT LoRA, merged on load.
  $adapter
  # auto exports a supported image encoder too; false, the text model alone.
  $vision

chat:
  # system_prompt: null   # the one that the model was trained with
  # tools: null           # a JSON file with OpenAI's list of functions
  # grammar: null         # {json_schema: FILE} or {regex: PATTERN}, which every answer then follows
  # sample_prompt: null   # the question of the bundle's acceptance test
  # greedy; model, as its generation_config.json says; or {temperature, top_k, top_p, seed}.
  $sampler

quantizer:
  # w8a16: 8-bit weights, nearly lossless. w4a16-block: 4-bit, with a scale for every 32 weights.
  # w4a16: 4-bit, with a scale for each channel. Activations are 16-bit in all three.
  preset: $preset
  # The preset decides the keys below; set one to override it.
  # weights: {bits: $bits, block_size: $block_size}
  # embedding: {bits: $embedding_bits}
  # head: {bits: 8}
  # activations: {observer: minmax, headroom: 1.25, shrink_sink: true}
  # kv_cache: {bits: auto}            # 8, or 16 if calibration finds that 8 lose too much
  # rotate: true                      # flattens outliers; folded into the weights
  # rounding: $rounding
  # effort: normal                    # with gptq, high is slower to calibrate and closer to float
  # average_bits: null                # with a 4-bit preset, 4.5 widens the modules that gain most
  #
  # Rules are globs over Hugging Face module names, and the last match wins. For example:
  # rules:
  #   - match: "model.layers.*.mlp.down_proj"
  #     weights: {bits: 8}

calibration:
  # Text like what the model will see: builtin, a file (txt, jsonl, json, csv, parquet), a folder,
  # or a Hub data set.
  data: builtin
  # tokens: $calibration_tokens
  # sequence_length: 512

evaluation:
  # Other text, on which the quantized model is compared with the float one.
  data: builtin
  # tokens: 4096        # 0 skips the evaluation
  # max_kl: $max_kl        # above this, the run stops with exit code 3 and writes no bundle
  # prompts: null       # a file of your own prompts, with the answers that you expect
  # match: exact        # or contains, verbatim, number, regex, json, tool_call
  # ignore_columns: []  # fields of their records that are not meant for the model
  # min_correct: null   # stop if a smaller share of them than this is right
  # max_lost: null      # stop if more of them than this are right in float and wrong quantized

target:
  # `qexport socs` lists the chips. A list quantizes once and writes a bundle for each.
  soc: $soc
  # The version of Qualcomm's runtime in your app. It refuses a newer compiler's binaries.
  qairt: "$qairt"
  # Prompt and answer together, in tokens; and how many prompt tokens one step takes.
  context_length: $context
  prefill_length: $prefill
  # table: Genie looks tokens up on the CPU, so the binaries are smaller. graph: they hold the table.
  embedding: $embedding
  # runtime: null           # genie, geniex or both; by default all that the model allows
  # splits: auto            # parts that are compiled apart; each must be under 2 GiB
  # weight_sharing: true    # false gives a binary for each graph, which an x86 host can load too
  # experts: auto           # for a mixture: switched decodes faster, and dense is half the size
  # backend: local          # or aihub
  # verify: true            # check the graphs on the emulator; use full for a release
  # verify_in_genie: false  # also hold two turns with the bundle in Genie

# The folder to copy to the device.
output: $output
