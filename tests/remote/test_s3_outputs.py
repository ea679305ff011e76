"""An output in S3 has the bytes of the local one, keeps the rules of --force, and leaves nothing else behind."""

import os
import random
from pathlib import Path

import proxy
import pytest
from bucket_jobs import (
    MARKER,
    OTHER,
    SHORT_WAITS,
    SPLIT,
    differences,
    interrupt,
    is_completion,
    is_creation,
    is_part,
    large_model,
    locally,
    require_only,
    run,
    start,
    two_models,
    visible,
)
from s3_server import READER_KEY_ID, READER_SECRET
from support import contents, llama, refused, sw, write

FORMATS = ["native", "vllm", "dcp", "dcp-safetensors", "megatron", "megatron-dcp", "sat"]
NO_SCRATCH = {"SHARDWRIGHT_S3_MEMORY": "4MB", "SHARDWRIGHT_S3_SCRATCH": "0"}


@pytest.fixture(autouse=True)
def models(in_empty_folder):
    two_models()


def fragments_read(s3):
    return [exchange for exchange in s3.proxy.log if exchange.method == "GET" and "/fragments/" in exchange.path]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_the_bytes_of_a_local_output(slow, s3, name):
    job = (*SPLIT, "--format", name)
    run(s3, *job)
    require_only(s3, locally(*job))


def test_files_of_any_size_and_name_arrive(s3):
    write("model/merges.txt", "")
    write("model/notes + 100% é&.txt", "x")
    Path("model/additional_chat_templates").mkdir()
    write("model/additional_chat_templates/tools.jinja", "{{ tools }}")
    Path("model/tokenizer.model").write_bytes(random.Random(0).randbytes((8 << 20) + 1))
    job = ("merge", "model", "--max-file-size", "40KB")
    expected = locally(*job)
    assert len(expected) >= 9
    sw(*job, "-o", s3.url())
    require_only(s3, expected, prefix="")


def test_a_usual_job_sends_each_byte_once_and_reads_none_back(slow, s3):
    large_model()
    expected = locally(*SPLIT)
    run(s3, *SPLIT, env={"SHARDWRIGHT_S3_MEMORY": "16MB"})
    assert s3.proxy.bytes_up < 1.01 * sum(map(len, expected.values()))
    assert s3.proxy.bytes_down < 100_000
    assert all("content-md5" in exchange.headers for exchange in s3.proxy.log if is_part(exchange))
    require_only(s3, expected)


@pytest.mark.parametrize(
    ("layout", "settings", "before"),
    [
        (("--fsdp", 20), NO_SCRATCH, None),
        (("--tp", 2, "--format", "dcp"), {"SHARDWRIGHT_S3_MEMORY": "2MB", "SHARDWRIGHT_S3_SCRATCH": "10MB"}, None),
        (("--tp", 2, "--format", "megatron"), {"SHARDWRIGHT_S3_MEMORY": "4MB", "TMPDIR": "absent"}, None),
        (("--tp", 2), {"SHARDWRIGHT_S3_MEMORY": "4MB"}, "ulimit -f 3000"),
    ],
)
def test_what_finds_no_room_here_waits_in_the_bucket(slow, s3, request, layout, settings, before):
    if "SHARDWRIGHT_S3_SCRATCH" not in settings:
        request.getfixturevalue("thorough")
    large_model()
    job = ("split", "model", *layout)
    run(s3, *job, "--threads", 3, env=settings, before=before)
    assert fragments_read(s3)
    require_only(s3, locally(*job))


def test_a_fragment_that_is_lost_is_not_taken_for_padding(s3):
    def remove_one(_):
        s3.delete(next(key for key in s3.keys("") if "/fragments/" in key))

    s3.proxy.rule(proxy.before(remove_one), method="GET", target="prefix=[^&]*fragments")
    settings = {**NO_SCRATCH, "SHARDWRIGHT_S3_MEMORY": "100KB"}
    refused(*SPLIT, "-o", s3.url("out"), env=settings, says=["was removed or changed"])
    require_only(s3, {})


def test_the_files_that_make_a_model_come_last_and_go_first(s3):
    write("model/tokenizer.json", "{}")
    job = ("merge", "model", "--max-file-size", "40KB")
    run(s3, *job)
    s3.proxy.clear()
    run(s3, *job, "--force")
    changes = [e for e in s3.proxy.log if "/out/" in e.path and (is_completion(e) or e.method == "DELETE")]
    steps = [(exchange.method, exchange.path.rpartition("/")[2]) for exchange in changes]
    sent = [e.path for e in s3.proxy.log[s3.proxy.log.index(changes[0]) :] if is_part(e) and e.bytes_up]
    assert sent == []
    index = "model.safetensors.index.json"
    assert steps[0] == ("POST", MARKER)
    assert sorted(steps[1:3]) == [("DELETE", "config.json"), ("DELETE", index)]
    assert steps[-3:] == [("POST", "config.json"), ("POST", index), ("DELETE", MARKER)]
    files = len(visible(s3))
    assert [method for method, _ in steps[1:-1]] == ["DELETE"] * files + ["POST"] * files


def test_force_replaces_one_checkpoint_and_nothing_else(s3):
    write("other/notes.txt", "ours, as its mark shows")
    old_job = ("split", "other", "--tp", 4, "--format", "megatron-dcp")
    run(s3, *old_job)
    old = visible(s3)
    refused(*SPLIT, "-o", s3.url("out"), says=["already exists", "--force"])
    for name, shown in [("notes.txt", "notes.txt"), ("checkpoint-5/model.safetensors", "checkpoint-5/")]:
        s3.put(f"out/{name}", b"a user's")
        refused(*SPLIT, "-o", s3.url("out"), "--force", says=["cannot replace", shown])
        require_only(s3, {**old, name: b"a user's"})
        s3.delete(f"out/{name}")
        old.pop(name, None)
    write("other/more.txt", "ours")
    run(s3, *old_job, "--force")
    run(s3, *SPLIT, "--force")
    require_only(s3, locally(*SPLIT))


def test_force_replaces_a_checkpoint_that_another_tool_uploaded(slow, s3):
    s3.upload("other", "out")
    s3.put("out/README.md", b"a model card")
    run(s3, *SPLIT, "--force")
    require_only(s3, locally(*SPLIT))


def test_force_replaces_a_lone_file(slow, s3):
    s3.put("out.safetensors", Path("other/model.safetensors").read_bytes())
    refused(*SPLIT, "-o", s3.url("out.safetensors"), says=["already exists"])
    sw(*SPLIT, "-o", s3.url("out.safetensors"), "--force")
    require_only(s3, locally(*SPLIT), prefix="out.safetensors")


def test_a_source_is_never_the_output(slow, s3):
    source = s3.upload("model", "run/model")
    for target in ("run/model", "run/model/inner", "run"):
        refused("split", source, "--tp", 2, "-o", s3.url(target), "--force", says=["the source"])
    require_only(s3, contents("model"), prefix="run/model")


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_a_file_that_arrives_meanwhile_stays(s3, flags):
    if flags:
        run(s3, *OTHER)
    old = visible(s3)
    s3.proxy.rule(proxy.before(lambda _: s3.put("out/notes.txt", b"new")), where=is_part)
    refused(*SPLIT, "-o", s3.url("out"), *flags, says=["notes.txt"])
    require_only(s3, {**old, "notes.txt": b"new"})


def test_a_file_of_the_same_name_that_arrives_meanwhile_costs_no_old_output(s3):
    s3.upload("other", "out")
    name = "rank-00001.safetensors"
    s3.proxy.rule(proxy.before(lambda _: s3.put(f"out/{name}", b"new")), where=is_part)
    refused(*SPLIT, "-o", s3.url("out"), "--force", says=["changed while", "again"])
    require_only(s3, {**contents("other"), name: b"new"})


def test_an_upload_that_a_deletion_has_spoiled_is_made_again(s3):
    s3.proxy.rule(proxy.before(lambda _: s3.delete("out/rank-00001.safetensors")), where=is_part)
    refused(*SPLIT, "-o", s3.url("out"), says=["rank-00001", "upload is gone", "again"])
    assert [exchange.status for exchange in s3.proxy.log].count(409) == 1
    run(s3, *SPLIT)
    require_only(s3, locally(*SPLIT))


@pytest.mark.parametrize("can_copy", [True, False])
def test_force_replaces_files_of_any_size_under_the_same_names(slow, s3, can_copy):
    large_model()
    write("model/merges.txt", "")
    expected = locally(*SPLIT)
    run(s3, *SPLIT)
    s3.proxy.clear()
    if not can_copy:
        s3.proxy.rule(proxy.status(501, "NotImplemented"), where=lambda e: "x-amz-copy-source" in e.headers, times=None)
    run(s3, *SPLIT, "--force")
    assert not can_copy or s3.proxy.bytes_up + s3.proxy.bytes_down < 1.01 * sum(map(len, expected.values()))
    require_only(s3, expected)


def test_only_our_own_uploads_are_aborted(s3):
    strangers = ["out-2/rank-00000.safetensors", "out/inner/config.json", "out/video.mp4"]
    for key in strangers:
        s3.client.create_multipart_upload(Bucket=s3.name, Key=key)
    s3.proxy.rule(proxy.short_pages(1), target="uploads", times=None)
    s3.proxy.rule(proxy.lose_reply(), where=is_creation, target="rank-0")
    s3.proxy.rule(proxy.lose_reply(), where=is_creation, target="config")
    run(s3, *SPLIT, env=SHORT_WAITS)
    assert sorted(s3.uploads()) == strangers


def test_keys_that_may_write_only_the_output_will_do(slow, s3):
    s3.proxy.rule(proxy.status(403, "AccessDenied"), target=r"/\.out\.partial|\?.*uploads=&|uploads=$", times=None,
                  where=lambda exchange: not is_creation(exchange))  # fmt: skip
    interrupt(s3, *SPLIT, where=is_part)
    assert s3.uploads() and visible(s3) == {}
    run(s3, *SPLIT)
    assert differences(s3.contents("out"), locally(*SPLIT)) == []


def test_keys_that_may_not_write_are_refused_before_any_work(s3):
    keys = {"AWS_ACCESS_KEY_ID": READER_KEY_ID, "AWS_SECRET_ACCESS_KEY": READER_SECRET}
    refused(*SPLIT, "-o", s3.url("out"), env=keys, says=["cannot write", "s3:PutObject"])
    assert not any(map(is_creation, s3.proxy.log))


def test_a_server_without_conditional_writes_will_do(slow, s3):
    def is_conditional(exchange):
        return exchange.method != "GET" and {"if-match", "if-none-match"} & exchange.headers.keys()

    rule = s3.proxy.rule(proxy.status(501, "NotImplemented"), where=is_conditional, times=None)
    run(s3, *OTHER)
    run(s3, *SPLIT, "--force")
    assert rule.hits
    require_only(s3, locally(*SPLIT))


def test_a_key_that_is_too_long_is_refused_before_any_work(s3):
    refused(*SPLIT, "-o", s3.url("/".join(["long" * 50] * 5) + "/0123456789"), says=["at most 1024 bytes"])
    assert {exchange.method for exchange in s3.proxy.log} <= {"GET", "HEAD"}


@pytest.mark.parametrize("second", [SPLIT, OTHER])
@pytest.mark.parametrize("moment", [is_creation, is_part, is_completion])
def test_of_two_jobs_the_later_has_the_output(slow, s3, moment, second):
    s3.proxy.rule(proxy.before(lambda _: run(s3, *second)), where=moment)
    first = start(s3, *SPLIT)
    assert "another job" in first.communicate(timeout=120)[1] and first.returncode == 2
    require_only(s3, locally(*second))


def only(ranks, job=SPLIT):
    return (*job, "--only-ranks", ranks)


def at_once(s3, *jobs):
    processes = [start(s3, *job) for job in jobs]
    messages = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(jobs), messages


@pytest.mark.parametrize("name", ["native", "dcp"])
def test_machines_fill_one_prefix_at_once_and_replace_it(s3, name):
    for source, flags in [("other", []), ("model", ["--force"])]:
        job = ("split", source, "--tp", 2, "--pp", 2, "--format", name)
        at_once(s3, *(only(rank, (*job, *flags)) for rank in range(4)))
        require_only(s3, locally(*only("0-3", job)))


def test_shares_keep_the_table_of_several_machines(slow, s3):
    s3.put("out/notes.txt", b"stays")
    run(s3, *only(0, OTHER))
    refused(*only(0, OTHER), "-o", s3.url("out"), says=["already exists"])
    run(s3, *only(0, OTHER), "--force")
    run(s3, *only(1, OTHER))
    old = locally(*only("0-1", OTHER))
    s3.delete("out/rank-00001.safetensors")
    refused(*only(1), "-o", s3.url("out"), says=["another job's files"])
    run(s3, *only(1, OTHER))
    require_only(s3, {**old, "notes.txt": b"stays"})

    assert "stays in" in " ".join(run(s3, *only(0), "--force")["notes"])
    aside = {name.partition("/")[2]: data for name, data in visible(s3).items() if name.startswith(".replaced-")}
    assert differences(aside, old) == []
    run(s3, *only(1), "--force")
    require_only(s3, {**locally(*only("0-1")), "notes.txt": b"stays"})


@pytest.mark.parametrize("name", ["config.json", "rank-00001.safetensors"])
def test_a_file_that_a_late_machine_deletes_is_added_again(s3, name):
    run(s3, *OTHER)
    late = s3.proxy.rule(proxy.before(lambda _: s3.delete(f"out/{name}")), where=is_completion, target=f"/out/{name}")
    run(s3, *only("0-1"), "--force")
    assert late.hits
    require_only(s3, locally(*only("0-1")))


def test_a_file_that_may_not_be_read_is_not_deleted_uncopied(s3):
    run(s3, *OTHER)
    old = visible(s3)

    def deny(_):
        s3.proxy.rule(proxy.status(403), method="HEAD", target="/out/rank-00001", times=None)

    s3.proxy.rule(proxy.before(deny), method="HEAD", target="/out/shardwright.json", skip=2)
    refused(*only(0), "-o", s3.url("out"), "--force", says=["rank-00001", "s3:GetObject"])
    assert visible(s3).items() >= old.items()


@pytest.mark.parametrize(("name", "index"), [("dcp", r"\.metadata"), ("native", "shardwright.json")])
def test_another_machine_may_set_aside_what_this_one_is_reading(slow, s3, name, index):
    job = (*SPLIT, "--format", name, "--force")
    locally(*OTHER, "--format", name)
    s3.upload("local", "out")
    rule = s3.proxy.rule(proxy.before(lambda _: run(s3, *only(1, job))), method="GET", target=f"/out/{index}")
    run(s3, *only(0, job))
    assert rule.hits
    require_only(s3, locally(*only("0-1", job)))


def test_a_large_file_is_set_aside_in_parts(thorough, s3):
    llama("other", hidden=512, vocab=17000)
    s3.upload("other", "out")
    run(s3, *only(0), "--force")
    (key,) = (key for key in s3.keys("") if key.endswith("model.safetensors"))
    assert ".replaced-" in key and os.path.getsize("other/model.safetensors") > 64 << 20
    assert differences({key: s3.get(key)}, {key: Path("other/model.safetensors").read_bytes()}) == []
    assert s3.uploads() == []


def test_a_share_leaves_the_uploads_of_another_until_that_is_done(slow, s3):
    interrupt(s3, *only(0), where=is_part)
    waiting = sorted(s3.uploads())
    assert "out/rank-00000.safetensors" in waiting
    run(s3, *only(1))
    assert sorted(s3.uploads()) == waiting
    run(s3, *only(0))
    require_only(s3, locally(*only("0-1")))


def test_a_whole_output_clears_what_a_share_has_left(slow, s3):
    interrupt(s3, *only(3, ("split", "other", "--tp", 4)), where=is_part)
    run(s3, *SPLIT)
    require_only(s3, locally(*SPLIT))
