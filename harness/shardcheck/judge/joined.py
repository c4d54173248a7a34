"""The check `joined-batch` for a script."""

from collections.abc import Iterator

from shardcheck.data.joined import JoinedCompared, NotJoined
from shardcheck.judge.cause import Symptom


def one_process(found: JoinedCompared | NotJoined) -> Iterator[Symptom] | None:
    if isinstance(found, NotJoined):
        return None
    difference = found.difference
    if difference.is_noise:
        return iter(())
    detail = f"The difference is {difference.distance:.1e} in a norm of {difference.size:.1e}."
    if difference.residual <= difference.tolerance * abs(difference.ratio):
        detail = f"The ranks' gradient is {difference.ratio:.3g} times that of one process."
    symptom = Symptom(
        "joined-batch",
        f"The gradient differs from that of one process on the joined batch\n{detail}",
        parameters=found.parameters,
        step=1,
    )
    return iter([symptom])
