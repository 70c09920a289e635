"""The relay between a job and a Ray cluster. Nothing else imports Ray.

It is a process of its own. Ray takes over signal handlers, waits for minutes on a cluster that does not answer, and
ends the whole process when it loses one: none of that may happen to the user's notebook.
"""

import os
import queue
import threading
import time
from contextlib import suppress
from typing import Any

import ray

from feint.core.errors import InputError, brief
from feint.evaluation.spread.link import Line

_ATTACH_SECONDS, _VACANCY_SECONDS = 20, 5


class Host:
    """The actor. It travels by value, so that it can say so where feint is not installed."""

    def start(self, gpus: str | None) -> None:
        from feint.evaluation.spread.link import Link, confined

        self._link = Link("worker", confined(1, gpus))

    def exchange(self, message: Any) -> Any:
        if message is not None:
            self._link.tell(message)
        return self._link.hear()


class Relay:
    def __init__(self) -> None:
        self._actors: dict[int, Any] = {}
        self._inboxes: list[queue.SimpleQueue[Any]] = []
        self._line, self._leaving = Line(self._leave), False
        for stream in (1, 2):  # Ray would print its own version of each refusal
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def serve(self) -> None:
        try:
            self._attach(self._line.hear())
            while True:
                kind, *content = self._line.hear()
                if kind == "hire":
                    self._hire(*content)
                else:
                    self._inboxes[content[0]].put(content[1])
        except InputError as error:
            self._refuse(str(error))
        except Exception as error:
            self._refuse(f"The Ray cluster cannot be used ({' '.join(str(error).split())[:400] or brief(error)}).")
        threading.Event().wait()

    def _attach(self, address: str) -> None:
        silent = (
            f"Ray did not attach to {address} within {_ATTACH_SECONDS} s. Check that it is a cluster's head, and run "
            "feint on one of its machines; from any other, give ray://HOST:10001."
        )
        alarm = threading.Timer(_ATTACH_SECONDS, self._refuse, [silent])
        alarm.start()
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except ray.exceptions.AuthenticationError as error:
            raise InputError(
                f"The Ray cluster at {address} needs its token ({str(error).partition('. To connect')[0]}).\n"
                "Run `ray get-auth-token` on its head, and save the token as ~/.ray/auth_token here. "
                "For a cluster that has none, set RAY_AUTH_MODE=disabled."
            ) from None
        finally:
            alarm.cancel()
        self._line.tell("attached", None)

    def _hire(self, resource: str, wanted: int) -> None:
        """Ask for all that the cluster has, up to `wanted`. Those that are busy join when they come free."""
        there = self._count(resource)
        deadline = time.monotonic() + _VACANCY_SECONDS
        while not self._inboxes and ray.available_resources().get(resource, 0) < 1:
            if time.monotonic() > deadline:
                raise InputError(f"Every {resource} of the Ray cluster is in use. Wait for one, or add a machine.")
            time.sleep(0.1)
        self._line.tell("hired", there)
        for slot in range(len(self._inboxes), min(wanted, there)):
            self._inboxes.append(queue.SimpleQueue())
            threading.Thread(target=self._keep_filled, args=(slot, resource), daemon=True).start()

    def _count(self, resource: str) -> int:
        if (count := int(ray.cluster_resources().get(resource, 0))) < 1:
            raise InputError(f"The Ray cluster has no {resource}. Add a machine that has one, or name another device.")
        return count

    def _keep_filled(self, slot: int, resource: str) -> None:
        share = {"num_cpus": 1} if resource == "CPU" else {"num_cpus": 0, "num_gpus": 1}
        try:
            while not self._leaving:
                actor = self._actors[slot] = ray.remote(**share)(Host).remote()
                try:
                    started = actor.start.remote("" if resource == "CPU" else None)
                    while not ray.wait([started], timeout=_VACANCY_SECONDS)[0]:
                        self._count(resource)  # or it would wait for ever once the last machine is lost
                    ray.get(started)
                    self._carry(slot, actor)
                except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                    self._line.tell("worker", (slot, "died", brief(error)))
                ray.kill(actor)
        except InputError as error:
            self._refuse(str(error))
        except ImportError:
            self._refuse("A machine of the Ray cluster lacks feint, or has an old one. Install this version on each.")
        except Exception as error:
            self._refuse(f"The Ray cluster failed ({brief(error)}). With --out, the same command resumes the run.")

    def _carry(self, slot: int, actor: Any) -> None:
        kind = "progress"
        while kind != "died":
            # A worker that has said anything but its progress waits for an errand, or for its queries to be granted.
            kind, content = ray.get(actor.exchange.remote(None if kind == "progress" else self._inboxes[slot].get()))
            self._line.tell("worker", (slot, kind, content))

    def _refuse(self, message: str) -> None:
        self._line.tell("refused", message)

    def _leave(self) -> None:
        self._leaving = True
        for actor in list(self._actors.values()):
            with suppress(Exception):  # the cluster ends them all the same once this process is gone
                ray.kill(actor)


if __name__ == "__main__":
    Relay().serve()
