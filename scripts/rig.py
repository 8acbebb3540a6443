"""Time the full-shape K3 on imitated drives, as owners' machines would run it. For a GPU machine with 128 GiB.

    python rig.py DELTAFIN [RIG]...

The weights are random. The routers are scaled so that the use of experts is as uneven as K3's: the most used 32 of a
layer take about half of all choices, and 270 rows reach about 560 of its 896 experts. fast_drives.c stands in for the
drives. All experts have the same bytes, so a read that it doesn't copy still leaves the true logits, and each is held
to its checksum. Rigs with the same prompt must give the same digest; the exit status is 1 if not, or if one fails.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

REPO = Path(__file__).resolve().parent.parent
LAYERS, EXPERTS, PER_ROW, HIDDEN = 93, 896, 16, 7168
# The share of all choices that go to a layer's N most used experts.
SHARES = {0: 0, 10: 0.28, 16: 0.41, 32: 0.54, 64: 0.64, 160: 0.78, 300: 0.9, 500: 0.972, 700: 0.996, 896: 1}
# Of a memory budget, in GiB, what doesn't shrink with the layers.
FIXED_GIB = 6


@dataclass(frozen=True)
class Machine:
    drives: tuple[float, ...]  # GB/s
    card: int  # GiB
    host: int
    flags: str = ""


@dataclass(frozen=True)
class Rig:
    machine: Machine
    prompt: int
    new: int
    flags: str = ""


# A card of 96 GB beside 64 GB.
WORKSTATION = Machine((9, 9, 9, 9), 94, 56)
GAMING_PC = Machine((14, 7), 22, 88)
RIGS = {
    "workstation": Rig(WORKSTATION, 512, 32),
    "workstation-long": Rig(WORKSTATION, 6769, 2),
    # No drafter fills a block from noise, so a prompt's chunks stand in for verify blocks.
    "workstation-8": Rig(WORKSTATION, 64, 1, "--prefill-chunk=8 --state-memory=0"),
    "workstation-64": Rig(WORKSTATION, 192, 1, "--prefill-chunk=64 --state-memory=0"),
    "array": Rig(Machine((36,), 94, 56, "--expert-cache=0"), 1, 12),
    "gaming-pc": Rig(GAMING_PC, 512, 32),
    "gaming-pc-long": Rig(GAMING_PC, 6769, 2),
    "cpu": Rig(Machine((14, 7, 7), 0, 98, "--context=4096"), 1, 12),
}


def uneven_router() -> NDArray[np.uint16]:
    """BF16. A row's length sets how often its logit passes 2, which about sixteen of them do."""
    rng = np.random.default_rng(0)
    chances = PER_ROW * np.diff(np.interp(np.arange(EXPERTS + 1), list(SHARES), list(SHARES.values())))
    lengths = rng.permutation([2 / NormalDist().inv_cdf(1 - chance) for chance in chances])
    rows = rng.standard_normal((EXPERTS, HIDDEN)) * lengths[:, None] / HIDDEN**0.5
    return (rows.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.flags: list[str] = args.flags.split()
        self.deltafin: str = args.deltafin
        self.layers: int = args.layers
        self.device: str = args.device
        self.most_card: int = args.card
        self.drive_factor: float = args.drive_factor
        self.base: Path = args.scratch / f"rig-{self.layers}"
        self.model = self.base / "model"
        self.drives = [self.model / "k3-experts", *(self.base / f"drive-{index}" for index in (1, 2, 3))]
        self.expert = self.drives[0] / "L1-E0.bin"

    def prepare(self) -> None:
        if self.base.exists():
            return
        script = [sys.executable, str(REPO / "reference/make_full_shape.py"), str(self.model)]
        subprocess.run([*script, "--same-experts", f"--layers={self.layers}"], check=True)
        # All layers' routers are links to one file.
        router = next(self.model.glob("k3-resident/tensors/*block_sparse_moe.gate.weight"))
        router.write_bytes(uneven_router().tobytes())
        for drive in self.drives[1:]:
            subprocess.run(["cp", "-al", self.drives[0], drive], check=True)
        self.record_checksums()
        source = REPO / "scripts/fast_drives.c"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", self.base / "fast_drives.so"], check=True)

    def record_checksums(self) -> None:
        """`place` writes the file's heading first, and is stopped before it has read the whole trunk."""
        empty = self.base / "empty"
        written = empty / ".deltafin/checksums"
        flags = [f"--model={self.model}", f"--model-root={empty}-root", f"--drive={empty}", "--budget=0"]
        command = [self.deltafin, "place", *flags, *2 * ["--drive-speed=1"]]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as place:
            while not written.exists() and place.poll() is None:
                time.sleep(0.05)
            place.kill()
        crc = zlib.crc32(self.expert.read_bytes())
        lines = [written.read_text().splitlines()[0], *(f"{name} {crc:08x} ." for name in os.listdir(self.drives[0]))]
        for drive in [self.model, *self.drives[1:]]:
            (drive / ".deltafin").mkdir()
            (drive / ".deltafin/checksums").write_text("\n".join(lines if drive == self.model else lines[:1]))

    def machine_flags(self, machine: Machine) -> list[str]:
        def budget(gib: int) -> int:
            return int(1024 * (FIXED_GIB + (gib - FIXED_GIB) * self.layers / LAYERS))

        card = min(machine.card, self.most_card)
        host = machine.host + machine.card - card
        processor = ["--device=cpu", *(["--subnormals=flush"] if self.device == "vulkan" else [])]
        device = [f"--device={self.device}", f"--gpu-memory={budget(card)}M"] if card else processor
        flags = [f"--model={self.model}", f"--model-root={self.base}/root", "--state-disk=0", *device]
        return [*flags, f"--memory={budget(host)}M", *machine.flags.split(), *self.flags]

    def run(self, name: str) -> dict[str, Any] | None:
        rig = RIGS[name]
        speeds = [self.drive_factor * speed for speed in rig.machine.drives]
        env = {
            "LD_PRELOAD": str(self.base / "fast_drives.so"),
            "FAST_DRIVES": ",".join(f"{drive}={speed}" for drive, speed in zip(self.drives, speeds, strict=False)),
            "FAST_DRIVES_EXPERT": str(self.expert),
        }
        ids = ",".join(str(1000 + 97 * at % 150000) for at in range(rig.prompt))
        command = [self.deltafin, "run", "--json", "--ignore-eos", f"--max-new={rig.new}", f"--prompt-ids={ids}"]
        command += [*self.machine_flags(rig.machine), *rig.flags.split(), "--drafter=off"]
        command += [f"--drive={drive}" for drive in self.drives[1 : len(speeds)]]
        start = time.time()
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, errors="replace")
        print(f"== {name}: {done.stderr.strip()[-600:]}", flush=True)
        if done.returncode:
            return None
        report: dict[str, Any] = json.loads(done.stdout)
        working = report["stats"]["prefill"]["seconds"] + report["stats"]["decode"]["seconds"]
        print(f"starting and stopping: {time.time() - start - working:.1f} s")
        return report

    def predict(self, name: str) -> None:
        rig = RIGS[name]
        drives = [f"--drive-speed={speed}" for speed in rig.machine.drives]
        flags = [*self.machine_flags(rig.machine), *rig.flags.split(), *drives, "--drafter=off"]
        flags.append(f"--prompt-tokens={rig.prompt}")
        plan = json.loads(subprocess.check_output([self.deltafin, "plan", "--json", *flags]))
        print(f"plan: {plan['forecast']} at {plan['speeds']}", flush=True)


def show(rig: Rig, report: dict[str, Any]) -> None:
    for phase, tokens in (("prefill", rig.prompt), ("decode", rig.new - 1)):
        figures = report["stats"][phase]
        if not tokens:
            continue
        seconds = figures["seconds"]
        share = figures["bytes_read"] / seconds / 1e9 / sum(rig.machine.drives)
        stages = {stage: round(spent, 2) for stage, spent in figures["stages"].items()}
        print(
            f"{phase}: {seconds:.1f} s, {tokens / seconds:.2f} tokens/s, {figures['passes']} passes, "
            f"{figures['expert_reads']} reads for {figures['experts_needed']} experts, "
            f"{figures['bytes_read'] / 1e9:.0f} GB, {share:.0%} of the drives; {stages}"
        )
    print(f"digest {report['logits_digest'][:16]}, {len(set(report['ids']))} distinct tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("deltafin", help="the program")
    parser.add_argument("rigs", nargs="*", metavar="rig", help=f"of {', '.join(RIGS)}; by default all")
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"), help="a tmpfs with 10 GB to spare")
    parser.add_argument("--layers", type=int, default=LAYERS, help="fewer, and memory in proportion, for a quick look")
    parser.add_argument("--device", choices=["cuda", "vulkan"], default="cuda")
    parser.add_argument("--card", type=int, default=94, help="GiB; 76 for an 80 GB card. The host gets what it lacks")
    parser.add_argument("--drive-factor", type=float, default=1, help="100 shows what the rest of the machine allows")
    parser.add_argument("--flags", default="", help="for the program, as in --flags='--threads 8'")
    parser.add_argument("--plan", action="store_true", help="also print what `deltafin plan` predicts")
    args = parser.parse_intermixed_args()
    if unknown := set(args.rigs) - set(RIGS):
        parser.error(f"unknown rig {unknown.pop()!r}")
    bench = Bench(args)
    bench.prepare()
    digests: dict[tuple[int, int], str] = {}
    passed = True
    for name in args.rigs or RIGS:
        rig, report = RIGS[name], bench.run(name)
        if report:
            show(rig, report)
        if args.plan:
            bench.predict(name)
        if not report or digests.setdefault((rig.prompt, rig.new), report["logits_digest"]) != report["logits_digest"]:
            print(f"FAILED: {name} gave no digest, or another than an earlier rig", flush=True)
            passed = False
    sys.exit(not passed)


if __name__ == "__main__":
    main()
