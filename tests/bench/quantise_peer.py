"""llmcompressor's data-free path: MODEL SCHEME OUT. Prints its seconds, without the imports."""

import os
import sys
import time

from llmcompressor import model_free_ptq

model, scheme, out = sys.argv[1:]
start = time.perf_counter()
ignore = ["lm_head", "re:.*embed_tokens"]
model_free_ptq(model, out, scheme=scheme, ignore=ignore, max_workers=len(os.sched_getaffinity(0)), device="cpu")
print(f"\n{time.perf_counter() - start}")
