"""The measurements as Markdown."""

from statistics import geometric_mean, median

from recording import interval, knobs, mean, milliseconds, ratio, table
from rivals import ENGINES, TRAINING_BY_HAND

_TITLES = {"resnet20": "ResNet-20", "resnet18": "ResNet-18", "resnet50": "ResNet-50"}


def training(cases, peak):
    rows, gains, leads, margins = [], [], [], []
    for case in cases:
        loops = case["loops"]
        usual, ours = loops["usual"], loops["exact"]
        by_hand = _fastest(case, TRAINING_BY_HAND)
        gains += [ratio(usual, ours)[0]] if case["name"] in _TITLES else []
        leads.append(ratio(loops["autotune"], ours)[0])
        margins.append(ratio(loops[by_hand], ours)[0])
        rows.append(
            [
                _title(case),
                milliseconds(usual),
                f"{ratio(usual, loops['autotune'])[0]:.2f}×",
                f"{ratio(usual, loops[by_hand])[0]:.2f}× ({by_hand})",
                f"{ratio(usual, loops['baseline'])[0]:.2f}×",
                f"**{ratio(usual, ours)[0]:.2f}×**",
                interval(ratio(loops[by_hand], ours)),
                _share_of_peak(case, ours, peak),
                knobs(case["tuned"]["exact"]["recipe"]),
            ]
        )
    header = ["Model, batch", "Usual step", "pytorch-autotune", "Best by hand", "hotlap, untuned"]
    header += ["hotlap", "hotlap over by hand", "Of peak", "Recipe"]
    return table(header, rows) + (
        f"\nIn geometric mean, hotlap is {mean(gains)} as fast as the usual script on the "
        f"ResNets. On all models it is\n{mean(margins)} as fast as the best by hand, and "
        f"{mean(leads)} as fast as pytorch-autotune's pick.\n"
    )


def inference(cases, peak, run, suffix):
    rows, gains, leads = [], [], []
    for case in cases:
        loops = case["loops"]
        eager, ours = loops["eager"], loops[run]
        by_hand = _fastest(case, [engine + suffix for engine in ENGINES])
        gains += [ratio(eager, ours)[0]] if case["name"] in _TITLES else []
        leads.append(ratio(loops[by_hand], ours)[0])
        scores = [f"{each['accuracy']:.1%}" for each in (eager, loops[by_hand], ours)]
        rows.append(
            [
                _title(case),
                " / ".join(scores) if suffix else milliseconds(eager),
                f"{ratio(eager, loops[by_hand])[0]:.2f}× ({by_hand.removesuffix(suffix)})",
                f"**{ratio(eager, ours)[0]:.2f}×**",
                interval(ratio(loops[by_hand], ours)),
                _share_of_peak(case, ours, peak),
                knobs(case["tuned"][run]["recipe"]),
            ]
        )
    header = ["Model, batch", "Accuracy: eager / by hand / hotlap" if suffix else "Eager"]
    header += ["Best by hand", "hotlap", "hotlap over by hand", "Of peak", "Recipe"]
    return table(header, rows) + (
        f"\nIn geometric mean, hotlap is {mean(gains)} as fast as eager on the ResNets, "
        f"and {mean(leads)} as fast as the best\nengine by hand on all models.\n"
    )


def agreement(training_cases, inference_cases):
    runs = [(case, "training", "exact", "baseline") for case in training_cases]
    for case in inference_cases:
        runs += [(case, "fp32 inference", "exact", "eager"), (case, "int8 allowed", "any", "eager")]
    rows, overlapping = [], 0
    for case, job, run, baseline in runs:
        if said := case["tuned"][run]["reported"]:
            _, low, high = timed = ratio(case["loops"][baseline], case["loops"][run])
            if said["low"] <= high and low <= said["high"]:
                overlapping += 1
            else:
                reported = interval([said[key] for key in ("value", "low", "high")])
                rows.append([f"{_title(case)}, {job}", reported, interval(timed)])
    summary = (
        f"The interval that `tune` reported overlaps that of the plain loops in {overlapping} of "
        f"{overlapping + len(rows)} runs.\n"
    )
    header = ["Where it doesn't", "Reported", "In plain loops"]
    return summary + (f"\n{table(header, rows)}" if rows else "")


def _title(case):
    return f"{_TITLES.get(case['name'], 'ConvNeXt')}, {case['batch_size']}"


def _fastest(case, names):
    loops = case["loops"]
    return min(names, key=lambda name: geometric_mean(loops[name]["seconds"]))


def _share_of_peak(case, loop, peak):
    return f"{case['flops'] / median(loop['seconds']) / peak:.0%}"
