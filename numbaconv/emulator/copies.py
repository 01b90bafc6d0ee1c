"""`cp.async`: copies to shared memory that arrive as late as they may, at the wait for them."""

from typing import NamedTuple

import numpy as np

from numbaconv.emulator.lanes import Lanes, Mask
from numbaconv.emulator.memory import LaneAccess, Shared


class Copy(NamedTuple):
    region: Shared
    access: LaneAccess
    values: Lanes  # [value, lane]
    groups: Lanes  # how many groups each lane had committed before


class Copies:
    """The copies that a wave has started and not yet waited for."""

    def __init__(self, lanes: Lanes) -> None:
        self.first_lane, self.committed = lanes[0], np.zeros(len(lanes), np.int64)
        self.pending: list[Copy] = []

    def start(self, region: Shared, access: LaneAccess, values: Lanes) -> None:
        region.reserve(access, values.itemsize)
        groups = self.committed[access.lanes - self.first_lane]
        self.pending.append(Copy(region, access, values, groups))

    def commit(self, mask: Mask) -> None:
        self.committed += mask

    def wait(self, mask: Mask, allowed: int) -> None:
        """For these lanes, finish all groups but the last `allowed`."""
        copies, self.pending = self.pending, []
        for copy in copies:
            places = copy.access.lanes - self.first_lane
            is_due = mask[places] & (copy.groups < self.committed[places] - allowed)
            if is_due.any():
                due = _part(copy, is_due)
                due.region.store(due.access, due.values)
            if not is_due.all():
                self.pending.append(_part(copy, ~is_due))


def _part(copy: Copy, chosen: np.ndarray) -> Copy:
    whole = copy.access
    access = LaneAccess.of(whole.addresses[chosen], whole.lanes[chosen], whole.size)
    return Copy(copy.region, access, copy.values[:, chosen], copy.groups[chosen])
