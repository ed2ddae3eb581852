"""Redis beyond one plain server, and the settings that the manual gives for each kind."""

import re
import subprocess
from contextlib import ExitStack

from django.conf import settings
from django.test import override_settings

from tests.harness import ROOT, Redis, find_program, free_port, wait_until


def documented(title, page="redis.md"):
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf'```\w+ title="{title}"\n(.*?)```', text, re.DOTALL)[1]


def use_documented(stack, title, replacements):
    """Apply the manual's settings, with our servers in place of its example hosts."""
    source, given = documented(title), {}
    for example, actual in replacements.items():
        assert example in source
        source = source.replace(example, str(actual))
    assert "example.com" not in source
    exec(source, {}, given)
    given["CACHECONTRACT"] = settings.CACHECONTRACT | given.get("CACHECONTRACT", {})
    stack.enter_context(override_settings(**given))


def address(server):
    return f"{server.host}:{server.port}"


class Sentinel(Redis):
    ready_line = "+monitor master"

    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        (self.directory / "sentinel.conf").write_text(
            f"sentinel monitor primary {self.primary.host} {self.primary.port} 1\n"
            "sentinel down-after-milliseconds primary 1000\n"
            "sentinel failover-timeout primary 3000\n"
        )

    def command(self):
        where = ["--bind", self.host, "--port", self.port]
        return [self.program, "sentinel.conf", "--sentinel", *where]

    def primary_port(self):
        with self.client(protocol=2) as client:
            return client.sentinel_master("primary")["port"]


class Node(Redis):
    def command(self):
        self.bus_port = getattr(self, "bus_port", None) or free_port()
        cluster = ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        return [*super().command(), *cluster, "--cluster-node-timeout", 5000]

    def ask(self, *command):
        with self.client(protocol=2, decode_responses=True) as client:
            return client.execute_command(*command)

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")


class Cluster(ExitStack):
    """Three primaries."""

    def start(self):
        self.nodes = [self.enter_context(Node()) for _ in range(3)]
        for index, node in enumerate(self.nodes):
            slots = range(16384 * index // 3, 16384 * (index + 1) // 3)
            node.ask("CLUSTER", "ADDSLOTS", *slots)
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes):
            other = self.nodes[index - 1]
            node.ask("CLUSTER", "MEET", other.host, other.port, other.bus_port)
        self.wait_until_whole()
        return self

    def wait_until_whole(self):
        wait_until(
            lambda: all("cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in self.nodes),
            "the cluster",
            interval=0.1,
        )

    def holder_of(self, pattern):
        return next(node for node in self.nodes if node.ask("KEYS", pattern))

    def move_slot(self, key, between_steps):
        """Move the key's slot to another node, as resharding does."""
        source = self.holder_of(key)
        target = self.nodes[self.nodes.index(source) - 1]
        slot = source.ask("CLUSTER", "KEYSLOT", key)
        target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        between_steps()
        while keys := source.ask("CLUSTER", "GETKEYSINSLOT", slot, 2):
            source.ask("MIGRATE", target.host, target.port, "", 0, 5000, "REPLACE", "KEYS", *keys)
            between_steps()
        for node in sorted(self.nodes, key=lambda node: node is not target):
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        between_steps()
        return target


class SecureRedis(Redis):
    """Speaks TLS only, with a certificate that signs itself."""

    def prepare(self):
        self.certificate = self.directory / "redis.pem"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout redis.key"
        subject = f"-out redis.pem -subj /CN=redis -addext subjectAltName=IP:{self.host}"
        command = [find_program("openssl"), *request.split(), *subject.split()]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)

    def command(self):
        tls = "--tls-cert-file redis.pem --tls-key-file redis.key --tls-auth-clients no"
        return [*super().command(), "--port", 0, "--tls-port", self.port, *tls.split()]
