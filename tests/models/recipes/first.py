"""Llama and its closest kin."""

from recipe import Recipe

# One for the embedding, whose vocabulary is cut, and two for each of the four blocks.
USUAL = {"all_reduce": 9}

RECIPES = {
    name: Recipe(collectives=USUAL)
    for name in "llama mistral ministral qwen2 qwen3 phi3 gemma2 gemma3_text mixtral qwen3_moe deepseek_v3 glm4_moe gpt_oss gpt2 gpt_neox falcon".split()
}
