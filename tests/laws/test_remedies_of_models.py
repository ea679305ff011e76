"""What an error about a model's files, config or tensors says will work, works."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import trained as trainers
from archives import as_views, torch_save
from finetunes import HEAD, TABLE, dump, edit, trained
from folders import link
from quantise import quantise, resized
from remedies import Remedy, by, case, each, follow, meant, told
from support import DATA, flip, llama, load, offset_of, save, sw, write

MERGE, WEIGHTS, CONFIG = "merge model -o out", "model/model.safetensors", "model/config.json"
FOLD, ADAPTER = "merge llama --adapter lora -o out", "lora/adapter_config.json"
CUT, COPY, RUN = "split packed --tp 2 -o out", "merge copy -o out", "merge run -o out"
RANK = "ranks/rank-00001.safetensors"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
ONE = np.ones(4, "f4")
DROP, STORED, BASE = Remedy(r"--drop [^,\n]+"), "--names stored", told("--base MODEL", "--base model")
UP = "model.layers.0.mlp.up_proj."


def steps(*all_of):
    return lambda: [step() for step in all_of]


def config(path=CONFIG, **keys):
    return lambda: edit(path, **keys)


def having(tensors, **options):
    return lambda: llama(change=lambda own: own.update(tensors), **options)


def removed(path):
    return lambda: os.remove(path)


def sample(source, name="copy"):
    return lambda: shutil.copytree(DATA / source, name)


def ranks(*flags, tp=2):
    return lambda: sw("split", "model", "--tp", tp, "-o", "ranks", "--no-sync", *flags)


def lora(**keys):
    return steps(sample("llama", "llama"), sample("llama_lora", "lora"), config(ADAPTER, **keys))


def packed(quantization=GPTQ, **keys):
    def make():
        quantise(*resized(DATA / "llama", {}), quantization, lambda name: name.endswith("proj.weight"))
        edit("packed/config.json", quantization_config=quantization | keys)

    return make


def megatron(**arguments):
    return steps(lambda: trainers.megatron(**arguments), trainers.base)


def pickle(**states):
    return lambda: torch_save("run/state.pt", as_views(states))


def harmed(says, command, advice, path, harm, *others, given=lambda: None):
    """The remedy is to get the file again."""

    def spoil():
        shutil.copy(path, "intact")
        harm(path)

    return case(says, command, by(advice, lambda: os.replace("intact", path)), *others, given=steps(given, spoil))


def cut_off(path):
    os.truncate(path, os.path.getsize(path) - 100)


def in_two_files(total=2):
    tensors = list(llama().items())
    os.remove(WEIGHTS)
    for part in (0, 1):
        save(f"model/model-0000{part + 1}-of-0000{total}.safetensors", dict(tensors[part::2]))


def other_jobs_rank(*flags):
    llama("other", change=lambda tensors: tensors[HEAD].fill(1))
    sw("split", "other", "--tp", 2, "-o", "others", "--no-sync", *flags)
    shutil.copy(max(Path("others").glob("*.safetensors")), "ranks")


def weights_in_a_subfolder():
    tensors = llama()
    os.remove(WEIGHTS)
    save("model/weights/all.safetensors", tensors)
    save("model/weights/head.safetensors", {"x": ONE})
    dump("model/model.safetensors.index.json", {"weight_map": dict.fromkeys(tensors, "weights/all.safetensors")})


SECOND = "model/model-00002-of-00002.safetensors"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9\n"

FILES = [
    harmed("cut off", MERGE, "copy it again", WEIGHTS, cut_off),
    harmed("Git LFS", MERGE, "git lfs pull", WEIGHTS, lambda path: write(path, LFS)),
    harmed("a web page", MERGE, "download it again", WEIGHTS, lambda path: write(path, "<html>Sign in</html>")),
    harmed("is missing", MERGE, "copy it again", SECOND, os.remove, given=in_two_files),
    harmed("has no weights", MERGE, "a folder with .safetensors files", WEIGHTS, os.remove,
           each(r"`(\w+)` and `(\w+)` need only the config", "$ {} model")),
    harmed("no manifest", "merge ranks -o out", "copy or write", "ranks/shardwright.json", os.remove, given=ranks()),
    harmed("its checksum fails", "merge ranks -o out", "copy or write", "ranks/shardwright.json",
           lambda path: write(path, Path(path).read_text().replace("llama", "llamb")), given=ranks()),
    harmed("is incomplete", "reshard ranks --pp 2 -o out", "copy the files here", RANK, os.remove,
           by("--only-ranks", ranks("--only-ranks", 1)), given=ranks()),
    harmed("is damaged", "merge ranks -o out", "copy or write", RANK, lambda path: flip(path, offset_of(path, HEAD)),
           given=ranks()),
    harmed("cannot read", "merge ranks -o out", "copy or write the file", RANK, lambda path: flip(path, 45),
           given=ranks()),
    harmed(".metadata is missing", COPY, "a copy of the folder itself", "copy/.metadata", os.remove,
           given=sample("formats/samples/dcp_classic")),
    harmed("data.pkl", RUN, "copy or write the file", "run/state.pt",
           lambda path: flip(path, Path(path).read_bytes().index(b"lm_head")), given=trained),
    case("another job wrote it", "merge ranks -o out", by("write the file again", ranks("--force")),
         given=steps(ranks(), other_jobs_rank)),
    case("different jobs", "merge ranks -o out", by("write them all again", ranks("--force", "--format", "vllm")),
         given=steps(ranks("--format", "vllm"), lambda: other_jobs_rank("--format", "vllm"))),
    case("one rank's shards", f"merge {RANK} -o out", told("the whole folder", f"{RANK}=>ranks"), given=ranks()),
    case("two saves", MERGE, by("move one save's files away", lambda: [
         os.remove(path) for path in Path("model").glob("*-of-00003.*")]),
         given=steps(lambda: in_two_files(3), in_two_files)),
    case("hold the tensor", "merge loose -o out", by("move one away", removed("loose/b.safetensors")),
         told("give the file to read", "loose=>loose/a.safetensors"),
         given=lambda: [save(f"loose/{name}.safetensors", {"x": ONE, name: ONE}) for name in "ab"]),
    case("holds several checkpoints", RUN, Remedy(r"such as (.*)", "run=>{}"),
         given=lambda: [llama(f"run/{name}-1") for name in ("checkpoint", "step")]),
    case("which is not there", COPY, told("the folder of a step", "copy=>copy/global_step2"),
         given=sample("formats/deepspeed/zero2"), files={"copy/latest": "global_step9"}),
    case("may not have finished", RUN, told("an earlier step", "run=>run/checkpoint-1"),
         given=lambda: llama("run/checkpoint-1"), files={"run/checkpoint-2/trainer_state.json": "{}"}),
    case("no checkpoint that a loaded plugin reads", "merge notes -o out", told("huggingface", "notes=>model"),
         files={"notes/a.txt": ""}),
    case("has no such model", "plan org/lama", Remedy(r"(\S+), which is in the cache", "org/lama=>{}"),
         given=lambda: llama("hub/models--org--llama/snapshots/" + "a" * 40),
         files={"hub/models--org--llama/refs/main": "a" * 40}, env={"HF_HUB_CACHE": "hub"}),
    case("cannot carry tokenizer.json", MERGE, "--follow-links", DROP,
         given=lambda: link("model/tokenizer.json", "../elsewhere/t"), files={"elsewhere/t": "{}"}),
    case("which is not there", MERGE, by("put the file in its place", lambda: write("model/gone", "{}")), DROP,
         given=lambda: link("model/tokenizer.json", "gone")),
    case("a part of", f"merge {SECOND} -o out", Remedy(r"the folder (\S+) as the model", SECOND + "=>{}"), DROP,
         given=in_two_files),
    case("named as the model's weights", MERGE, DROP, told("name the file", f"model=>{WEIGHTS}"),
         given=lambda: save("model/model-00001-of-00001.safetensors", llama() | {"x": ONE})),
    case("further weights", "merge model -o out", Remedy(r"--keep [^;]*"), DROP, given=weights_in_a_subfolder),
    case("no state dict", RUN, by("state_dict()", pickle(x=ONE)),
         given=lambda: torch_save("run/state.pt", as_views(ONE))),
]  # fmt: skip

CONFIGS = [
    case("does not match", "split model --tp 2 -o out", by("config.json", config(intermediate_size=64)),
         told("--family none", "--family none no--tp"),
         given=config(intermediate_size=32)),
    case("cannot keep 99 rows", MERGE + " --trim-vocab 99", Remedy(r"--trim-vocab \d+")),
    case("vocab_size cannot be 60", MERGE + " --set vocab_size=60", Remedy(r"--trim-vocab \d+")),
    case("vocab_size cannot be 70", MERGE + " --set vocab_size=70", told("no --set vocab_size", "no--set")),
    case("the config counts 48", RUN + " --base base", Remedy(r"--set \S+"),
         given=lambda: (trained(vocab=40), llama("base", vocab=48))),
    case("a row for each token", "merge loose --trim-vocab 60 -o out", told("--family NAME", "--family llama"),
         given=lambda: (llama("loose", model_type="ours", change=lambda t: t.update(wte=t.pop(TABLE))))),
    case("cannot be tied", MERGE + " --set tie_word_embeddings=true", DROP),
    case("in several places", MERGE + " --set depth=3", each(r"--set with one of (.*)", "--set {}=3"),
         given=config(model_type="ours", text_config={"depth": 1}, vision_config={"depth": 2})),
    case("whose keys --set could change", RUN + " --set rope_theta=5", told("--base MODEL", "--base unsaved"),
         given=trained),
    case("the base notes has no config.json", RUN + " --base notes", told("a model's folder", "--base unsaved"),
         told("or a config.json", "--base unsaved/config.json"),
         given=steps(trained, lambda: save("notes/model.safetensors", {"x": ONE}))),
    case("empty weight", MERGE, by("save it again with the weights gathered", llama),
         given=having({UP + "weight": ONE[:0]})),
    case("has no place for", "split model --tp 2 --format megatron -o out", told("another format", "no--format"),
         told("--drop PATTERN", "--drop v_head.*"), given=having({"v_head.weight": ONE})),
    case("number of heads", "split run --format megatron -o out", told("--base MODEL", "--base unsaved"),
         given=trained),
    case("does not describe", "split model --format dcp --output-names torchtitan -o out",
         told("another format", "no--format no--output-names"),
         given=config(model_type="ours")),
    case("cannot put", "split model --format megatron -o out", told("--dtype", "--dtype f32"),
         given=having({UP + "weight": np.ones((64, 32), "f2")})),
    case("cannot hold a tensor named", RUN, told("a [[rename]]", "--config job.toml"), given=pickle(__metadata__=ONE),
         files={"job.toml": '[[rename]]\nfrom = "__metadata__"\nto = "metadata"'}),
]  # fmt: skip

STEP = "copy/iter_0000007"
RIGHT_CONFIG = [
    by("the config.json that belongs to them", lambda: shutil.copy(CONFIG, "ranks")),
    by("with none, and --base MODEL", removed("ranks/config.json"), "--base model"),
]
WAIVERS = Remedy(r"or (--allow-key [^;]*), if")
STATE = each(r"--state with one of ([^;\n]*)", "--state {}")

TRAINERS = [
    case("none is called `model`", RUN, STATE, given=pickle(teacher={"w": ONE}, student={"w": ONE})),
    case("has no state `emma`", RUN + " --state emma", meant("emma"), given=pickle(model={"w": ONE}, ema={"w": ONE})),
    case("has no state `ema`", MERGE + " --state ema", told("no --state", "no--state")),
    case("another model's", COPY + " --base model", told("--base with that model", "--base base"),
         given=megatron()),
    case("would not be the trained model's", COPY, Remedy(r"(--set [^;]*), which"), STORED, WAIVERS,
         given=steps(megatron(), lambda: trainers.base(folder=STEP, rope_theta=9.0, hidden_act="gelu"))),
    case("have no `kv_lora_rank`", COPY, STORED, given=megatron(multi_latent_attention=True)),
    case("num_attention_heads", COPY, told("--base MODEL", "--base base"), given=megatron(num_attention_heads=None)),
    case("holds several models", RUN + " --base model", STATE, STORED, given=lambda: pickle(
         **{f"{outer}.{name}": values for outer in ("teacher", "student") for name, values in llama().items()})()),
    case("beside it both have", RUN, Remedy(r"--state \w+"), given=pickle(model={"head.w": ONE}, head={"w": ONE[:2]})),
    case("cannot join the ranks", "merge ranks -o out", BASE,
         given=steps(ranks("--format", "vllm"), removed("ranks/config.json"))),
    case("does not match ranks/config.json", "merge ranks -o out", Remedy(r"(--names stored.*) writes"),
         by("the config.json that belongs", config("ranks/config.json", intermediate_size=64)),
         given=steps(ranks("--format", "vllm"), config("ranks/config.json", intermediate_size=96))),
    case("the config gives [48, 32]", "merge ranks -o out", *RIGHT_CONFIG,
         given=steps(ranks("--format", "vllm"), config("ranks/config.json", num_key_value_heads=4))),
    case("which does not fit the config", "merge ranks -o out", *RIGHT_CONFIG,
         given=steps(ranks("--format", "vllm", tp=1), config("ranks/config.json", num_key_value_heads=4))),
    case("another model's", COPY, by("the trained model's config.json", lambda: shutil.copy("base/config.json", STEP)),
         by("none beside the weights, and --base", removed(f"{STEP}/config.json"), "--base base"),
         given=steps(megatron(), lambda: shutil.copy(CONFIG, STEP))),
    case("nothing shows", "merge ranks --family none -o out", "--assume-complete",
         given=steps(ranks("--format", "vllm"), config("ranks/config.json", num_hidden_layers=3))),
    case("the backend", COPY, told("torch_dist", "zarr=>torch_dist"), given=lambda: (
         trainers.megatron("dist"), edit(f"{STEP}/metadata.json", sharded_backend="zarr"))),
    case("as PEFT has it while training", RUN, STORED,
         given=pickle(**{f"base_model.model.{UP}{part}.weight": np.ones((2, 2), "f4")
                         for part in ("base_layer", "vera_lambda_b.default")})),
    case("nothing gives the alpha", RUN, told("--adapter-alpha N", "--adapter-alpha 5"),
         told("--adapter-config FILE", f"--adapter-config {DATA}/formats/peft_runs/plain"),
         given=steps(sample("formats/peft_runs/plain", "run"), removed("run/adapter_config.json"))),
    case("several LoRA adapters", "merge run/model.pt -o out", Remedy(r"--adapter-name \w+"), STORED,
         given=sample("formats/peft_runs/several", "run")),
    case("was not trained on", "merge llama --adapter run -o out", told("as the model and no --adapter", "$ " + RUN),
         told("merge run --adapter-only", "$ merge run --adapter-only -o out"),
         given=steps(sample("formats/peft_runs/pissa", "run"), sample("formats/peft_runs/llama", "llama"))),
]  # fmt: skip


CLASSIFIER, POOLER = {"classifier.weight": np.ones((2, 32), "f4")}, {"pooler.dense.weight": np.ones((32, 32), "f4")}


def only(whole):
    """The adapter holds one update, and these whole tensors."""
    tensors = {UP + "lora_A.weight": np.ones((4, 32), "f4"), UP + "lora_B.weight": np.ones((64, 4), "f4")} | whole
    return lambda: save("lora/adapter_model.safetensors", {f"base_model.model.{k}": v for k, v in tensors.items()})


ADAPTERS = [
    case("does not name its base", "split lora --tp 2 -o out", told("--base MODEL", "--base llama"),
         given=lora(base_model_name_or_path=None)),
    case("cannot open the base", "split lora --tp 2 -o out", told("--base MODEL", "--base llama"),
         given=lora(base_model_name_or_path="../gone")),
    case("has the rank 4", FOLD, by("the adapter_config.json that belongs", config(ADAPTER, r=4)), given=lora(r=8)),
    case("does not fit", FOLD.replace("llama", "model"),
         told("the model that the adapter was trained on", "model=>llama"),
         given=steps(lora(), lambda: llama(layers=4))),
    case("fits no module", FOLD.replace("llama", "model"),
         told("the model that the adapter was trained on", "model=>llama"),
         given=lora()),
    case("vocabulary was resized", FOLD.replace("llama", "model"),
         by("resize_token_embeddings(70)", lambda: llama(vocab=70)),
         given=steps(lora(modules_to_save=["lm_head"]), only({HEAD: np.ones((70, 32), "f4")}))),
    case("a pooler that was not saved", FOLD.replace("llama", "model"),
         by("the base as that run had it", having(POOLER)),
         given=steps(lora(task_type="SEQ_CLS", modules_to_save=["classifier"]), only(CLASSIFIER))),
    case("init_lora_weights", FOLD, "--allow-key init_lora_weights", given=lora(init_lora_weights="pissa")),
    case("not understood", FOLD, Remedy(r"--allow-key [^,]*"), given=lora(ours=1, theirs=2)),
    case("it is quantised", FOLD.replace("llama", "packed"), "--dequantise",
         told("split the adapter on its own, with --base", "$ split lora --base packed --tp 2 -o out"),
         given=steps(lora(), packed())),
]  # fmt: skip

WHOLE = [told("`merge`", "$ merge packed -o out"),
         each(r"`split --family none` over (\w+) or (\w+)", "no--tp --family none --{} 2")]  # fmt: skip


def stray_scale():
    path = "packed/model.safetensors"
    save(path, load(path) | {UP + "weight_scale_inv": ONE})


QUANTISED = [
    case("the encoding `hqq`", CUT, *WHOLE, given=packed(quant_method="hqq")),
    case("does not explain", CUT, *WHOLE, given=steps(packed(), stray_scale)),
    case("not understood", CUT, Remedy(r"--allow-key [^,]*"), given=packed(ours=1)),
    case("does not match", CUT, by("config.json that belongs", packed()), given=packed(bits=8)),
    case("no config says how", CUT, by("that it was written with", packed()),
         given=steps(packed(), lambda: shutil.copy("plain/config.json", "packed"))),
    case("disagree", CUT, told("in both", "gptq_v2=>gptq"), given=packed(format="gptq", checkpoint_format="gptq_v2")),
]  # fmt: skip


@pytest.mark.parametrize("provoked", FILES + CONFIGS + TRAINERS + ADAPTERS + QUANTISED)
def test_the_remedy_works(provoked):
    follow(provoked)
