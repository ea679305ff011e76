"""Whenever a job that writes to S3 is stopped, no half output passes for a model, and the same command finishes it."""

import os
import re
import signal

import proxy
import pytest
from bucket_jobs import (
    MARKER,
    ONE_ATTEMPT,
    OTHER,
    SHORT_WAITS,
    SPLIT,
    differences,
    empty,
    interrupt,
    is_completion,
    is_creation,
    is_part,
    large_model,
    locally,
    require_only,
    run,
    settle,
    start,
    two_models,
    visible,
)
from support import refused, write

OLD = ("split", "other", "--tp", 2, "--pp", 2)
JOBS = {
    "new": SPLIT,
    "forced": ("merge", "model", "--max-file-size", "60KB", "--force"),
    "same names": (*SPLIT, "--force"),
    "share": (*SPLIT, "--only-ranks", "0-1", "--force"),
}


@pytest.fixture(autouse=True)
def models(in_empty_folder):
    two_models()


def killed(s3, job, at):
    interrupt(s3, *job, skip=at, arrives=at % 2 == 0)


def failing(s3, job, at, times=1):
    s3.proxy.rule(proxy.status(500, "InternalError"), skip=at, times=times)
    process = start(s3, *job, env=ONE_ATTEMPT)
    message = process.communicate(timeout=120)[1]
    assert process.returncode in (0, 2), message
    settle(s3)


def cut_off(s3, job, at):
    failing(s3, job, at, times=None)


def reply_lost(s3, job, at):
    s3.proxy.rule(proxy.lose_reply(), skip=at)
    run(s3, *job, env=SHORT_WAITS)
    settle(s3)


def sweep(s3, name, fault, step):
    job = JOBS[name]
    new, old = locally(*job), locally(*OLD) if "--force" in job else {}

    def prepare():
        empty(s3)
        if old:
            s3.upload("local", "out")
        s3.proxy.clear()

    prepare()
    run(s3, *job)
    for at in range(len(s3.proxy.log))[::-step]:
        prepare()
        fault(s3, job, at)
        found = visible(s3)
        is_clean = not s3.uploads() and len(s3.keys()) == len(found)
        if found not in (old, new) and name != "share":
            files = {file: data for file, data in found.items() if file != MARKER}.items()
            assert files <= old.items() or files <= new.items(), at
            assert "config.json" not in found or files <= old.items() or len(files) >= len(new) - 1, at
            refused("check", s3.url("out"), says=["is not whole", "again"])
        if name == "share":
            kept = {file.rpartition("/")[2]: data for file, data in sorted(found.items(), reverse=True)}
            assert kept.items() >= old.items() or found.items() >= new.items(), at
        if fault is failing and found == old and MARKER not in found:
            assert is_clean, at
        if not (found == new and is_clean):
            assert fault is not reply_lost, at
            run(s3, *job)
        require_only(s3, new)


FAULTS = [killed, failing, cut_off, reply_lost]


def test_a_few_kills_of_a_forced_job(s3):
    sweep(s3, "forced", killed, 23)


@pytest.mark.parametrize(
    ("name", "fault"), [("same names", killed), ("forced", failing), ("new", cut_off), ("share", killed)]
)
def test_a_sample_of_the_requests(slow, s3, name, fault):
    sweep(s3, name, fault, 17)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", JOBS)
def test_each_request(thorough, s3, name, fault):
    sweep(s3, name, fault, 1)


def half_publish(s3, *job):
    interrupt(s3, *job, where=is_completion, target="config")
    assert MARKER in visible(s3) and "rank-00000.safetensors" in visible(s3)


def test_the_same_command_finishes_publishing_and_sends_no_weights_again(s3):
    half_publish(s3, *SPLIT)
    refused("merge", s3.download("out", "copy"), "-o", "merged", says=["is not whole", MARKER])
    refused(*OTHER, "-o", s3.url("out"), says=["already exists"])
    run(s3, *SPLIT)
    assert not [exchange for exchange in s3.proxy.log if is_part(exchange) and "rank-" in exchange.path]
    require_only(s3, locally(*SPLIT))


def test_a_half_published_output_that_was_changed_is_no_longer_ours(slow, s3):
    half_publish(s3, *SPLIT)
    s3.put("out/rank-00000.safetensors", b"a user's")
    refused(*SPLIT, "-o", s3.url("out"), says=["already exists"])
    run(s3, *OTHER, "--force")
    require_only(s3, locally(*OTHER))


def test_force_does_not_outlast_a_run_that_had_changed_nothing(slow, s3):
    run(s3, *OTHER)
    interrupt(s3, *SPLIT, "--force", where=is_completion)
    refused(*SPLIT, "-o", s3.url("out"), says=["already exists"])
    assert differences(visible(s3), locally(*OTHER)) == []


def test_a_job_that_cannot_resume_starts_over_and_still_finishes_its_own(slow, s3):
    write("job.toml", 'model = "model"\n[mesh]\ntp = 2\n[[mutator]]\nname = "cast"\ndtype = "bf16"\n')
    job = ("split", "--config", "job.toml")
    half_publish(s3, *job)
    assert run(s3, *job)["resumed_bytes"] == 0
    assert [exchange for exchange in s3.proxy.log if is_part(exchange) and "rank-" in exchange.path]
    require_only(s3, locally(*job))


def test_another_job_clears_what_was_left(s3):
    interrupt(s3, *OLD, where=is_part)
    assert "out/rank-00003.safetensors" in s3.uploads()
    run(s3, *SPLIT)
    require_only(s3, locally(*SPLIT))


def test_ctrl_c_leaves_the_old_output_and_nothing_else(s3):
    run(s3, *OTHER)
    s3.proxy.rule(proxy.before(lambda _: process.send_signal(signal.SIGINT) or proxy.stall()), where=is_part)
    process = start(s3, *SPLIT, "--force")
    process.communicate(timeout=30)
    assert process.returncode != 0
    settle(s3)
    require_only(s3, locally(*OTHER))


def test_a_server_that_completes_no_upload_costs_no_old_output(s3):
    run(s3, *OTHER)
    s3.proxy.rule(proxy.status(200, "InternalError"), where=is_completion, times=None)
    refused(*SPLIT, "-o", s3.url("out"), "--force", env=ONE_ATTEMPT, says=["cannot publish"])
    require_only(s3, locally(*OTHER))


def kill_before_the_headers(s3):
    """Each rank's first part waits for its header, and all the others are in the bucket."""
    large_model()
    interrupt(s3, *SPLIT, method="GET", target="uploadId")


def test_a_killed_job_sends_only_what_is_missing(slow, s3):
    kill_before_the_headers(s3)
    assert visible(s3) == {}
    s3.proxy.rule(proxy.short_pages(2), target="uploadId", times=None)
    assert run(s3, *SPLIT, "--threads", 3)["resumed_bytes"] > 25e6
    assert s3.proxy.bytes_up < 17 << 20
    require_only(s3, locally(*SPLIT))


def test_an_upload_that_is_listed_under_another_id_is_not_aborted(s3):
    interrupt(s3, *SPLIT, where=is_part)

    def alias(_, body):
        return re.sub(b"<UploadId>", b"<UploadId>alias-", body)

    def resolve(exchange):
        exchange.target = exchange.target.replace("alias-", "")

    s3.proxy.rule(proxy.Fault(edit=resolve), target="alias-", times=None)
    s3.proxy.rule(proxy.rewrite(alias), method="GET", target="uploads", times=None)
    run(s3, *SPLIT)
    require_only(s3, locally(*SPLIT))


def test_the_uploads_of_a_killed_job_are_found_without_a_listing(s3):
    interrupt(s3, *SPLIT, where=is_part)
    assert "out/config.json" in s3.uploads()
    s3.proxy.rule(proxy.status(403, "AccessDenied"), method="GET", target="uploads", times=None)
    run(s3, *SPLIT)
    require_only(s3, locally(*SPLIT))


def test_an_upload_with_no_id_is_found_on_a_server_that_lists_only_whole_keys(s3):
    nothing = proxy.status(200, body=b"<ListMultipartUploadsResult></ListMultipartUploadsResult>")
    s3.proxy.rule(nothing, target="uploads", where=lambda e: e.query.get("prefix", "").endswith("/"), times=None)
    s3.proxy.rule(proxy.lose_reply(), where=is_creation, target="config")
    run(s3, *SPLIT, env=SHORT_WAITS)
    require_only(s3, locally(*SPLIT))


def test_headers_with_an_earlier_job_id_are_never_published(s3):
    """The first run takes its id from the source, and the second from the ranks that a whole job has put there."""
    job = ("split", s3.upload("model", "model"), "--tp", 2, "--only-ranks", 1)
    whole = locally(*SPLIT)
    interrupt(s3, *job, where=is_completion)
    for name in whole.keys() - {"rank-00001.safetensors"}:
        s3.put(f"out/{name}", whole[name])
    refused(*job, "-o", s3.url("out"), says=["job id", "starts over"])
    run(s3, *job)
    assert differences(s3.contents("out"), whole) == [] and s3.uploads() == []


def test_an_upload_that_a_lifecycle_rule_removed_is_made_again(thorough, s3):
    kill_before_the_headers(s3)
    upload = next(u for u in s3.client.list_multipart_uploads(Bucket=s3.name)["Uploads"] if "rank-" in u["Key"])
    s3.client.abort_multipart_upload(Bucket=s3.name, Key=upload["Key"], UploadId=upload["UploadId"])
    run(s3, *SPLIT)
    require_only(s3, locally(*SPLIT))


def test_a_changed_source_starts_over(thorough, s3):
    kill_before_the_headers(s3)
    os.utime("model/model.safetensors")
    assert run(s3, *SPLIT)["resumed_bytes"] == 0
    require_only(s3, locally(*SPLIT))


def test_parts_with_headers_in_them_are_kept(slow, s3):
    large_model()
    job = (*SPLIT, "--format", "dcp")
    interrupt(s3, *job, where=is_completion)
    assert run(s3, *job)["resumed_bytes"] > 50e6
    assert s3.proxy.bytes_up < 1e6
    require_only(s3, locally(*job))


def test_a_preempted_job_keeps_even_the_parts_that_are_not_whole(slow, s3):
    large_model()
    job = (*SPLIT, "--format", "megatron", "--threads", 1)
    settings = {"SHARDWRIGHT_S3_MEMORY": "24MB", "SHARDWRIGHT_S3_SCRATCH": "0"}
    status, message = interrupt(s3, *job, how=signal.SIGTERM, env=settings, method="PUT", target="fragments", skip=1)
    assert status == -signal.SIGTERM and f"stays in {s3.url('.out.partial')}" in message
    assert run(s3, *job)["resumed_bytes"] > 8e6
    require_only(s3, locally(*job))
