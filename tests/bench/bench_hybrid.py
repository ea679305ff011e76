"""A hybrid of the delta rule and attention against transformers, and its decoding late against early in a sequence."""

import argparse
import tempfile

import torch
import transformers
from bench_spmd import CORES, TOKENS, median_seconds, medians, start, words
from harness import BUILD, interleaved, print_machine, report

# Qwen3.5's proportions: three blocks of gated DeltaNet to one of attention. It has 151M parameters.
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "intermediate_size": 2560,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,
    "tie_word_embeddings": True,
}
DECODED = 16


@torch.inference_mode()
def forward(model, folder, rounds):
    ids = torch.randint(SIZES["vocab_size"], (1, TOKENS))
    for threads in sorted({1, CORES}):
        torch.set_num_threads(threads)

        def measure(threads=threads):
            ours = words(start("forward", folder, TOKENS, 1, threads, WITHOUT_BARE="1"))[0]
            return float(ours), median_seconds(lambda: model(ids, use_cache=False), 3)

        ours, theirs = medians(rounds, measure)
        what = f"{TOKENS} tokens, {threads} core{'s' * (threads > 1)} / transformers"
        report(what, f"{ours:.3f} s / {theirs:.3f} s", ours / theirs, at_most=0.7)


def decode(_, folder, rounds):
    """Only the three blocks with attention have more to read later on."""
    jobs = {
        first: lambda first=first: float(words(start("decode", folder, DECODED, first, WITHOUT_BARE="1"))[0])
        for first in (100, 800)
    }
    s = interleaved(jobs, rounds)
    detail = f"{s[800] * 1e3:.1f} ms / {s[100] * 1e3:.1f} ms"
    report("decoding token 800 / token 100", detail, s[800] / s[100], at_most=1.1)


def main():
    parts = {part.__name__: part for part in (forward, decode)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments, _ = parser.parse_known_args()
    print_machine()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**SIZES)).float().eval()
    print(f"{model.config.model_type}, {model.num_parameters() / 1e6:.0f}M parameters")
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        model.save_pretrained(folder)
        for name in arguments.only:
            parts[name](model, folder, arguments.rounds)


if __name__ == "__main__":
    main()
