"""vmm-runtime under a kubelet, with an API server, etcd, a scheduler and controllers. See scripts/test-engines."""

import contextlib
import http.client
import json
import os
import re
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from engines import IMAGE, SERVICE, containerd_in, daemon, engine_folder, fetch
from harness import BUILD, REPOSITORY, TIMEOUT, attempt, sh
from harness.run import read_until

pytestmark = [pytest.mark.emulated, pytest.mark.long]

PROGRAMS = BUILD / "kubernetes"
NODE_ADDRESS = "203.0.113.1"
TOKEN = "test"
PODS = "/api/v1/namespaces/default/pods"
CONTROLLERS = "deployment,replicaset,job,garbagecollector,serviceaccount,root-ca-cert-publisher"
PATIENT = {"periodSeconds": 20, "timeoutSeconds": 120}
LIMITED = {"limits": {"memory": "64Mi"}}


class Cluster:
    """One node. Its files and logs are in the folder."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.stack, self.daemons = folder, stack, {}
        self.login = f"--kubeconfig={folder}/kubeconfig"
        self.kubectl = [PROGRAMS / "kubectl", self.login]
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        login = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(login))

    def start(self, program: str, *arguments: object) -> None:
        print(time.strftime("%T"), "starting", program, flush=True)
        running = daemon(self.folder / f"{program}.log", PROGRAMS / program, *arguments)
        self.daemons[program] = self.stack.enter_context(running)

    def start_control_plane(self) -> None:
        key, certificate, tokens = self.folder / "key.pem", self.folder / "certificate.pem", self.folder / "tokens"
        curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        sh("openssl", "req", "-x509", "-nodes", "-subj", "/CN=test", *curve, "-keyout", key, "-out", certificate)
        tokens.write_text(f"{TOKEN},test,1,system:masters\n")
        self.start("etcd", f"--data-dir={self.folder}/etcd", "--heartbeat-interval=1000", "--election-timeout=5000")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={NODE_ADDRESS}",
            "--service-cluster-ip-range=192.0.2.0/24",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            "--service-account-issuer=test",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            "--kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--enable-priority-and-fairness=false",
        )
        self.wait(lambda: self.get("/api/v1/namespaces/default"), "the API server")
        alone = [self.login, "--leader-elect=false", "--secure-port=0"]
        self.start("kube-controller-manager", *alone, f"--controllers={CONTROLLERS}", f"--root-ca-file={certificate}")
        self.start("kube-scheduler", *alone)

    def start_kubelet(self, socket: Path) -> None:
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{socket}",
            "address": NODE_ADDRESS,
            "tlsCertFile": f"{self.folder}/certificate.pem",
            "tlsPrivateKeyFile": f"{self.folder}/key.pem",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "volumePluginDir": "/var/lib/volume-plugins",
            "resolvConf": "",
            "makeIPTablesUtilChains": False,
            "localStorageCapacityIsolation": False,
            "evictionHard": {"memory.available": "1Mi"},
            "runtimeRequestTimeout": "10m",
            "syncFrequency": "20s",
        }
        (self.folder / "kubelet.json").write_text(json.dumps(settings))
        self.start("kubelet", self.login, f"--config={self.folder}/kubelet.json", f"--node-ip={NODE_ADDRESS}")

    def get(self, path: str) -> dict | None:
        """Much quicker than kubectl."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        server = http.client.HTTPSConnection("127.0.0.1", 6443, timeout=TIMEOUT, context=context)
        with contextlib.closing(server), contextlib.suppress(ConnectionError):
            server.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
            response = server.getresponse()
            return json.load(response) if response.status == 200 else None
        return None

    def report(self) -> str:
        events = [event["message"] for event in (self.get("/api/v1/events") or {"items": []})["items"]]
        return "\n".join(events + [f"{path}:\n{path.read_text()[-3000:]}" for path in self.folder.glob("*.log")])

    def wait(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            ended = [name for name, process in self.daemons.items() if process.poll() is not None]
            assert time.monotonic() < deadline and not ended, f"waited for {what}; ended: {ended}\n{self.report()}"
            time.sleep(3)
        print(time.strftime("%T"), "got", what, flush=True)

    def create(self, *objects: dict) -> None:
        sh(*self.kubectl, "create", "--validate=false", "-f", "-", input="\n".join(map(json.dumps, objects)))

    def pod(self, label: str) -> dict:
        return next(iter(self.get(f"{PODS}?labelSelector=app={label}")["items"]), {"status": {}})


def runtime_class() -> str:
    """The one in the manual."""
    return re.search(r"```yaml\n(.*?)```", (REPOSITORY / "docs/containers.md").read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory) -> Iterator[Cluster]:
    sh("ip", "address", "add", NODE_ADDRESS, "dev", "lo")
    sh("hostname", "node")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(engine_folder(tmp_path_factory.mktemp("kubernetes")))
        containerd = stack.enter_context(containerd_in(folder))
        cluster = Cluster(folder, stack)
        cluster.start_control_plane()
        cluster.start_kubelet(containerd.socket)
        sh(*cluster.kubectl, "create", "--validate=false", "-f", "-", input=runtime_class())
        cluster.wait(lambda: cluster.get("/api/v1/nodes")["items"], "the node")
        yield cluster


def container(name: str, script: str, **more) -> dict:
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("shared", "settings")]
    usual = {"image": IMAGE, "imagePullPolicy": "Never", "volumeMounts": mounts}
    return usual | {"name": name, "command": ["sh", "-c", script]} | more


def workload(version: str, kind: str, name: str, pod: dict, **more) -> list[dict]:
    """With a ConfigMap of the same name."""
    volumes = [{"name": "shared", "emptyDir": {}}, {"name": "settings", "configMap": {"name": name}}]
    template = {"metadata": {"labels": {"app": name}}, "spec": {"runtimeClassName": "vmm", "volumes": volumes} | pod}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"word": "first\n"}},
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": {"template": template} | more},
    ]


def test_a_job(cluster: Cluster) -> None:
    script = """cat /shared/word /sys/fs/cgroup/memory.max /var/run/secrets/*/serviceaccount/namespace
        echo; grep -o virtio_mmio /proc/cmdline | head -n1; echo done >/dev/termination-log"""
    pod = {
        "initContainers": [container("prepare", "cat /settings/word >/shared/word", resources=LIMITED)],
        "containers": [container("work", script, resources=LIMITED)],
        "restartPolicy": "Never",
    }
    cluster.create(*workload("batch/v1", "Job", "job", pod, backoffLimit=0))
    path = "/apis/batch/v1/namespaces/default/jobs/job"
    cluster.wait(lambda: cluster.get(path)["status"].keys() & {"succeeded", "failed"}, "the job's end")
    assert cluster.get(path)["status"].get("succeeded") == 1, cluster.report()
    assert sh(*cluster.kubectl, "logs", "job/job").split() == ["first", str(64 * 2**20), "default", "virtio_mmio"]
    assert cluster.pod("job")["status"]["containerStatuses"][0]["state"]["terminated"]["message"] == "done\n"


def test_a_deployment(cluster: Cluster) -> None:
    ready = {"httpGet": {"port": 8080, "path": "/page"}} | PATIENT
    alive = {"exec": {"command": ["sh", "-c", "! test -e /sick"]}, "failureThreshold": 1} | PATIENT
    private = "httpd -p 127.0.0.1:8081 -h /settings; trap exit TERM; sleep 10000 & wait"
    containers = [
        container("service", SERVICE, readinessProbe=ready, livenessProbe=alive, resources=LIMITED),
        container("private", private),
    ]
    pod = {"containers": containers, "terminationGracePeriodSeconds": 300}
    cluster.create(*workload("apps/v1", "Deployment", "web", pod, selector={"matchLabels": {"app": "web"}}))
    path = "/apis/apps/v1/namespaces/default/deployments/web"
    cluster.wait(lambda: cluster.get(path)["status"].get("readyReplicas"), "a ready replica")
    name = cluster.pod("web")["metadata"]["name"]
    sh(*cluster.kubectl, "patch", "configmap", "web", "--patch", json.dumps({"data": {"word": "second\n"}}))

    # The container with no limit has room of its own: the settings' 128 MiB.
    script = "wget -qO- 127.0.0.1:8080/page; cat; grep MemTotal /proc/meminfo; exit 5"
    done = attempt(*cluster.kubectl, "exec", "-i", name, "-c", "private", "--", "sh", "-c", script, input="fed\n")
    assert (done.returncode, done.stdout.split()[:2]) == (5, ["served", "fed"]), done
    assert int(done.stdout.split()[3]) > (64 + 128) * 1024

    with subprocess.Popen([*cluster.kubectl, "port-forward", name, "8000:8081"], stdout=subprocess.PIPE) as forwarder:
        try:
            read_until(forwarder.stdout.fileno(), b"Forwarding from")
            cluster.wait(
                lambda: fetch("127.0.0.1", 8000, "word") == "second\n", "the ConfigMap's change, through port-forward"
            )
        finally:
            forwarder.kill()

    def restarts() -> dict[str, int]:
        statuses = cluster.pod("web")["status"]["containerStatuses"]
        return {status["name"]: status["restartCount"] for status in statuses if status["ready"]}

    sh(*cluster.kubectl, "exec", name, "-c", "service", "--", "touch", "/sick")
    cluster.wait(lambda: restarts() == {"service": 1, "private": 0}, "a restart by the liveness probe")
    assert sh(*cluster.kubectl, "logs", "--previous", name, "-c", "service") == "ready\nterm\n"

    sh(*cluster.kubectl, "delete", "deployment", "web", "--wait=false")
    cluster.wait(lambda: not os.listdir("/run/containerd/runc/k8s.io"), "the end of every container")
