"""Results as one HTML page that needs nothing else."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from floorline.errors import InputError
from floorline.report.bench import columns, notes
from floorline.report.bench.plots import roofline, variants_chart
from floorline.report.templating import render
from floorline.results.record import REFERENCE
from floorline.results.summary import Summary, by_device, geometric_mean, is_loss, rank_headroom

MAX_SHAPES = 10_000  # about 10 MB, which a browser still sorts and filters without a long wait


def _device(summaries: Sequence[Summary], anchors: dict[int, str]) -> dict[str, Any]:
    scored = [each for each in summaries if each.speedup]
    against_tuned = [each for each in scored if each.has_tuned_peer]  # the rest would flatter the mean
    only_reference = {each.peer for each in scored} == {REFERENCE}
    return {
        "name": summaries[0].device,
        "summaries": summaries,
        "counts": sum((each.counts for each in summaries), Counter[str]()),
        "standings": sum((each.standings for each in summaries), Counter[str]()),
        "speedup": geometric_mean(each.speedup for each in against_tuned or scored),
        "speedup_over": "tuned peers" if against_tuned else "the reference" if only_reference else "the peer",
        "left_out": [each.name for each in scored if against_tuned and not each.has_tuned_peer],
        "floor_fraction": geometric_mean(each.floor_fraction for each in summaries),
        "shapes": sum(len(each.shapes) for each in summaries),
        "roofline": roofline({anchors[id(each)]: each for each in summaries}),
        "headroom": rank_headroom(summaries),
        "setting": notes.setting(summaries),
    }


def page(summaries: Sequence[Summary]) -> str:
    if (shapes := sum(len(each.shapes) for each in summaries)) > MAX_SHAPES:
        raise InputError(
            f"a page holds up to {MAX_SHAPES:,} shapes, and these results have {shapes:,}; use -k or --csv"
        )
    anchors = {id(each): f"d{i}" for i, each in enumerate(summaries)}  # numbers, since names can hold anything
    return render(
        "results.html",
        devices=[_device(here, anchors) for here in by_device(summaries).values()],
        anchor=lambda summary: anchors[id(summary)],
        several_solutions=len({each.solution for each in summaries}) > 1,
        variants_chart=variants_chart,
        notes=notes,
        columns=columns,
        is_loss=is_loss,
        log2=math.log2,
        log1p=math.log1p,
    )
