"""A Python program of the first release. It uses every name of the package."""

import numpy as np
import shardwright as sw

TABLE = "model.embed_tokens.weight"
CLUSTER = {"gpu": "H100-80GB", "gpus": 2, "seq": 8, "global_batch": 4}

notes, ticks = [], []
assert sw.__version__
assert sw.inspect("llama")["family"] == "llama"
assert sw.plan("llama", tp=2, patterns={"embedding": "col"})["ranks"] == 2
sw.split("llama", "tp2", tp=2, sync=False, note=notes.append, progress=lambda *tick: ticks.append(tick))
sw.reshard("tp2", "pp2", pp=2, only_ranks="0-1")
sw.merge("pp2", "whole", max_file_size="1kB", dequantise=False)
assert ticks and sw.check("whole", against="llama")["ok"]
assert sw.verify("tp2", against="llama", seq=4)["ok"]
assert sw.forward("tp2", "ids.safetensors", "logits.safetensors")["output"] == "logits.safetensors"
assert sw.run("jobs/convert.toml")["ok"]
request = {"rule": "softmax", "mesh": [2], "inputs": [{"shape": [4, 4], "dims_mapping": [0, -1]}]}
assert sw.propagate([request])[0]["outputs"][0]["dims_mapping"] == [0, -1]
assert sw.balance("jobs/layers.json", pp=2, micro_batches=4, memory="1GB")["fits"]
assert sw.estimate("llama", tp=2, **CLUSTER)["verdict"] == "fits"
assert sw.search("llama", top=1, **CLUSTER)["layouts"]
assert "linear" in sw.plugins()["layers"]

shards = sw.Shards("pp2", tp=2)
held = shards.of(1)[TABLE]
assert isinstance(held, sw.Shard)
assert (held.dtype, held.shape, held.global_shape, held.ranges) == ("F32", [3, 8], [6, 8], [[[3, 6]], [[0, 8]]])
loaded = [shards.load(rank) for rank in range(shards.ranks)]
assert isinstance(loaded[0][TABLE], sw.Tensor) and len(loaded[0][TABLE].bytes()) == 96
table = np.from_dlpack(shards.join(TABLE, [tensors[TABLE] for tensors in loaded]))
own = np.empty((3, 8), np.float32)
shards.load_into(1, {TABLE: own})
assert (own == table[3:]).all() and (own == np.from_dlpack(shards.cut(TABLE, 1, table))).all()
for rank, tensors in enumerate(loaded):
    shards.save(rank, tensors, "saved", tag="step 1")
assert sw.check("saved", against="llama")["ok"]
try:
    sw.inspect("./absent")
except sw.Error:
    print("done")
