"""Write image files of the kinds that cameras, phones and screenshot tools save, and what vision.py makes of them.

    python make_images.py ../fixtures

It writes image-kinds/ and image-kinds.golden.json there, for the model in vision-tiny/. Needs Pillow, numpy and torch.
"""

from __future__ import annotations

import argparse
import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

import k3
import vision

# With these the poster is not shrunk, and has more patches than the engine takes at once.
WIDE_LIMITS = {"in_patch_limit": 4096, "patch_limit_on_one_side": 64}
POSTER = "image-kinds/poster.png"
STEPS = 8


def waves(width: int, height: int, channels: int) -> NDArray[np.float64]:
    """Smooth, different in each channel, and from 0 to 1."""
    y, x, channel = np.indices((height, width, channels))
    return np.asarray(0.5 + 0.25 * np.sin(x / (5 + 3 * channel)) + 0.25 * np.cos((y + x / 3) / (9 - channel)))


def picture(mode: str, width: int = 150, height: int = 101) -> Image.Image:
    values = (255 * waves(width, height, Image.getmodebands(mode))).astype(np.uint8)
    return Image.frombytes(mode, (width, height), values.tobytes())


def deep_png(path: Path, colour_type: int, channels: int) -> None:
    """Pillow writes 16 bits only for grey."""
    width, height = 37, 21
    rows = (65535 * waves(width, height, channels)).astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_files(out: Path) -> None:
    out.mkdir(exist_ok=True)
    rgb, small = picture("RGB"), picture("RGB", 40, 30)
    rgb.save(out / "progressive.jpg", progressive=True)
    rgb.save(out / "restarts.jpg", subsampling="4:2:2", restart_marker_rows=1)
    picture("CMYK").save(out / "cmyk.jpg")
    picture("L").save(out / "grey.jpg")
    rgb.save(out / "two-pictures.jpg", "MPO", save_all=True, append_images=[small])
    deep_png(out / "grey-16.png", 0, 1)
    deep_png(out / "rgb-16.png", 2, 3)
    deep_png(out / "rgba-16.png", 6, 4)
    rgb.quantize(16).save(out / "indexed.png", transparency=3, bits=4)
    picture("L").convert("1").save(out / "one-bit.png")
    picture("LA", 40, 30).save(out / "grey-alpha.png")
    picture("L", 40, 30).save(out / "grey-keyed.png", transparency=127)
    small.save(out / "rgb-keyed.png", transparency=small.getpixel((3, 3)))
    for name in ("animated.png", "animated.gif", "animated.webp"):
        small.save(out / name, save_all=True, append_images=[small.rotate(180)], lossless=True)
    picture("RGBA", 40, 30).save(out / "alpha.webp")
    picture("RGB", 47, 45).quantize(64).resize((705, 675)).save(out.parent / POSTER)


def poster_case(fixtures: Path, tower: vision.Vision) -> dict[str, Any]:
    """A golden chat of vision-tiny with the poster in place of its image. That model's tokens are bytes."""
    rgb, description = vision.prepare(fixtures / POSTER, tower.settings | WIDE_LIMITS)
    known = json.loads((fixtures / "vision-tiny.golden.json").read_text())["cases"][1]
    pad = json.loads((fixtures / "vision-tiny/config.json").read_text())["media_placeholder_token_id"]
    text = "".join(map(chr, known["prompt_ids"])).replace("75x50", "{}x{}".format(*description["size"]))
    ids = list(map(ord, text.replace(chr(pad) * text.count(chr(pad)), chr(pad) * description["tokens"])))
    model = k3.K3(fixtures / "vision-tiny", torch.float64)
    prompt = model.embed(ids)
    prompt[torch.tensor(ids) == pad] = torch.from_numpy(tower.forward(rgb))
    steps = list(model.greedy(prompt, STEPS))
    return {
        "limits": WIDE_LIMITS,
        "request": json.loads(json.dumps(known["request"]).replace(known["images"][0], POSTER)),
        "prompt_ids": ids,
        "greedy_ids": [step[0] for step in steps],
        "logprobs": [round(step[1], 7) for step in steps],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    fixtures: Path = parser.parse_args().fixtures
    write_files(fixtures / "image-kinds")
    tower = vision.Vision(fixtures / "vision-tiny")
    files = sorted((fixtures / "image-kinds").iterdir())
    images = {f"image-kinds/{file.name}": vision.prepare(file, tower.settings)[1] for file in files}
    golden = {"images": images, "case": poster_case(fixtures, tower)}
    (fixtures / "image-kinds.golden.json").write_text(json.dumps(golden) + "\n")


if __name__ == "__main__":
    main()
