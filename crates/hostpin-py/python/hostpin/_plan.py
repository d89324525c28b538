"""The planner's entry point."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ._native import Plan, parse_size, plan_file, plan_json


def plan(
    graph: Mapping[str, Any] | str | os.PathLike[str] | bytes,
    *,
    reorder: bool = False,
    reuse: bool = False,
    budget: int | str | None = None,
    bandwidth: float | None = None,
    compute_rate: float | None = None,
    memory_bandwidth: float | None = None,
) -> Plan:
    """Plans the device memory of a graph: a dictionary, a file's path, or JSON as bytes.

    The options are those of ``hostpin plan``. A budget that cannot be met raises
    ``PlanBudgetError``.
    """
    given = {
        "reorder": bool(reorder),
        "reuse": bool(reuse),
        "budget": None if budget is None else parse_size(budget),
        "bandwidth": bandwidth,
        "compute_rate": compute_rate,
        "memory_bandwidth": memory_bandwidth,
    }
    options = {key: value for key, value in given.items() if value is not None}
    if isinstance(graph, Mapping):
        graph = json.dumps(dict(graph)).encode()
    if isinstance(graph, bytes):
        return plan_json(graph, options)
    return plan_file(graph, options)
