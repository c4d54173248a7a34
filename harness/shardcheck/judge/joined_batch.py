"""The opt-in `joined-batch` check: do the ranks together get the gradient of one large batch?"""

import math
from collections.abc import Iterator

from shardcheck.judge.cause import Symptom
from shardcheck.judge.endings import failures
from shardcheck.judge.evidence import Evidence


def joined_batch(joined: Evidence) -> Iterator[Symptom]:
    yield from failures(joined.leader, "joined-batch")
    gradients = [each for each in joined.all_comparisons if each.point == "step"]
    differences = gradients[0].differences if gradients else {}
    # A larger batch is summed in another order, so single tensors may exceed their tolerance.
    # The norm over the whole model is judged instead.
    distance = math.hypot(*(each.distance for each in differences.values()))
    tolerance = math.hypot(*(each.tolerance for each in differences.values()))
    size = math.hypot(*(each.size for each in differences.values()))
    if not distance <= tolerance:  # NaN fails too.
        yield Symptom(
            "joined-batch",
            "The gradient differs from that of one process on the joined batch\n"
            f"The difference is {distance:.1e} in a norm of {size:.1e}.",
            "make the mean of the ranks' losses equal the loss of the whole batch.",
            parameters=tuple(name for name, each in differences.items() if not each.is_noise),
            step=1,
        )
