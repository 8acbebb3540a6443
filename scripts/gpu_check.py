"""Hold an NVIDIA GPU to the CPU's bits, and measure it against its targets.

    python gpu_check.py SCRATCH [STEP]... [--device vulkan]

The steps are kernels, digests, sharing, slice and dispatching, and for CUDA also cards, sanitizer, crowding and
full-shape; by default all run. They need numpy, PyTorch, compute-sanitizer, NVRTC on the library path and 30 GB in
SCRATCH. full-shape also needs 25 GB in /dev/shm, and judges its targets only on a card that holds K3's trunk.
The exit status is 1 if a check fails or a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

REPO = Path(__file__).resolve().parent.parent
CARGO = "cargo {} --quiet --release --locked --manifest-path " + shlex.quote(str(REPO / "Cargo.toml"))
ODD_GEOMETRIES = [
    "--layers MK --block 1 --hidden 33 --kda-heads 1 --kda-dim 5 --conv 2 --top-k 2 --shared 1",
    "--layers KMMKM --hidden 130 --kda-dim 128 --kv-rank 17 --nope 3 --v-dim 31 --experts 70 --top-k 17",
    "--layers KKMK --hidden 288 --dense 320 --mla-heads 9 --latent 288 --inter 160 --experts 9 --top-k 8",
]
MINI_CHAT = ["--model", "k3-mini", "--chat", "--prompt", "Write a Python function to reverse a string."]
ASSUMED = ["--drive-speed=1", "--memory-speed=1", "--gflops=1"]
Flags = Sequence[str]


def noise(tokens: int) -> list[str]:
    return ["--prompt-ids", ",".join(str(33 + (at * at + at // 40) % 90) for at in range(tokens)), "--ignore-eos"]


class Check:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.scratch: Path = args.scratch
        self.passed = True
        self.is_cuda = args.device == "cuda"
        self.card = f"--device={args.device}"
        self.cpu = ["--device=cpu", f"--subnormals={'keep' if self.is_cuda else 'flush'}"]

    def judge(self, holds: bool, text: str) -> None:
        print("ok    " if holds else "FAILED", text, flush=True)
        self.passed &= holds

    def deltafin(self, command: str, flags: Flags, wrapper: Flags = ()) -> Any:
        common = ["--json", "--model-root", str(self.scratch / "root"), "--state-disk=0"]
        flags = [*(flag for flag in common if flag.split("=")[0] not in flags), *flags]
        done = subprocess.run([*wrapper, *shlex.split(self.args.deltafin), command, *flags], capture_output=True)
        if done.returncode:
            self.judge(False, f"{shlex.join(flags):.300}: {done.stderr.decode()[-1500:]}{done.stdout.decode()[:1500]}")
            return None
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith(b"{")))

    def make(self, name: str, script: str, flags: str = "") -> str:
        folder = self.scratch / name
        if not folder.exists():
            command = [sys.executable, str(REPO / "reference" / script), str(folder), *flags.split()]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return str(folder)

    def same_bits(self, name: str, common: Flags, settings: Flags = (), shares: Sequence[float] = ()) -> None:
        """Also with the least GPU memory that works, plus each of these shares of the weights."""
        model = common[:2]
        plan = self.deltafin("plan", [*model, self.card, *ASSUMED])
        budgets = [f"--gpu-memory={int(plan['gpu_memory']['floor'] + share * plan['disk'])}" for share in shares]
        arms = [" ".join([*self.cpu, "--drafter=off"])]
        arms += [arm if "--device" in arm else f"{self.card} {arm}" for arm in ["", *settings, *budgets]]
        with ThreadPoolExecutor(4) as pool:
            cpu, *others = pool.map(lambda arm: self.deltafin("run", [*common, "--threads=4", *arm.split()]), arms)
        for arm, run in zip(arms[1:], others, strict=True):
            if cpu and run:
                holds = run["logits_digest"] == cpu["logits_digest"] and run["stats"]["device"] == self.args.device
                holds &= "--draft-width" not in arm or run["stats"]["drafted"] > 0
                self.judge(holds, f"{name} {arm}: {run['logits_digest'][:12]}")

    def kernels(self) -> None:
        switch = "DELTAFIN_TEST_GPU" if self.is_cuda else "DELTAFIN_TEST_PORTABLE"
        tests = subprocess.run(shlex.split(self.args.kernel_tests), env={**os.environ, switch: "1"})
        self.judge(tests.returncode == 0, "each operation gives the scalar code's bits")
        bench = [*shlex.split(self.args.kernel_bench), *([] if self.is_cuda else ["portable"])]
        self.judge(subprocess.run(bench).returncode == 0, "the products' targets")
        if self.is_cuda:
            time_pytorch()

    def digests(self) -> None:
        settings = ["--prefill-chunk=19", "--expert-cache=0", "--drafter=lookup --draft-width=9"]
        short = [*noise(270), "--max-new=40"]
        self.same_bits("k3-tiny", ["--model", str(REPO / "fixtures/k3-tiny"), *short], settings, [0, 0.5, 3])
        self.same_bits("k31-tiny", ["--model", str(REPO / "fixtures/k31-tiny"), *short], settings, [0, 3])
        image = ["--image", str(REPO / "fixtures/vision-images/plain.png"), "--prompt=What is it?", "--max-new=8"]
        self.same_bits("an image", ["--model", str(REPO / "fixtures/vision-tiny"), *image], settings[:1], [3])
        for seed, geometry in enumerate(ODD_GEOMETRIES):
            model = self.make(f"odd-{seed}", "make_k3.py", f"--seed {seed} {geometry}")
            self.same_bits(f"geometry {seed}", ["--model", model, *short], settings[:1], [0])
        drafters = [f"--drafter={drafter} --draft-width=5" for drafter in ("lookup", "dspark", "text")]
        self.same_bits("k3-mini", MINI_CHAT, drafters, [0.6, 1.5, 4])
        self.same_bits("k3-mini, int8", [*MINI_CHAT, "--spine=int8"])
        for first, second in [(self.cpu, [self.card]), ([self.card], self.cpu)]:
            flags = [*MINI_CHAT[:-1], f"{first}: {MINI_CHAT[-1] * 60}", "--state-disk", "1G"]
            cold, warm = (self.deltafin("run", [*flags, *device]) for device in (first, second))
            holds = warm["stats"]["cached_tokens"] > 0 and warm["logits_digest"] == cold["logits_digest"]
            self.judge(holds, f"a prefix saved with {first[0]} resumes with {second[0]}")

    def sharing(self) -> None:
        """A long prompt crosses the smallest card in one pass, and requests share passes with the CPU's answers."""
        flags = ["--model", "k3-mini", *noise(3000), "--max-new=8", "--drafter=dspark"]
        plan = self.deltafin("plan", [*flags[:2], "--context=3100", self.card, *ASSUMED])
        smallest = ["--context=3100", f"--gpu-memory={plan['gpu_memory']['floor']}"]
        cpu = self.deltafin("run", [*flags, *self.cpu])
        for arm in ([], smallest):
            if run := self.deltafin("run", [*flags, self.card, *arm]):
                holds = run["logits_digest"] == cpu["logits_digest"] and run["stats"]["prefill"]["passes"] == 1
                self.judge(holds, f"3,000 tokens in {run['stats']['prefill']['passes']} passes {arm}")

        bodies = [
            {"prompt": "x = 1\n" * 7 * at + f"def f{at}(", "max_tokens": 30, "logprobs": 1, "echo": at % 3 == 0}
            for at in range(24)
        ]
        lines = [{"custom_id": str(index), "url": "/v1/completions", "body": body} for index, body in enumerate(bodies)]
        requests = self.scratch / "requests.jsonl"
        requests.write_text("".join(json.dumps(line) + "\n" for line in lines))

        def answers(flags: Flags) -> dict[str, Any]:
            with tempfile.TemporaryDirectory(dir=self.scratch) as root:
                batch = ["batch", str(requests), f"--output={root}/out", "--model=k3-mini", f"--model-root={root}"]
                subprocess.run([*shlex.split(self.args.deltafin), *batch, *flags], check=True, capture_output=True)
                results = map(json.loads, Path(root, "out").read_text().splitlines())
                return {result["custom_id"]: result["response"]["body"]["choices"] for result in results}

        alone = answers([*self.cpu, "--parallel=1", "--drafter=off", "--threads=4"])
        for arm in (["--draft-width=3"], [*smallest, "--parallel=24"]):
            self.judge(answers([self.card, *arm]) == alone, f"24 requests at once {arm}")

    def cards(self) -> None:
        """One card that is opened twice stands in for two, which says nothing of speed."""
        geometry = "--layers KMKM --hidden 512 --latent 1024 --inter 1024 --experts 24 --top-k 6"
        wide = self.make("wide", "make_k3.py", geometry)
        arms = [f"--device=cuda:0,0 {arm}" for arm in ("", "--expert-cache=0", "--drafter=lookup --draft-width=5")]
        self.same_bits("two cards", ["--model", wide, *noise(2200), "--max-new=20"], ["--expert-cache=0", *arms], [0.2])

    def sanitizer(self) -> None:
        wide = ["--model", self.make("odd-1", "make_k3.py", f"--seed 1 {ODD_GEOMETRIES[1]}"), *noise(270)]
        tiled = ["--model", "k3-mini", *noise(2200)]
        true_width = ["--model", self.make("slice", "make_slice.py", "--experts 64"), *noise(50), "--gpu-memory=6G"]
        runs = [("memcheck", [*MINI_CHAT, "--draft-width=3"]), ("memcheck", wide), ("memcheck", true_width)]
        runs += [("memcheck", tiled)]
        runs += [("racecheck", [*wide[:2], *noise(50)]), ("synccheck", wide), ("initcheck", wide)]

        def sanitize(tool: str, flags: Flags) -> None:
            wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--target-processes", "all"]
            if self.deltafin("run", [*flags, "--max-new=4", "--device=cuda", "--threads=2"], wrapper):
                self.judge(True, f"{tool} finds nothing in {Path(flags[1]).name}")

        with ThreadPoolExecutor() as pool:
            list(pool.map(sanitize, *zip(*runs, strict=True)))

    def slice(self) -> None:
        model = ["--model", self.make("slice", "make_slice.py", "--experts 64")]
        common = [*model, *noise(70), "--max-new=8", "--context=2048"]
        self.same_bits("the slice", common, ["--gpu-memory=3G --memory=6G"], [0.3, 0.7])
        if report := self.deltafin("benchmark", [*model, self.card, "--max-new=128"]):
            figures = report["arms"][0]["figures"]
            decode, prompt = figures["decode_tokens_per_second"], figures["prompt_tokens_per_second"]["median"]
            slower = decode["bound"] / decode["median"]
            text = f"the slice: {decode['median']:.1f} tokens/s, {slower:.2f}x its floor; prompt {prompt:.0f}"
            if self.is_cuda:
                self.judge(slower <= 2, text)
            else:
                print(text)

    def dispatching(self) -> None:
        """K3's layers and choices at widths that take no time, so that a token is all dispatches and waits."""
        model = self.make("narrow", "make_k3.py", f"--layers {23 * 'KKKM'}M --block 12 --experts 24 --top-k 16")
        flags = ["--model", model, *noise(8), "--max-new=40", "--drafter=off", self.card]
        if run := self.deltafin("run", flags):
            seconds = run["stats"]["decode"]["seconds"] / run["stats"]["decode"]["passes"]
            self.judge(seconds < 0.1, f"dispatching takes at most {seconds:.3f} s a token")

    def crowding(self) -> None:
        """Another program takes the card's free memory from under a server, and gives it back."""
        import torch

        model = ["--model", self.make("slice", "make_slice.py", "--experts 64"), f"--model-root={self.scratch}/root"]
        command = [*shlex.split(self.args.deltafin), "serve", "--port=0", "--device=cuda", "--response-memo-entries=0"]
        with subprocess.Popen([*command, *model, "--state-disk=0"], stderr=subprocess.PIPE, text=True) as server:
            url = next(line for line in server.stderr or [] if line.startswith("listening")).split()[-1]

            def ask() -> Any:
                body = json.dumps({"prompt": list(range(700)), "max_tokens": 4, "logprobs": 1}).encode()
                try:
                    return json.load(urllib.request.urlopen(f"{url}/v1/completions", body))
                except urllib.error.HTTPError as error:
                    return json.load(error)

            taken = torch.empty(torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.uint8, device="cuda")
            crowded = ask()
            del taken
            torch.cuda.empty_cache()
            cold, warm = ask(), ask()
            server.terminate()
        self.judge("out of memory" in crowded.get("error", {}).get("message", ""), f"crowded out: {crowded}")
        expected = self.deltafin(
            "run", [*model[:2], "--device=cpu", "--max-new=4", "--prompt-ids", str(list(range(700)))[1:-1]]
        )
        holds = all(reply["choices"][0]["logprobs"]["token_logprobs"] == expected["logprobs"] for reply in (cold, warm))
        self.judge(
            holds and warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 600, "the next requests are right"
        )

    def full_shape(self) -> None:
        """The trunk is only loaded, so it is always on tmpfs."""
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as shared,
            tempfile.TemporaryDirectory(dir=self.scratch) as disk,
        ):
            in_memory, on_disk = Path(self.make(f"{shared}/model", "make_full_shape.py")), Path(disk)
            for name in ("k3-meta", "k3-resident"):
                (on_disk / name).symlink_to(in_memory / name)
            subprocess.run(["cp", "--archive", in_memory / "k3-experts", on_disk], check=True)
            arms = [("tmpfs", in_memory, []), ("tmpfs, 24G", in_memory, ["--gpu-memory=24G"]), ("disk", on_disk, [])]
            for name, folder, flags in arms:
                common = ["--model", str(folder), "--device=cuda", "--context=2048", "--expert-cache=0"]
                self.time_full_shape(name, [*common, *flags])

    def time_full_shape(self, name: str, flags: Flags) -> None:
        """A prompt from a disk would take many minutes, so only the first arm reads one."""
        is_first, start = name == "tmpfs", time.time()
        prompt = ["--prompt-ids", ",".join(str(1000 + 97 * at) for at in range(512 if is_first else 1))]
        run = self.deltafin("run", [*flags, *prompt, "--max-new=4", "--ignore-eos", "--drafter=off"])
        if not run:
            return
        prefill, decode = run["stats"]["prefill"], run["stats"]["decode"]
        outside = [(phase["seconds"] - phase["reading_seconds"]) / phase["passes"] for phase in (prefill, decode)]
        speed = decode["passes"] / decode["seconds"]
        print(f"full shape, {name}: {speed:.3f} tokens/s ({time.time() - start:.0f} s in all)")
        print(json.dumps({"prefill": prefill, "decode": decode, "digest": run["logits_digest"][:12]}), flush=True)
        plan = self.deltafin("plan", [*flags, *ASSUMED])["memory"]
        if is_first and plan["trunk_resident"] + plan["trunk_streamed"] == 0:
            self.judge(outside[0] < 15, f"outside reads, a 512-token prompt takes {outside[0]:.1f} s")
            self.judge(outside[1] < 0.15, f"outside reads, a token takes {outside[1]:.3f} s")


def time_pytorch() -> None:
    """The products of the kernels' benchmark. Its BF16 ones use tensor cores, and round as they like."""
    import torch

    for dtype in (torch.float32, torch.bfloat16):
        copies = [torch.randn(12288, 7168, device="cuda", dtype=dtype) for _ in range(8)]
        for rows in (1, 8, 512):
            x, times = torch.randn(rows, 7168, device="cuda", dtype=dtype), []
            for _ in range(9):
                start = time.perf_counter()
                for weights in 2 * copies:
                    torch.nn.functional.linear(x, weights)
                torch.cuda.synchronize()
                times.append((time.perf_counter() - start) / 16)
            print(f"PyTorch, {dtype}, {rows} rows: {1e6 * sorted(times)[4]:.1f} µs", flush=True)
    del copies
    torch.cuda.empty_cache()


STEPS: dict[str, Callable[[Check], None]] = {
    "kernels": Check.kernels,
    "digests": Check.digests,
    "sharing": Check.sharing,
    "slice": Check.slice,
    "dispatching": Check.dispatching,
}
CUDA_STEPS: dict[str, Callable[[Check], None]] = {
    "cards": Check.cards,
    "sanitizer": Check.sanitizer,
    "crowding": Check.crowding,
    "full-shape": Check.full_shape,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder for test models, which are kept for the next run")
    parser.add_argument("steps", nargs="*", metavar="step")
    parser.add_argument("--device", choices=["cuda", "vulkan"], default="cuda")
    parser.add_argument("--deltafin", default=CARGO.format("run") + " --", help="the command, if built elsewhere")
    parser.add_argument("--kernel-tests", default=CARGO.format("test") + " -p deltafin-kernels", help="likewise")
    parser.add_argument("--kernel-bench", default=CARGO.format("bench").replace("--release", "--bench gpu") + " --")
    args = parser.parse_intermixed_args()
    steps = STEPS | (CUDA_STEPS if args.device == "cuda" else {})
    if unknown := set(args.steps) - set(steps):
        parser.error(f"unknown step {unknown.pop()!r}")
    check = Check(args)
    check.scratch.mkdir(parents=True, exist_ok=True)
    for step in args.steps or steps:
        steps[step](check)
    shutil.rmtree(check.scratch / "root" / "state", ignore_errors=True)
    sys.exit(not check.passed)


if __name__ == "__main__":
    main()
