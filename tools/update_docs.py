"""Rewrite the generated tables of the README, the docs and the fusion study from the recorded runs."""

import argparse
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from floorline.errors import InputError
from floorline.fusion.study import gates
from floorline.fusion.study.files import TIMING, read_folder
from floorline.hardware.datasheet import find_gpu
from floorline.io import files
from floorline.kernels import registry
from floorline.kernels.spec_types import Builtin
from floorline.report.bench import columns, markdown
from floorline.report.fusion import study
from floorline.report.text import counted, ratio
from floorline.results import shipped
from floorline.results.summary import Summary, by_device, summarise

STUDY = "studies/fusion-h100"
# The blocks that each page must have. Any block may stand in any of them.
REQUIRED = {
    "README.md": ("model-headline", "builtin-totals"),
    "docs/performance.md": ("setting", "scoreboard", "published", "h200"),
    "docs/limits.md": ("measured",),
    f"{STUDY}/README.md": ("study",),
}
DEFAULT_SHAPES = 3  # of a definition, in a run without --full
NO_MODELS = "No run of the model set is recorded."
# The README's rows and their models, in order. A key is a signature's label, or the op's name that starts it.
ROWS = {
    "attention": ("Attention over a prompt", "Llama, Qwen3.5, Gemma, gpt-oss, Phi-3, DeepSeek, Flux, Wan, SigLIP"),
    "gqa_prefill": ("Attention after a cached prefix", "Llama"),
    "gqa_decode, paged": ("Decode attention, bf16 cache", "Llama"),
    "gqa_decode": ("Decode attention, 8-bit cache", "Llama"),
    "gemm": ("Matrix multiplication", "Llama, Qwen3"),
    "rmsnorm": ("RMSNorm", "Qwen3, gpt-oss, DeepSeek-V3"),
    "moe": ("FP4 experts, whole layer", "gpt-oss, DeepSeek-V4.1"),
    "grouped_gemm_fp8_fp4": ("FP4 experts, one projection", "gpt-oss, DeepSeek-V4.1"),
    "gdn_prefill": ("Linear attention, prefill", "Qwen3.5"),
    "gdn_decode": ("Linear attention, decode", "Qwen3.5"),
    "qsa_index_topk": ("Sparse attention, choice of keys", "Qwen3.8"),
    "qsa_sparse_gqa_decode": ("Sparse attention, decode", "Qwen3.8"),
    "sparse_mla_prefill": ("Latent attention, prefill", "DeepSeek-V4.1"),
    "mixed_mla_decode, V4's cache": ("Latent attention, decode", "DeepSeek-V4"),
    "mixed_mla_decode": ("Latent attention, decode from FP4", "DeepSeek-V4.1"),
    "neighborhood_attention_3d": ("3D neighbourhood attention", "LTX-2.5"),
}

_OPENING = "<!-- generated:"
_BLOCK = re.compile(rf"{_OPENING} (\S+) -->(?:(?!{_OPENING}).)*?<!-- end -->", re.DOTALL)


def _refuse(warning: str) -> None:
    """Raise a reader's warning as an error, because a damaged record would silently change the published figures."""
    raise InputError(warning)


def _unrecorded_shapes(summaries: Sequence[Summary], suite: Sequence[Builtin], least: int | None = None) -> str:
    """Return a paragraph on the shapes of `suite` that the run lacks, so that a scoreboard cannot hide them.

    A definition with `least` recorded shapes is not named, and only counts towards the total.
    """
    recorded = {each.name: [shape.axes.items() for shape in each.shapes] for each in summaries}
    gaps, total, total_lacking = [], 0, 0
    for builtin in suite:
        shapes = {frozenset(axes.items()) for axes in builtin.workloads}
        lacking = sum(not any(shape <= axes for axes in recorded.get(builtin.name, ())) for shape in shapes)
        total, total_lacking = total + len(shapes), total_lacking + lacking
        if lacking and len(shapes) - lacking < (least or len(shapes)):
            gaps.append(f"{builtin.name} ({lacking} of {len(shapes)} shapes)")
    count = f"\n\nThe run has {total - total_lacking} of the set's {total} shapes." if total_lacking else ""
    return count + (f" Not recorded: {', '.join(gaps)}." if gaps else "")


def _pooled(name: str, summaries: Sequence[Summary]) -> Summary:
    shapes = [shape for each in summaries for shape in each.shapes]
    return Summary(name, summaries[0].solution, summaries[0].device, shapes)


def _pooled_by_title(summaries: Sequence[Summary], titles: Mapping[str, str], order: Iterable[str]) -> list[Summary]:
    """Pool the definitions that share a title. One that has no title keeps its name, and follows the others."""
    rows: dict[str, list[Summary]] = {title: [] for title in order}
    for each in summaries:
        rows.setdefault(titles.get(each.name, each.name), []).append(each)
    return [_pooled(title, members) for title, members in rows.items() if members]


def _label(definition: Builtin) -> str:
    return definition.signature.label or definition.signature.name


def row_title(definition: Builtin) -> str:
    label = _label(definition)
    row = ROWS.get(label) or ROWS.get(label.partition(",")[0])
    return row[0] if row else label


def _model_headline(summaries: Sequence[Summary]) -> str:
    titles, models = {each.name: row_title(each) for each in registry.models()}, dict(ROWS.values())
    return markdown.headline(_pooled_by_title(summaries, titles, models), models)


def _builtin_totals(summaries: Sequence[Summary]) -> str:
    """Give the whole set's tally, and then each op's."""
    whole, labels = _pooled("built-in", summaries), {each.name: _label(each) for each in registry.builtins()}
    tally = [f"{whole.standings[word]} {word}" for word in ("won", "tied", "lost")]
    tally += [f"**{count} {word}**" for word in ("failed", "skipped") if (count := whole.counts[word])]
    return (
        f"The kernels were tuned on a second set of shapes, the built-in set{columns.mark(whole)}.\n"
        f"Its tally is {', '.join(tally)}, and its worst speedup is {ratio(whole.worst_speedup)}.\n\n"
        + markdown.scoreboard(_pooled_by_title(summaries, labels, sorted(labels.values())))
    )


def _read_run(run: shipped.Run, gpu: str) -> list[Summary]:
    """Summarise a recorded run. The prose around the tables names `gpu`, so a run from any other is refused."""
    found = summarise((shipped.require_recorded if run == "builtin" else shipped.recorded)(_refuse, run))
    if others := [device for device in by_device(found) if find_gpu(device) is not find_gpu(gpu)]:
        raise InputError(f"the recorded run {run!r} must come from an {gpu} alone, but holds {', '.join(others)}")
    return found


def _coverage_item(summaries: Sequence[Summary]) -> str:
    shapes = counted(sum(len(each.shapes) for each in summaries), "shape")
    what = f"{shapes} of {counted(len(summaries), 'built-in definition')}"
    return f"- {markdown.escape(summaries[0].device)}: {what}"


def _h200_section(summaries: Sequence[Summary]) -> str:
    parts = [
        "## On an H200",
        "The default set: each definition's smallest, median and largest shape. No plan is tuned for this GPU.\n"
        "`floorline report --gpu H200` prints every shape.",
    ]
    return "\n\n".join([*parts, markdown.setting(summaries), markdown.scoreboard(summaries)])


def _triton_section(newest: Sequence[Summary], builtin: Sequence[Summary]) -> str:
    title = f"## Under Triton {shipped.NEWEST_TRITON}"
    method = "The default set on an H100. Each time is divided by that of the same shape in the run above."
    return "\n\n".join([title, method, markdown.time_ratios(newest, builtin)])


def _study_results(folder: Path) -> str:
    if not (folder / TIMING).exists():
        return "**The study has not been run.** There are no stored trials or counters, so nothing below is a finding."
    source = f"`floorline fusion study {STUDY}` prints this from the CSV files in this folder."
    return f"{source}\n\n{study.markdown(gates.Gates(read_folder(folder), gates.Limits()))}"


def blocks(root: Path) -> dict[str, str]:
    """Return each block's Markdown, by the name that its marker gives."""
    builtin, published = _read_run("builtin", "H100"), _read_run("published", "H100")
    h200, gaps = _read_run("h200", "H200"), _unrecorded_shapes(builtin, registry.builtins(), DEFAULT_SHAPES)
    models, newest = _read_run("models", "H100"), _read_run("newest-triton", "H100")
    model_gaps = _unrecorded_shapes(models, registry.models())
    model_scoreboard = f"{markdown.setting(models)}\n\n{markdown.scoreboard(models)}" if models else ""
    return {
        "model-headline": _model_headline(models) + model_gaps if models else NO_MODELS,
        "model-scoreboard": model_scoreboard + model_gaps if models else NO_MODELS,
        "newest-triton": _triton_section(newest, builtin) if newest else "",
        "builtin-totals": _builtin_totals(builtin) + gaps,
        "setting": markdown.setting(builtin),
        "scoreboard": markdown.scoreboard(builtin) + gaps,
        "published": markdown.scoreboard(published) if published else "No run of the published files is recorded.",
        "h200": _h200_section(h200) if h200 else "",
        "measured": "\n".join(_coverage_item(run) for run in (builtin, h200) if run),
        "study": _study_results(root / STUDY),
    }


def _fill_blocks(path: Path, text: str, made: Mapping[str, str], required: Sequence[str]) -> str:
    names = _BLOCK.findall(text)
    if len(names) != text.count(_OPENING):
        raise InputError(f"{path}: each `{_OPENING} NAME -->` needs its own `<!-- end -->`")
    for name in names:
        if name not in made:
            raise InputError(f"{path}: no block is named {name!r}; there are: {', '.join(made)}")
    for name in required:
        if name not in names:
            raise InputError(f"{path}: lacks `{_OPENING} {name} -->` and its `<!-- end -->`")
    filled = {name: "\n\n".join(filter(None, (f"{_OPENING} {name} -->", made[name], "<!-- end -->"))) for name in names}
    return _BLOCK.sub(lambda found: filled[found[1]], text)


def outdated(root: Path) -> dict[Path, str]:
    """Return the pages that disagree with the recorded runs, and what they should hold."""
    made, found = blocks(root), {}
    for name, required in REQUIRED.items():
        try:
            text = (path := root / name).read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}") from None
        if (filled := _fill_blocks(path, text, made, required)) != text:
            found[path] = filled
    return found


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(), help="the repository; by default this folder")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a file disagrees")
    options = parser.parse_args(arguments)
    try:
        changed = outdated(options.root)
        for path, text in changed.items():
            if not options.check:
                files.write(path, text)
            print(f"{path}: {'disagrees with the recorded run' if options.check else 'rewritten'}")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(options.check and bool(changed))


if __name__ == "__main__":
    sys.exit(main())
