"""S3 to S3 against rclone, and the bytes that jobs fetch. SeaweedFS and a proxy that adds 20 ms share the machine."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import BUILD, ROOT, SHARDWRIGHT, interleaved, make_big, print_machine, report, run

sys.path.insert(0, str(ROOT / "tests/remote"))
import s3_server

DELAY_SECONDS = 0.02
RCLONE_FLAGS = {
    "as it comes": [],
    "with more requests": ["--transfers", 8, "--multi-thread-streams", 8, "--multi-thread-cutoff", "32M",
                           "--s3-upload-concurrency", 8, "--s3-chunk-size", "16M", "--s3-disable-checksum"],
}  # fmt: skip


def size_of(files):
    return sum(file.stat().st_size for file in files)


def header_bytes(folder):
    """All that is not tensors' values."""
    total = 0
    for file in folder.iterdir():
        with open(file, "rb") as opened:
            is_weights = file.suffix == ".safetensors"
            total += 8 + int.from_bytes(opened.read(8), "little") if is_weights else file.stat().st_size
    return total


class Bench:
    def __init__(self, folder, bucket, gb):
        self.folder, self.bucket = folder, bucket
        self.whole = make_big(folder / "whole", gb)
        self.source = bucket.upload(self.whole, "whole")
        self.env = os.environ | bucket.environment
        # rclone refuses to start with this.
        self.env.pop("AWS_CA_BUNDLE", None)
        self.env |= {"RCLONE_CONFIG": os.devnull, "RCLONE_S3_ENV_AUTH": "true", "RCLONE_S3_PROVIDER": "SeaweedFS"}
        self.env |= {"RCLONE_S3_ENDPOINT": bucket.proxy.endpoint, "RCLONE_S3_NO_CHECK_BUCKET": "true"}

    def ours(self, *arguments):
        self.bucket.proxy.clear()
        return run(SHARDWRIGHT, *arguments, env=self.env)

    def into_empty_bucket(self, server, job):
        """Only deleting a bucket gives SeaweedFS's space back at once."""
        os.sync()
        with server.bucket() as out:
            return job(out)

    def rclone(self, out, flags):
        local, rclone = self.folder / "downloaded", s3_server.program("rclone")
        down = run(rclone, "copy", *flags, f":s3:{self.bucket.name}/whole", local, env=self.env)
        up = run(rclone, "copy", *flags, local, f":s3:{out.name}/copy", env=self.env)
        shutil.rmtree(local)
        return down.seconds + up.seconds

    def against_rclone(self, server, rounds):
        runs = []

        def split(out):
            runs.append(self.ours("split", self.source, "--tp", 8, "-o", out.url("tp8")))
            runs[-1].read_bytes = self.bucket.proxy.bytes_down
            return runs[-1].seconds

        jobs = {"split": split}
        jobs |= {name: lambda out, flags=flags: self.rclone(out, flags) for name, flags in RCLONE_FLAGS.items()}
        s = interleaved({name: lambda j=job: self.into_empty_bucket(server, j) for name, job in jobs.items()}, rounds)
        for name in RCLONE_FLAGS:
            report(f"split / rclone {name}", f"{s['split']:.2f} s / {s[name]:.2f} s", s["split"] / s[name], at_most=1)
        report("its peak memory", "", max(one.peak_mib for one in runs), at_most=512, unit=" MiB")
        fetched, source = max(one.read_bytes for one in runs), size_of(self.whole.iterdir())
        report("bytes fetched / the source", f"{fetched:,}", fetched / source, at_most=1.05)

    def partial_reads(self):
        self.ours("plan", self.source, "--tp", 8)
        counts, headers = self.bucket.proxy.counts(), header_bytes(self.whole)
        print(f"plan fetches {counts['bytes_down']:,} bytes in {counts['requests']} requests; headers are {headers:,}")
        out = self.folder / "stage"
        done = self.ours("split", self.source, "--pp", 4, "--only-ranks", 1, "-o", out, "--json")
        fetched, stage = self.bucket.proxy.bytes_down, json.loads(done.output)["bytes"]
        shutil.rmtree(out)
        report("bytes fetched / one stage of four", f"{fetched:,}", fetched / stage, at_most=1.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, _ = parser.parse_known_args()
    if not (s3_server.program("weed") and s3_server.program("rclone")):
        sys.exit("this benchmark needs SeaweedFS and rclone, which `./dev bench remote` installs with micromamba")
    print_machine()
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as scratch,
        s3_server.serving(within=scratch) as server,
        server.bucket() as bucket,
    ):
        bench = Bench(Path(scratch), bucket, arguments.gb)
        bucket.proxy.delay = DELAY_SECONDS
        bench.against_rclone(server, arguments.rounds)
        bench.partial_reads()


if __name__ == "__main__":
    main()
