"""sentence-transformers, diffusers and PEFT save models, and say whether converted folders compute the same.

by_libraries.py write FOLDER
by_libraries.py compare FOLDER OTHER...
"""

import sys
from pathlib import Path

import torch
from diffusers import DDIMScheduler, DiffusionPipeline, LDMPipeline, UNet2DModel, VQModel
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


def write(folder):
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    SentenceTransformer(modules=[encoder[0], encoder[1], Dense(384, 16), encoder[2]]).save(
        str(folder / "sentences"), create_model_card=False
    )

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(sample_size=8, block_out_channels=(32,), layers_per_block=1, **blocks)
    pipeline = LDMPipeline(VQModel(block_out_channels=(32,)), unet, DDIMScheduler())
    pipeline.save_pretrained(folder / "pipeline")
    pipeline.to(torch.float16).save_pretrained(folder / "pipeline", variant="fp16")

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    model.save_pretrained(folder / "adapted")
    get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)).save_pretrained(folder / "adapted")


@torch.no_grad()
def results(folder):
    pipeline = DiffusionPipeline.from_pretrained(folder / "pipeline")
    return {
        "sentences": SentenceTransformer(str(folder / "sentences")).encode(["a test"], convert_to_tensor=True),
        "pipeline": torch.tensor(pipeline(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np")[0]),
        "unet": UNet2DModel.from_pretrained(folder / "pipeline/unet")(torch.ones(1, 3, 8, 8), 1).sample,
        "adapted": AutoModelForCausalLM.from_pretrained(folder / "adapted")(torch.arange(8)[None]).logits,
    }


if __name__ == "__main__":
    action, first, *others = sys.argv[1], *map(Path, sys.argv[2:])
    torch.manual_seed(0)
    if action == "write":
        write(first)
    else:
        expected = results(first)
        for other in others:
            for name, result in results(other).items():
                assert torch.equal(result, expected[name]), (other, name)
