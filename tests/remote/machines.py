"""Machines for mpirun that have a network in common and no folder: namespaces, joined by veth pairs and a bridge.

The bridge lies in a namespace of its own, with mpirun and the proxies, so this machine's network is never touched. Each
namespace lasts as long as a `cat` that reads from us, and so ends even if the tests are killed.
"""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from proxy import Proxy
from support import SHARDWRIGHT

# Set aside for documentation, and reachable only from these namespaces.
NETWORK, BRIDGE = "192.0.2.0/24", "192.0.2.254"


class NoNamespacesError(Exception):
    pass


def _enter(descriptor):
    """Moves this thread, and those that it starts, to a network namespace."""
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0) != 0:
        raise OSError(ctypes.get_errno(), "setns")


class _Gateway(Proxy):
    """Listens in the namespace that it is made in, and reaches its server from `home`."""

    def __init__(self, upstream, home):
        self.home = home
        super().__init__(upstream, address=BRIDGE)

    def _accept(self):
        _enter(self.home)
        super()._accept()


class Machines:
    """Each has `folder` and /dev/shm to itself, empty, and a proxy of its own that leads to `upstream`."""

    def __init__(self, stack, count, folder, upstream):
        self.stack, self.folder, self.holders = stack, folder, []
        self.hub = self._hold("ip link add br0 type bridge", f"ip addr add {BRIDGE}/24 dev br0", "ip link set br0 up")
        self.addresses = [f"192.0.2.{number + 1}" for number in range(count)]
        self.nodes = [self._add_node(number) for number in range(count)]
        self.proxies = [self._add_proxy(upstream) for _ in range(count)]
        cases = "".join(
            f"{address}) node={node} AWS_ENDPOINT_URL={proxy.endpoint};;\n"
            for address, node, proxy in zip(self.addresses, self.nodes, self.proxies, strict=True)
        )
        # What mpirun calls in place of ssh.
        self.agent = folder / "log-in"
        self.agent.write_text(
            f"case $1 in\n{cases}*) exit 1;;\nesac\nshift\nexport AWS_ENDPOINT_URL\n"
            'exec nsenter -t $node --net --mount --uts sh -c "$*"\n'
        )

    def _hold(self, *commands):
        script = " && ".join(["ip link set lo up", *commands, "echo ready", "exec cat"])
        words = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script]
        holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.stack.enter_context(holder)
        if (answer := holder.stdout.readline()) != b"ready\n":
            raise NoNamespacesError(answer.decode().strip())
        self.holders.append(holder.pid)
        return holder.pid

    def _add_node(self, number):
        return self._hold(
            f"hostname node{number}",
            *(f"mount -t tmpfs none {shlex.quote(str(place))}" for place in (self.folder, "/dev/shm")),
            f"ip link add eth0 type veth peer name veth{number} netns {self.hub}",
            f"ip addr add {self.addresses[number]}/24 dev eth0",
            "ip link set eth0 up",
            f"nsenter -t {self.hub} --net ip link set veth{number} master br0 up",
        )

    def _add_proxy(self, upstream):
        home, hub = (os.open(f"/proc/{pid}/ns/net", os.O_RDONLY) for pid in ("self", self.hub))
        for descriptor in (home, hub):
            self.stack.callback(os.close, descriptor)
        with ThreadPoolExecutor(1, initializer=_enter, initargs=(hub,)) as thread:
            return self.stack.enter_context(thread.submit(_Gateway, upstream, home).result())

    def processes(self, holders):
        """All that was started in these holders' namespaces."""
        ours, found = {os.readlink(f"/proc/{pid}/ns/net") for pid in holders}, []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(entry.name) not in (*self.holders, os.getpid()) and os.readlink(entry / "ns/net") in ours:
                    found.append(int(entry.name))
        return found

    def kill(self):
        """As a power cut would."""
        for pid in self.processes(self.nodes) + self.processes([self.hub]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def files(self):
        """What the machines have left in their folders."""
        return [
            path for node in self.nodes for path in Path(f"/proc/{node}/root{self.folder}").rglob("*") if path.is_file()
        ]

    def mpirun(self, count, *arguments):
        """Runs shardwright on the first `count` machines."""
        settings = {"plm_rsh_agent": f"sh {self.agent}", "plm_rsh_no_tree_spawn": 1, "pml": "ob1", "btl": "self,tcp",
                    "oob_tcp_if_include": NETWORK, "btl_tcp_if_include": NETWORK, "mpi_yield_when_idle": 1,
                    "odls_base_sigkill_timeout": 0}  # fmt: skip
        words = ["nsenter", "-t", self.hub, "--net", "mpirun", "--allow-run-as-root", "--bind-to", "none"]
        words += ["--leave-session-attached", "--host", ",".join(self.addresses[:count]), "-n", count]
        for key, value in settings.items():
            words += ["--mca", key, value]
        variables = {"HOME": str(self.folder), "TMPDIR": str(self.folder), "no_proxy": BRIDGE}
        return subprocess.run(
            [*map(str, [*words, SHARDWRIGHT, *arguments])],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )


@contextlib.contextmanager
def machines(count, folder, upstream):
    with contextlib.ExitStack() as stack:
        made = Machines(stack, count, folder, upstream)
        stack.callback(made.kill)
        yield made
