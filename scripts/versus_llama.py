"""Run `deltafin benchmark` and llama.cpp's `llama-bench` in turn on the same weights, and draw the results.

    python versus_llama.py NAME --llama-bench PATH --gguf FILE [--llama-flags FLAGS] -- --model FOLDER [FLAG]...
    python versus_llama.py

The first form measures a workload and records it under NAME in docs/versus-llama.json. Both forms redraw
docs/versus-llama.svg. Flags after `--` go to Deltafin. Both programs use one thread for each core.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from html import escape
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
PHASES = ("prompt", "decode")
Results = dict[str, dict[str, Any]]


def run(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def measure(args: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    threads, prompt, new = str(os.cpu_count()), str(args.prompt_tokens), str(args.max_new)
    builds = {"deltafin": args.deltafin} | ({"earlier": args.earlier} if args.earlier else {})
    ours = ["benchmark", "--json", "--repeats=1", "--threads", threads, *flags]
    ours += ["--prompt-tokens", prompt, "--max-new", new]
    peer = [*shlex.split(args.llama_bench), "-o", "json", "-r", "1", "-t", threads, "-m", args.gguf]
    peer += ["-p", prompt, "-n", new, *shlex.split(args.llama_flags)]
    runs: dict[str, list[float]] = {}
    for repeat in range(args.repeats):
        # The build that follows llama.cpp finds the machine's caches cold, so they take turns at that.
        order = sorted(builds, reverse=repeat % 2 == 1)
        figures = {who: run([builds[who], *ours])["arms"][0]["figures"] for who in order}
        print(json.dumps(figures), file=sys.stderr)
        for phase, theirs in zip(PHASES, run(peer), strict=True):
            key = f"{phase}_tokens_per_second"
            speeds = {who: own[key]["median"] for who, own in figures.items()}
            speeds |= {"bound": figures["deltafin"][key]["bound"], "llama.cpp": theirs["avg_ts"]}
            for who, speed in speeds.items():
                runs.setdefault(f"{phase} {who}", []).append(round(speed, 2))
    return runs


def draw(results: Results) -> str:
    """A pair of bars for each workload and phase, scaled to llama.cpp's speed."""
    rows = [
        (
            f"{name}: {phase}",
            statistics.median(runs[f"{phase} deltafin"]),
            statistics.median(runs[f"{phase} llama.cpp"]),
        )
        for name, runs in results.items()
        for phase in PHASES
    ]
    unit, height = 330 / max(1, *(ours / theirs for _, ours, theirs in rows)), 44 * len(rows) + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="760" height="{height}" fill="white"/>',
        '<text x="280" y="20">Tokens a second: <tspan fill="#1a63b8">Deltafin</tspan> and ',
        '<tspan fill="#666">llama.cpp</tspan></text>',
    ]
    for index, (label, ours, theirs) in enumerate(rows):
        top = 36 + 44 * index
        parts.append(f'<text x="270" y="{top + 21}" text-anchor="end">{escape(label)}</text>')
        bars = ((0, ours, "#1a63b8", f" ({ours / theirs:.2f}x)"), (17, theirs, "#999", ""))
        for down, speed, colour, ratio in bars:
            width = unit * speed / theirs
            parts.append(f'<rect x="280" y="{top + down}" width="{width:.0f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{286 + width:.0f}" y="{top + down + 12}">{speed:.3g}{ratio}</text>')
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?")
    parser.add_argument("--deltafin", default="deltafin")
    parser.add_argument("--earlier", help="an earlier build, to run in turn as well")
    parser.add_argument("--llama-bench", default="llama-bench", help="the command, which may start with a wrapper")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--gguf")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-new", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=4)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    record = DOCS / "versus-llama.json"
    results: Results = json.loads(record.read_text()) if record.exists() else {}
    if args.name:
        if not args.gguf:
            parser.error("--gguf is needed to measure")
        results[args.name] = measure(args, sys.argv[split + 1 :])
        lines = (f"  {json.dumps(name)}: {json.dumps(runs)}" for name, runs in results.items())
        record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if not results:
        parser.error("nothing has been measured yet")
    (DOCS / "versus-llama.svg").write_text(draw(results))


if __name__ == "__main__":
    main()
