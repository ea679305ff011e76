"""split, merge and reshard against cp and against a Python script, on 2 GB in the page cache and out of it."""

import mmap
import os
import re
import shutil
import sys

from harness import SHARDWRIGHT, SHARED, interleaved, make_big, report, run, run_parts

PEER = SHARED / "checkpoints/baseline/peer_split.py"


class Bench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.out = folder, rounds, folder / "out"
        self.whole = make_big(folder / "2gb", 2)
        self.tp8 = folder / "tp8"
        run(SHARDWRIGHT, "split", self.whole, "--tp", 8, "-o", self.tp8, "--force")

    def fresh(self, *command):
        """Runs a command that writes to self.out, with nothing left to flush from the one before."""
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()
        # A virtual machine gives idle memory back to its host, and whichever command next touches it takes
        # twice as long. Touching it here spares both sides that.
        with mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[::4096] = bytes(len(memory) // 4096)
        return run(*command)

    def warm(self):
        """A large job that syncs brings neither its source nor its output into the page cache."""
        for path in (*self.whole.iterdir(), *self.tp8.iterdir()):
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass

    def ours(self, *arguments):
        return self.fresh(SHARDWRIGHT, *arguments, "-o", self.out)

    def jobs(self, whole, tp8):
        return {
            "split to tp 8": ("split", whole, "--tp", 8),
            "merge from tp 8": ("merge", tp8),
            "reshard tp 8 to tp 4 × pp 2": ("reshard", tp8, "--tp", 4, "--pp", 2),
        }

    def against_cp(self):
        self.warm()
        copy = ("cp", "-r", "--reflink=never", self.whole, self.out)
        timed = {
            "cp": lambda: self.fresh(*copy).seconds,
            "cp, sync": lambda: self.fresh(*copy).seconds + run("sync", "-f", self.out).seconds,
            "cast": lambda: self.ours("split", self.whole, "--tp", 8, "--dtype", "f16", "--no-sync").seconds,
        }
        timed["sync"] = lambda: self.fresh(*copy) and run("sync", "-f", self.out).seconds
        jobs = self.jobs(self.whole, self.tp8)
        for name, job in jobs.items():
            timed[name] = lambda job=job: self.ours(*job, "--no-sync").seconds
            timed[name + ", sync"] = lambda job=job: self.ours(*job).seconds
        s = interleaved(timed, self.rounds)
        for suffix, target in (("", 0.5), (", sync", 0.6)):
            for name in jobs:
                ours, cp = s[name + suffix], s["cp" + suffix]
                report(f"{name}{suffix} / cp{suffix}", f"{ours:.2f} s / {cp:.2f} s", ours / cp, at_most=target)
        print(f"the disk alone (sync after cp) takes {s['sync']:.2f} s, {s['sync'] / s['cp, sync']:.2f}× cp and sync")
        cast, plain = s["cast"], s["split to tp 8"]
        report("split with bf16 to f16 / plain split", f"{cast:.2f} s / {plain:.2f} s", cast / plain, at_most=1.3)

    def zips(self):
        """torch's zips, whose CRC-32s take the place of the native checksums."""
        self.warm()
        zipped = self.folder / "dcp"
        split = ("split", self.whole, "--tp", 8, "--format", "dcp", "--no-sync")
        run(SHARDWRIGHT, *split, "-o", zipped, "--force")
        jobs = {"split to tp 8 as DCP": split, "merge from DCP": ("merge", zipped, "--no-sync")}
        timed = {name: lambda job=job: self.ours(*job).seconds for name, job in jobs.items()}
        timed["cp"] = lambda: self.fresh("cp", "-r", "--reflink=never", self.whole, self.out).seconds
        s = interleaved(timed, self.rounds)
        shutil.rmtree(zipped)
        for name in jobs:
            report(f"{name} / cp", f"{s[name]:.2f} s / {s['cp']:.2f} s", s[name] / s["cp"], at_most=1)

    def against_peer(self):
        def peer(*arguments):
            output = self.fresh(sys.executable, PEER, *arguments, self.out).output
            return float(re.search(r"([\d.]+) s after imports", output)[1])

        self.warm()
        ranks = self.folder / "peer-tp8"
        run(sys.executable, PEER, "split", self.whole, ranks)
        s = interleaved(
            {
                "peer split": lambda: peer("split", self.whole),
                "split": lambda: self.ours("split", self.whole, "--tp", 8, "--no-sync").seconds,
                "peer merge": lambda: peer("merge", ranks),
                "merge": lambda: self.ours("merge", self.tp8, "--no-sync").seconds,
            },
            self.rounds,
        )
        shutil.rmtree(ranks)
        for name in ("split", "merge"):
            theirs, ours = s["peer " + name], s[name]
            report(f"peer_split.py {name} / ours", f"{theirs:.2f} s / {ours:.2f} s", theirs / ours, at_least=5)

    def many_ranks(self):
        self.warm()
        size = sum(path.stat().st_size for path in self.whole.iterdir())
        limited = ("bash", "-c", 'ulimit -n 256 && exec "$@"', "-", SHARDWRIGHT)
        split = self.fresh(*limited, "split", self.whole, "--tp", 8, "--fsdp", 64, "--no-sync", "-o", self.out)
        ranks = self.out.rename(self.folder / "512")
        stored = sum(path.stat().st_size for path in ranks.iterdir())
        merge = self.fresh(*limited, "merge", ranks, "--no-sync", "-o", self.out)
        run(SHARDWRIGHT, "check", self.out, "--against", self.whole)
        shutil.rmtree(ranks)
        for name, done, source in (("split to", split, size), ("merge from", merge, stored)):
            detail = f"{done.seconds:.2f} s, {done.peak_mib:.0f} MiB"
            report(f"{name} 512 ranks: bytes read / source", detail, done.read_bytes / source, at_most=1.05)

    def from_disk(self, source, *command):
        """With none of the source in the page cache."""
        os.sync()
        for path in source.iterdir():
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self.fresh(*command)

    def cold_job(self, job, *flags):
        return self.from_disk(job[1], SHARDWRIGHT, *job, "--threads", 2, *flags, "-o", self.out)

    def cold_copy(self, source, sync=True):
        seconds = self.from_disk(source, "cp", "-r", "--reflink=never", source, self.out).seconds
        return seconds + (run("sync", "-f", self.out).seconds if sync else 0)

    def cold(self):
        timed = {"cp": lambda: self.cold_copy(self.whole, sync=False), "cp, sync": lambda: self.cold_copy(self.whole)}
        jobs = self.jobs(self.whole, self.tp8)
        for name, job in jobs.items():
            timed[name] = lambda job=job: self.cold_job(job, "--no-sync").seconds
            timed[name + ", sync"] = lambda job=job: self.cold_job(job).seconds
        s = interleaved(timed, self.rounds)
        for suffix in ("", ", sync"):
            for name in jobs:
                ours, cp = s[name + suffix], s["cp" + suffix]
                report(f"cold: {name}{suffix} / cp{suffix}", f"{ours:.2f} s / {cp:.2f} s", ours / cp, at_most=1)

    def scale(self):
        """The 20 GB model and its output do not fit the page cache, so both sizes start cold, and are synced."""
        large, large_tp8 = make_big(self.folder / "20gb", 20), self.folder / "20gb-tp8"
        factor = sum(p.stat().st_size for p in large.iterdir()) / sum(p.stat().st_size for p in self.whole.iterdir())
        small_copy, large_copy = self.cold_copy(self.whole), self.cold_copy(large)
        print(f"cp and sync: {large_copy:.1f} s and {small_copy:.2f} s, {large_copy / small_copy / factor:.2f}× a byte")
        small_jobs = self.jobs(self.whole, self.tp8)
        for name, job in self.jobs(large, large_tp8).items():
            small, big = self.cold_job(small_jobs[name]), self.cold_job(job)
            if job[0] == "split":
                shutil.rmtree(large)
                self.out.rename(large_tp8)
            detail = f"{small.peak_mib:.1f} MiB at 2 GB"
            report(f"{name}: peak memory at 20 GB", detail, big.peak_mib, at_most=64, unit=" MiB")
            detail = f"{big.seconds:.1f} s and {small.seconds:.2f} s"
            report(f"{name}: time a byte, 20 / 2 GB", detail, big.seconds / small.seconds / factor, at_most=1.2)
            report(f"{name} / cp, at 20 GB", "", big.seconds / large_copy, at_most=1)
        shutil.rmtree(large_tp8)


if __name__ == "__main__":
    parts = [Bench.against_cp, Bench.zips, Bench.cold, Bench.against_peer, Bench.many_ranks, Bench.scale]
    run_parts(__doc__, Bench, parts, rounds=7, gb=50)
