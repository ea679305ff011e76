"""A training step at tp 2 on gloo, against transformers' own tensor parallelism in the same two processes."""

import argparse
import sys
import tempfile
import time

from harness import BUILD, ROOT, interleaved, print_machine, report

sys.path.extend(str(ROOT / folder) for folder in ("tests", "tests/live", "core/api/python"))

import torch
import torch.distributed as dist
import transformers
from processes import collectives_run, on_ranks

SIZES = {"vocab_size": 8192, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2,
         "hidden_size": 512, "head_dim": 64, "tie_word_embeddings": False}  # fmt: skip
RECURRENT = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 128,
             "linear_value_head_dim": 128}  # fmt: skip


def ours(folder, **changes):
    import shardwright.torch as swt

    return swt.parallelize(transformers.AutoModelForCausalLM.from_pretrained(folder, **changes), tp=2).train()


def theirs(folder, **changes):
    config = transformers.distributed.DistributedConfig(tp_size=2)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **changes).train()


def measure(folder, shape, rounds):
    ids = torch.randint(0, SIZES["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
    losses, counts = {}, {}

    def stepping(make):
        model = make(folder)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        with collectives_run() as counts[make.__name__]:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        losses[make.__name__] = loss.item()

        def step():
            dist.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            dist.barrier()
            return time.perf_counter() - start

        return step

    seconds = interleaved({make.__name__: stepping(make) for make in (ours, theirs)}, rounds)
    assert abs(losses["ours"] - losses["theirs"]) < 1e-3, losses
    return seconds, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--shape", type=int, nargs=2, default=[2, 256], metavar=("BATCH", "SEQ"))
    options, _ = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_machine()
    for name, sizes, target in (("llama", SIZES, 0.9), ("qwen3_5_text", SIZES | RECURRENT, 0.7)):
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            config = transformers.AutoConfig.for_model(name, num_hidden_layers=options.blocks, **sizes)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            seconds, counts = on_ranks(2, measure, folder, options.shape, options.rounds, seconds=1800)[0]
        detail = f"{seconds['ours']:.2f} s against {seconds['theirs']:.2f} s"
        report(f"a step of {name} at tp 2", detail, seconds["ours"] / seconds["theirs"], at_most=target)
        print(*(f"  {whose}: {dict(own)}" for whose, own in counts.items()), sep="\n")
        if name == "llama":
            # The table has one going forward, and the head one going back.
            each = (counts["ours"]["all_reduce"] - 2) / options.blocks
            report("its all-reduces for each block", "forward and backward", each, at_most=4, unit="")


if __name__ == "__main__":
    main()
