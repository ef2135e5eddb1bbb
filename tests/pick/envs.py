"""Environments that workers import, without the slow imports of a test module."""

import os
import signal
import time

from tests.envs import TargetEnv

BLOCK_SECONDS = 120


class BlockingEnv(TargetEnv):
    """Writes its process id to `pid_path` and sleeps, in the method that `method` names."""

    def __init__(self, method, pid_path):
        super().__init__()
        self.method = method
        self.pid_path = pid_path
        self.block_in_method("__init__")

    def block_in_method(self, method):
        if method == self.method:
            self.pid_path.write_text(str(os.getpid()))
            time.sleep(BLOCK_SECONDS)

    def reset(self, **kwargs):
        self.block_in_method("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.block_in_method("step")
        return super().step(action)


def reinstall_signal_handler():
    """Raise a `ValueError` outside the main thread, and otherwise change nothing."""
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


class MainThreadEnv(TargetEnv):
    """Can be created and stepped only in the main thread."""

    def __init__(self):
        super().__init__()
        reinstall_signal_handler()
        # A function attribute makes the copy check step an instance.
        self.on_step = reinstall_signal_handler

    def step(self, action):
        self.on_step()
        return super().step(action)
