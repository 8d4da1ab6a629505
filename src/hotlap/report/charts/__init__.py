"""The charts, each laid out as shapes from a part of a result."""

from hotlap.report.charts.bars import phase_chart, share_change_chart, speedup_chart, waste_chart
from hotlap.report.charts.curves import (
    accuracy_chart,
    curve_chart,
    loss_curve,
    metric_curve,
    sweep_chart,
)
from hotlap.report.charts.layers import call_order_chart, flame_chart
from hotlap.report.charts.limits import memory_chart, roofline_chart

__all__ = [
    "accuracy_chart",
    "call_order_chart",
    "curve_chart",
    "flame_chart",
    "loss_curve",
    "memory_chart",
    "metric_curve",
    "phase_chart",
    "roofline_chart",
    "share_change_chart",
    "speedup_chart",
    "sweep_chart",
    "waste_chart",
]
