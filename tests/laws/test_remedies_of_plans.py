"""What an error of estimate, search or balance says will work, works."""

import pytest
from cost.estimating import PLAIN_GPU, ROW, config, table
from finetunes import edit
from pipeline.balancing import instance
from remedies import Remedy, by, case, each, follow, meant, told
from support import llama, sw

ESTIMATE, SEARCH = "estimate model --gpu H200 --seq 64", "search model --gpu H200 --seq 64"
BALANCE = "balance layers.json --memory 1000GB"
SCORE, FIT = BALANCE + " --score mine.yaml", "balance --calibrate dry.yaml"
TABLE, CALIBRATE = "estimate --table runs.csv", "estimate --calibrate runs.csv"
BATCHES = Remedy(r"--micro-batches \d+")
DRY = """pipeline_config: {pipeline_num: 6, num_layer: 24, offset: [0, 1, -1, 2, -2, 0]}
recompute_config: {recompute: [1, 2, 0, 3, 1, 0]}
memory_usage: {head_memory: 3010, tail_memory: 1750, body_memories: {stage_id: [1, 2, 3], memories: [2650, 1850, 2240]}}
"""
ONLY_FULL = dict.fromkeys(["memory_select_rec", "memory_select_comm", "memory_both_comm_select"])
TIMES = "time_config: {head: 1, body: 5, tail: 9}"


def layers(*bodies, **run):
    return {"layers.json": instance(*bodies, **run)}


def balancing(says, flags, *remedies, body=None, **files):
    return case(says, f"{BALANCE} {flags}", *remedies, files=layers(body or {}) | files)


def scoring(says, text, *remedies):
    return case(says, SCORE, *remedies, files=layers() | {"mine.yaml": text})


def runs(*rows):
    return lambda: table([ROW | row for row in rows])


def mixture():
    config(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2, num_hidden_layers=2)


def balanced(*flags):
    words = "balance model --gpu H200 --seq 64 --pp 2 --micro-batches 4 -o plan.json --force"
    return lambda: sw(*words.split(), *flags)


ESTIMATES = [
    case("no GPU is given", "estimate model", each(r"--gpu with one of (.*)", "--gpu {}")),
    case("unknown GPU", "estimate model --gpu H20", meant("H20"), told("a TOML file of your own", "--gpu own.toml"),
         files={"own.toml": PLAIN_GPU}),
    case("no GPU's memory", ESTIMATE + " --memory 80", each(r"such as (.*)", "--memory {}")),
    case("cannot estimate", ESTIMATE, told("--family with one of", "--family llama"),
         given=lambda: llama(model_type="ours")),
    case("cannot deal", ESTIMATE + " --pp 8", Remedy(r"up to (\d+)", "--pp {}")),
    case("no experts", ESTIMATE + " --gpus 2 --ep 2", Remedy(r"ep (\d+)", "--ep {}")),
    case("too large", ESTIMATE + " --global-batch 99999999999",
         Remedy(r"up to ([\d,]+)", "--global-batch {}")),
    case("unknown", ESTIMATE + " --recompute ful", each(r"There are: (.*)", "ful=>{}")),
    case("cannot be laid out", ESTIMATE + " --gpus 6 --tp 4", each(r"(.*) GPUs", "--gpus {}")),
    case("cannot be interleaved", ESTIMATE + " --vpp 2", Remedy(r"vpp (\d+), or", "--vpp {}"),
         Remedy(r"or pp (\d+) or more", "--pp {}")),
    case("ep 4 does not fit", ESTIMATE + " --gpus 6 --tp 2 --ep 4 --memory 900GB", each(r"ep (.*)", "--ep {}"),
         given=mixture),
    case("does not divide", ESTIMATE + " --gpus 4 --global-batch 6", each(r"batch of (.*)", "--global-batch {}")),
    case("need a network", "estimate model --gpu own.toml --gpus 16", Remedy(r"up to (\d+) GPUs", "--gpus {}"),
         Remedy(r"`(\w+)` in its file", "'# here=>{} = 10'"),
         files={"own.toml": PLAIN_GPU.replace("network_gb_per_s = 10", "# here")}),
    case("out of range", "estimate model --gpu own.toml", each(r"from (\S+) to (\S+)", "80=>{}"),
         files={"own.toml": PLAIN_GPU.replace("sustained = 1", "sustained = 80")}),
    case("has no fp8", "estimate model --gpu A100-80GB --precision fp8", Remedy(r"^\w+", "fp8=>{}"),
         told("another GPU", "--gpu H200")),
    case("has no option", ESTIMATE + " --stack torchtitan+compil",
         Remedy(r"did you mean `(\w+)`", "--stack torchtitan+{}")),
    case("takes no", ESTIMATE + " --serve --zero 1", told("leave it out", "no--zero")),
    case("does not loop", ESTIMATE + " --stage-plan plan.json", by("a plan for 1f1b", balanced()),
         given=lambda: (llama(layers=4), balanced("--schedule", "zb_v")())),
    case("does not fit its memory", "plan model --stage-plan plan.json", by("with more --memory", balanced()),
         given=lambda: (balanced()(), edit("plan.json", fits=False))),
    case("count of GPUs", SEARCH + " --global-batch 8", told("--gpus N", "--gpus 4")),
    case("global batch is not given", SEARCH + " --gpus 4", told("--global-batch N", "--global-batch 8")),
    case("no layout of 7 GPUs", SEARCH + " --gpus 7 --global-batch 8",
         Remedy(r"a multiple of (\d+)", "--global-batch {}")),
    case("no layout of 4 GPUs", SEARCH + " --gpus 4 --global-batch 4 --zero 1 --export torchtitan",
         told("fewer pinned choices", "no--zero")),
    case("cannot export", SEARCH + " --gpus 2 --global-batch 8 --export megatorn",
         each(r"There are: (.*)", "megatorn=>{}")),
]  # fmt: skip

TABLES = [
    case("cannot have been measured", CALIBRATE, told("a positive number", "-3=>3"), told("an empty cell", "-3=>"),
         given=runs({"step_s": -3}, {"step_s": 1})),
    case("unknown status", CALIBRATE, each(r"(.*)", "fine=>{}"), given=runs({"step_s": 1, "status": "fine"})),
    case("two stacks", CALIBRATE, told("--stack", "--stack megatron"),
         given=runs({"step_s": 1, "stack": "nanotron"}, {"step_s": 1, "stack": "torchtitan"})),
    case("no measurement", CALIBRATE, each(r"under (.*), or runs", "spent=>{}"), given=runs({"spent": 9})),
    case("and the header", TABLE, told("quotation marks", """'a,b=>"a,b"'"""),
         files={"runs.csv": ",".join(ROW) + "\n" + ",".join(map(str, (ROW | {"model": "a,b"}).values()))}),
    case("has no header", TABLE, by("a line of column names", runs({})), files={"runs.csv": "1,2\n"}),
    case("either of two numbers", CALIBRATE, told("a decimal point", "1,234=>1.234"), given=runs({"step_s": "1,234"})),
    case("not a number", TABLE, each(r"such as (.*)", "long=>{}"), given=runs({"seq": "long"})),
    case("neither on nor off", TABLE, each(r"(.*)", "maybe=>{}"), given=runs({"sp": "maybe"})),
    case("a value is missing", TABLE, by("a value in every row", runs({})), given=runs({"seq": ""})),
    case("no layout agrees", TABLE,
         by("values for tp, pp and cp", runs({"gpus": 7, "global_batch": 3, "tp": 1, "pp": 7, "dp": 1, "sp": 0})),
         given=runs({"gpus": 7, "global_batch": 3, "tp": "", "pp": "", "dp": "", "ep": 2})),
    case("too many layers", TABLE, told("up to", "99999=>8"), given=runs({"layers": 99999})),
]  # fmt: skip

BALANCES = [
    case("no layer file", "balance", told("name one after the command", "layers.json"),
         told("`layers` under [balance]", "--config job.toml"),
         files=layers() | {"job.toml": 'balance.layers = "layers.json"'}),
    case("`memory_limit` is missing", "balance layers.json", Remedy(r"--\w+", "{} 1800"),
         Remedy(r"`(\w+)` under `run`", """'"stages"=>"{}": 1800, "stages"'"""), files=layers(memory_limit=None)),
    case("is a model", "balance model --pp 2 --micro-batches 4 --seq 64", Remedy(r"such as (.*)")),
    case("makes 8 micro-batches", "balance model --gpu H200 --seq 64 --pp 2 --micro-batches 4 --global-batch 8",
         each(r"only one of (\S+) and (\S+)", "no{}")),
    balancing("not a size", "--constant-memory lots", each(r"such as (.*)", "lots=>{}")),
    balancing("fewer micro-batches than stages", "--micro-batches 2", BATCHES),
    balancing("one chunk cannot be", "--schedule interleaved", "--vpp 2", "--schedule 1f1b"),
    balancing("has 1 chunk", "--schedule 1f1b --vpp 2", Remedy(r"--vpp \d+"),
              told("another --schedule", "1f1b=>interleaved")),
    balancing("DualPipeV needs", "--schedule dualpipe_v --micro-batches 5", BATCHES),
    balancing("deadlocks", "--schedule interleaved_less_memory --vpp 3 --micro-batches 8", BATCHES,
              told("another --schedule", "--schedule interleaved")),
    balancing("cannot simulate", "--micro-batches 400000",
              told("pp × vpp × micro-batches up to", "--micro-batches 40")),
    balancing("too many tasks", "--micro-batches 100000 --svg step.svg",
              told("fewer micro-batches", "--micro-batches 20")),
    balancing("too much", "--effort 5000", told("--effort up to 1000", "--effort 2")),
    balancing("fewer layers than cells", "--pp 15 --micro-batches 16", Remedy(r"up to (\d+)", "--pp {}")),
    balancing("cannot be exported", "--export mindformers --schedule zb_v", each(r"(.*)", "{}")),
    balancing("cannot be exported", "--export megatron --schedule zb_v --vpp 2", each(r"(.*)", "{}")),
    balancing("cannot interleave 7", "--export megatron --vpp 2 --micro-batches 7", BATCHES),
    balancing("one file", "-o both --svg both", told("two names", "--svg step.svg")),
    balancing("cannot balance", "", Remedy(r"between (\d+) and", "5000=>{} --pp 1"), body={"nb_layer": 5000}),
    balancing("negative", "", Remedy(r"from (\d+) to", "-7=>{}"), body={"memory_recompute": -7}),
    balancing("unknown type", "", told("BODY", "MIDDLE=>BODY"), body={"type": "MIDDLE"}),
    balancing("shorter backward", "--twice-forward",
              Remedy(r"a measured `(\w+)`", """'"recompute_time": 1=>"{}": 60'"""),
              body={"backward_time": 50, "recompute_time": 1} | ONLY_FULL),
    balancing("different models", "--average other.json", told("the same `name`", "theirs=>block"),
              **{"other.json": instance({"name": "theirs"})}),
    balancing("does not place cells", "--schedule zb_v --score mine.yaml", told("another --schedule", "zb_v=>1f1b"),
              **{"mine.yaml": "offset: 0"}),
    scoring("no known cost", "offset: 0\nselect_recompute: [mul]", each(r"(.*), or counts", "[mul]=>{}")),
    scoring("cannot recompute 9", "offset: 0\nrecompute: [9, 0, 0]", each(r"up to (\d+), or (true)", "9=>{}")),
    scoring("alone does not say", "offset: 0\nrecompute: 7", each(r"(.*), or a count", "7=>{}")),
    scoring("the offsets place", "offset: [7, 0, 0]", Remedy(r"add up to (\d+)", "7=>{}")),
    scoring("holds no plan", "other: 0", Remedy(r"`(\w+)` with", "other=>{}")),
    scoring("expected 1 list", "offset: [[0, 0]]", told("a number for each stage", "'0, 0=>0, 0, 0'")),
    scoring("not valid YAML", "offset: 0\nother:\n\t- x", told("spaces", "'\t=>  '")),
    balancing("has stages = 2", "--score mine.yaml", told("the same layers, --pp and --vpp", "--pp 2"),
              **{"mine.yaml": "parallel_config: {pipeline_stage: 2}\nmodel: {model_config: {offset: 0}}"}),
    case("calibrating takes no", FIT + " --svg step.svg", Remedy(r"--calibrate FILE (-o \S+),", "no--svg {}"),
         files={"dry.yaml": DRY + TIMES}),
    case("`time_config` is missing", FIT + " -o layers.json", Remedy(r"(time_config: .*), in", "'# here=>{}'"),
         files={"dry.yaml": DRY + "# here"}),
    case("no inner stage", FIT, told("1 to 4", "'[0, 2, 3]=>[1, 2, 3]'"),
         files={"dry.yaml": DRY.replace("[1, 2, 3]", "[0, 2, 3]")}),
    case("cannot calibrate from runs of 2", FIT, told("from 3 to", "'num: 2=>num: 6'"),
         files={"dry.yaml": DRY.replace("num: 6", "num: 2")}),
    case("do not determine", FIT, told("peaks of more inner stages", "'[1, 2]=>[1, 2, 3]' '1850=>1850, 2240'"),
         files={"dry.yaml": DRY.replace("[1, 2, 3]", "[1, 2]").replace(", 2240", "")}),
]  # fmt: skip


@pytest.mark.parametrize("provoked", ESTIMATES + TABLES + BALANCES)
def test_the_remedy_works(provoked):
    follow(provoked)
