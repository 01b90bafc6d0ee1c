"""Adaptive and global pools, whose windows are known only at run time.

sheets.py          the arrays, and the windows in them
small_windows.py   a thread for each output
teams.py           a team of threads for each output, for large windows and global pools
gradients.py
"""

from math import prod

from numbaconv.core import arrays
from numbaconv.core.indexing import pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Pass, Task
from numbaconv.core.window import AdaptiveWindow
from numbaconv.cuda.common import limits
from numbaconv.cuda.pooling.adaptive import gradients, small_windows, teams
from numbaconv.cuda.pooling.adaptive.sheets import Sheets
from numbaconv.cuda.runtime.launch import GpuLaunch


def launch_for(task: Task, multiprocessors: int) -> GpuLaunch:
    sheets, dtype = Sheets.of(task), arrays.sum_dtype(task.results[0].dtype)
    if task.pass_ not in (Pass.MAX, Pass.AVERAGE):
        return gradients.launch_for(sheets, dtype, task.pass_)
    if sheets.is_global or prod(sheets.largest_window) > small_windows.MOST_PIXELS:
        return teams.launch_for(sheets, dtype, task.pass_, multiprocessors)
    return small_windows.launch_for(sheets, dtype, task.pass_)


def rejection(problem: PoolProblem) -> str | None:
    depth, *axes = pool_axes(problem)
    if not all(isinstance(each, AdaptiveWindow) for each in problem.windows):
        return "it needs an adaptive or global pool"
    if depth.length > 1 or depth.outputs > 1:
        return "it needs one or two axes, unless the pool is global"
    if any(axis.outputs > axis.length for axis in axes):
        return "it needs no more outputs than pixels along each axis"
    if any(axis.outputs * axis.length > limits.MOST_ELEMENTS for axis in axes):
        return "an axis is too long for 32-bit indices"
    return None
