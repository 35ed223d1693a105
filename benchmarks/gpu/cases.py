"""The cases that are timed, by group, each with the most telling first."""

import dataclasses

import torch

from scanfuse.measure.bench.cases import Case, standard_cases


def _group(case: Case) -> str:
    if case.op == "scan" and case.note == "N=16 MambaSR":
        return "scan"
    if case.op == "c2ssm" and case.shape[2] > 2000:
        return "frame"
    if case.autocast:
        return "autocast"
    return "scans" if case.states else "models" if case.op in ("c2ssm", "mambasr") else "layers"


def groups(device: torch.device) -> dict[str, list[Case]]:
    """On a CPU, where this is only rehearsed, the maps are small."""
    plain = standard_cases(device, small=device.type == "cpu")
    mixed = [dataclasses.replace(case, autocast=torch.bfloat16) for case in plain]
    found: dict[str, list[Case]] = {"scan": [], "frame": []}
    for case in (*plain, *sorted(mixed, key=lambda case: case.op not in ("c2ssm", "mambasr"))):
        found.setdefault(_group(case), []).append(case)
    return found
