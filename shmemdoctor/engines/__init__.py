"""Answers whether a model runs on a GPU, from its config alone.

    check -d t4 --model Qwen/Qwen3-Next-80B-A3B-Instruct --engine vllm -- -tp 2

1. `fetching` finds the config, in a folder or on the Hub.
2. `drivers/survey.py` builds the model on the meta device, for its size and its kinds of layer.
3. `drivers/shrinking.py` cuts the config down from 48 layers to the 4 that hold every kind, in a scratch folder.
4. `drivers/with_vllm.py FOLDER -tp 2` is checked like any other script.
5. `transcripts` adds to each run what its driver said that it covered.
"""
