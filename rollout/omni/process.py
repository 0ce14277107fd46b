"""vLLM-Omni in a process of its own.

Importing vLLM sets environment variables and patches torch. Its engine runs a lone rank in the calling process, where
it takes over the process group, and starts several by running the program's main module again. So the caller never
imports it: a new interpreter holds the engine and answers calls on a socket.
"""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from lora.placement import resolve_device
from rollout.backends.diffusers.loading import default_device
from rollout.omni.rpc import LocalRanks, OmniOutput, Ranks, Stopped, error_of, refusal_of
from rollout.request import picklable_inputs
from rollout.sampling.precision import Precision
from weightsync.environment import launcher_variables, visibility_variable

_CLOSE = b""
_CLOSE_SECONDS = 60
_PROGRAM = "import sys; from rollout.omni.process import serve; serve(*map(int, sys.argv[1:]))"


class OmniProcess(Ranks):
    """The ranks of an `Omni(**options)` in a child process, which ends with this object or with its caller.

    `device_type` is the type of device that it must compute on, if any.
    """

    def __init__(self, options: dict[str, Any], environment: dict[str, str], device_type: str | None) -> None:
        self._connection, child_end = multiprocessing.Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(child_end.fileno()), str(os.getpid())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, which cancels its request and keeps the engine
            )
        self._end = weakref.finalize(self, _end, self._process, self._connection, os.getpid())
        try:
            self._ask(options, device_type, Precision.current())
        except BaseException:
            self.close()
            raise

    def send(self, method: str, *args: Any) -> bytes:
        return self._ask("send", method, *args)

    def generate(self, prompt: dict[str, Any], parameters: dict[str, Any]) -> OmniOutput:
        return OmniOutput(**self._ask("generate", picklable_inputs(prompt), picklable_inputs(parameters)))

    def close(self) -> None:
        self._end()

    def _ask(self, *message: Any) -> Any:
        """Send the child a message, and return its result or raise its error."""
        question = pickle.dumps(message)
        try:
            self._connection.send_bytes(question)
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            code = self._process.returncode
            raise Stopped(f"vLLM-Omni's process has ended with the code {code}; its log has the cause") from None
        except BaseException:  # the next call would get this one's answer
            self._process.kill()
            raise
        answer = pickle.loads(reply)
        if "error" in answer:
            raise error_of(answer)
        return answer["result"]


def environment_for(device: torch.device | str | None) -> dict[str, str]:
    """Return the caller's environment without its launcher's variables, and with `device` as the first card."""
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, sys.path)))
    for name in launcher_variables():
        del environment[name]
    chosen = torch.device(device or default_device())
    if chosen.type == "cuda":
        name = visibility_variable()
        cards = os.environ[name].split(",") if name in os.environ else range(torch.cuda.device_count())
        environment[name] = ",".join(map(str, cards[resolve_device(chosen).index :]))
    elif chosen.index:
        raise ValueError(f"vLLM-Omni can be given a card only on CUDA or ROCm, not {chosen}")
    return environment


def serve(descriptor: int, caller: int) -> None:
    """Run the child process. Its first message starts the engine, and each later one names a method."""
    threading.Thread(target=_exit_with, args=(caller,), daemon=True).start()
    connection = Connection(descriptor)
    started: list[LocalRanks] = []

    def work(message: tuple[Any, ...]) -> Any:
        if not started:
            started.append(_start(*message))
            return None
        method, *args = message
        if method == "generate":
            return picklable_inputs(started[0].generate(*args)._asdict())
        return started[0].send(*args)

    with contextlib.suppress(EOFError, ConnectionError):
        for question in iter(connection.recv_bytes, _CLOSE):
            connection.send_bytes(_reply(work, question))
    for ranks in started:
        ranks.close()


def _reply(work: Callable[[tuple[Any, ...]], Any], question: bytes) -> bytes:
    try:
        return pickle.dumps({"result": work(pickle.loads(question))})
    except Exception as error:
        return pickle.dumps(refusal_of(error))


def _start(options: dict[str, Any], device_type: str | None, precision: Precision) -> LocalRanks:
    from vllm_omni.entrypoints.omni import Omni
    from vllm_omni.platforms import current_omni_platform

    if device_type not in (None, current_omni_platform.device_type):
        raise ValueError(f"this vLLM-Omni computes on {current_omni_platform.device_type}, not {device_type}")
    precision.install()
    return LocalRanks(Omni(**options))


def _exit_with(caller: int) -> None:
    """Exit once the caller has gone.

    The socket cannot tell: it is not read during a request, and a killed caller's forked children keep it open.
    """
    while os.getppid() == caller:
        time.sleep(0.5)
    os._exit(1)


def _end(process: "subprocess.Popen[bytes]", connection: Connection, owner: int) -> None:
    """Ask the child to close, and kill it if it has not within the timeout."""
    if os.getpid() != owner:  # a forked copy
        return
    try:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            connection.send_bytes(_CLOSE)
            process.wait(_CLOSE_SECONDS)
    finally:
        process.kill()
        process.wait()
        connection.close()
