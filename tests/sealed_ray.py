"""A Ray cluster for tests and benchmarks. Ray's defaults contact outside addresses, so it gets no network at all."""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

ADDRESS = "127.0.0.1:6379"
_OUTSIDE = "FEINT_OUTER_NAMESPACE"
_SET_FLAGS, _UP = 0x8914, 1


def obstacle():
    """Why there can be no such cluster here, if there cannot."""
    if find_spec("ray") is None:
        return "Ray is not installed"
    if shutil.which("unshare") is None or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        return "`unshare -rn` cannot make a network namespace here"
    return None


def run_sealed(arguments, **options):
    """Run Python in a new network namespace, with a new token for its cluster and its drivers to share."""
    environment = {**os.environ, _OUTSIDE: _namespace(), "RAY_AUTH_MODE": "token"}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return subprocess.run(["unshare", "-rn", sys.executable, *arguments], env=environment, **options)


def is_sealed():
    return os.environ.get(_OUTSIDE, _namespace()) != _namespace()


def loopback():
    """Bring up the only interface that a process of `run_sealed` has."""
    if not is_sealed():
        raise RuntimeError("This runs only under run_sealed.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


@contextmanager
def cluster(cpus):
    """The address of a new cluster. It starts in an empty folder, so it finds none of the caller's files."""
    loopback()
    with TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": home}
        words = f"start --head --block --port=6379 --num-cpus={cpus} --num-gpus=0 --include-dashboard=false".split()
        words += ["--object-store-memory=500000000", f"--temp-dir={home}"]
        log = Path(home, "start.log")
        with log.open("wb") as file:
            head = subprocess.Popen(
                [sys.executable, "-um", "ray.scripts.scripts", *words],
                env={**os.environ, **quiet},
                cwd=home,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            while "Ray runtime started" not in log.read_text():
                if head.poll() is not None:
                    raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield ADDRESS
        finally:
            head.terminate()
            with suppress(subprocess.TimeoutExpired):
                head.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()


def _namespace():
    return str(Path("/proc/self/ns/net").readlink())
