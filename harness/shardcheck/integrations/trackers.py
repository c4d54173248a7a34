"""Experiment trackers that a script may call, and that do nothing in a check."""

from shardcheck.data.libraries import Library, register

for _name in ("aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "swanlab", "trackio"):
    register(Library(_name, is_inert=True))
