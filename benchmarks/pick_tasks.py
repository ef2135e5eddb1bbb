"""The tasks of picks.py. Each is defined by its study under studies/pick/.

They were fixed before `pick` was tuned, and the unseen ones were not run during its development.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

STUDY_DIRECTORY = Path(__file__).parents[1] / "studies/pick"


@dataclass(frozen=True)
class PickTask:
    """`name` is the directory of the study that trains stock and the best known alternative."""

    name: str
    is_unseen: bool = False

    @property
    def directory(self):
        return STUDY_DIRECTORY / self.name

    @property
    def advice_directory(self):
        return self.directory / "advice"

    def read_study(self):
        return tomllib.loads((self.directory / "study.toml").read_text("utf-8"))

    def get_pick_arguments(self):
        """Return the keyword arguments of `pick` that describe the study's stock arm."""
        study = self.read_study()
        wrappers = [(entry["name"], entry["kwargs"]) for entry in study.get("wrappers", [])]
        return {
            "env": study["envs"][0],
            "algorithm": study["algorithm"],
            "steps": study["steps"],
            "wrappers": wrappers or None,
            "zoo": study.get("zoo", False),
        }


TASKS = [
    PickTask("hopper-ppo"),
    PickTask("swimmer-ppo"),
    PickTask("lunar-lander-ppo"),
    PickTask("cheetah-torques-ppo"),
    PickTask("cartpole-wide-ppo"),
    PickTask("hopper-wide-sac"),
    PickTask("bipedal-walker-ppo", is_unseen=True),
    PickTask("walker-joint-limits-ppo", is_unseen=True),
    PickTask("pusher-wide-sac", is_unseen=True),
]
